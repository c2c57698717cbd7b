"""Putting a model into a folder, for `train`, `convert` and `average`.

The model is written to a staging folder first, so a failure leaves the destination as it was. Only files
that we wrote are ever replaced, and a mix of two models can never be loaded.
"""

import filecmp
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vanilla_transformer.checkpoints.ownership import RECORD, describe, our_files, perhaps_edited
from vanilla_transformer.errors import UserError, one_line
from vanilla_transformer.files import flush_to_disk, keep_mode, sole_writer, written_whole
from vanilla_transformer.model.hf_files import follow_umask

logger = logging.getLogger(__name__)

# We write none of these, but `from_pretrained` would apply them to the new model.
APPLIED_ON_LOADING = ("adapter_config.json", "added_tokens.json", "special_tokens_map.json")


def check_destination(folder: Path, source: str, overwrite: bool) -> None:
    """What can be refused before the model is made from `source`."""
    if folder.resolve() == Path(source).resolve():
        raise UserError(f"Writing to {folder} would replace the source: choose another destination.")
    check_room(folder, ["config.json"], overwrite)


def check_room(folder: Path, names: Iterable[str], overwrite: bool) -> None:
    """Refuse unless files with these names can be put into `folder` at no cost to the user."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file: give a folder as the destination.")
    ours = our_files(folder)
    if ours and not overwrite:
        raise UserError(f"{folder} already holds a model: choose another destination, or add --overwrite.")
    clashes = [
        name
        for name in sorted({*names, *APPLIED_ON_LOADING} - ours - {RECORD})
        if os.path.lexists(folder / name)
    ]
    if clashes:
        raise UserError(
            f"The model would clash with your {', '.join(clashes)} in {folder}, and --overwrite replaces "
            "only what this program wrote: move what is yours, or choose another destination."
        )


def write_whole(folder: Path, write: Callable[[Path], None], overwrite: bool) -> None:
    """Have `write` fill a staging folder, and only then put its files in the place of an earlier model."""
    staged = folder / ".publishing"
    try:
        with holding(folder):
            shutil.rmtree(staged, ignore_errors=True)  # left by a process that was killed
            staged.mkdir()
            try:
                write(staged)
                finish_staging(staged)
                publish(staged, folder, overwrite)
            finally:
                shutil.rmtree(staged, ignore_errors=True)
    except UserError:
        raise
    except Exception as error:  # safetensors and tokenizers have errors of their own for a full disk
        raise UserError(
            f"Cannot write to {folder} ({one_line(error)}): choose another destination."
        ) from error


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Create `folder` and keep other writers out. A new folder that stays empty is removed again."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with sole_writer(folder, folder / ".writing.lock"):
            yield
    finally:
        if is_new:
            with suppress(OSError):  # it is not empty
                folder.rmdir()


def finish_staging(staged: Path) -> None:
    """Put the files on the disk, with the mode that the umask gives. safetensors makes its own private."""
    for file in staged.iterdir():
        follow_umask(file)
        flush_to_disk(file)


def publish(staged: Path, folder: Path, overwrite: bool) -> None:
    """Move the staged files into `folder`, which the caller is `holding`. It can be repeated if killed."""
    if not (staged / "config.json").exists():  # it moves last, so everything has arrived
        return
    for draft in [*staged.glob(f"{RECORD}.*.partial"), *folder.glob(f"{RECORD}.*.partial")]:
        draft.unlink()  # left by a process that was killed
    if not (staged / RECORD).exists():
        _write_record(staged, describe(staged.iterdir()))
    record = json.loads((staged / RECORD).read_bytes())
    waiting = {file.name for file in staged.iterdir()} & record.keys()
    has_begun = len(waiting) < len(record)
    check_room(folder, waiting, overwrite or has_begun)

    _keep_what_may_be_edited(folder, staged)
    old = our_files(folder)
    for name in waiting:
        keep_mode(folder / name, staged / name)
    _write_record(folder, dict.fromkeys(old) | dict.fromkeys(record))  # until the end, both models are ours
    (folder / "config.json").unlink(missing_ok=True)  # without it, the folder cannot be loaded
    for name in old - record.keys():
        (folder / name).unlink()
    for name in sorted(waiting - {"config.json"}):
        (staged / name).replace(folder / name)
    _write_record(folder, record)
    (staged / "config.json").replace(folder / "config.json")


def _keep_what_may_be_edited(folder: Path, staged: Path) -> None:
    names = perhaps_edited(folder)
    names -= set(filecmp.cmpfiles(folder, staged, names, shallow=False)[0])
    if names:
        kept = Path(tempfile.mkdtemp(prefix="replaced-", dir=folder))
        for name in names:
            shutil.copy2(folder / name, kept)
        logger.warning(f"The earlier model's card and code are kept in {kept}, in case you edited them.")


def _write_record(folder: Path, record: dict[str, str | None]) -> None:
    with written_whole(folder / RECORD) as draft:
        draft.write_text(json.dumps(record, indent=2), encoding="utf-8")
        flush_to_disk(draft)
