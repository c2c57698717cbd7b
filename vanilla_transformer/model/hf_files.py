"""What `save_pretrained` owes the folder that it writes to."""

import json
import stat
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def code_to_copy(folder: Path, model_types: Collection[str]) -> list[Path]:
    """The model's code. It may replace that of an earlier model in `folder`, but no file of the user's."""
    files = sorted(Path(__file__).parent.glob("[!_]*.py"))
    with suppress(OSError, ValueError, TypeError, KeyError):  # the config is missing, or of something else
        if json.loads((folder / "config.json").read_bytes())["model_type"] in model_types:
            return files
    clashes = [
        file.name
        for file in files
        if (folder / file.name).is_file() and (folder / file.name).read_bytes() != file.read_bytes()
    ]
    if clashes:
        raise ValueError(
            f"The model's code is saved with it, and would replace your {', '.join(clashes)} in "
            f"{folder.resolve()}: give the model a folder of its own."
        )
    return files


@contextmanager
def usual_modes(folder: Path) -> Iterator[None]:
    """safetensors makes its files private. New ones follow the umask, and a replaced one keeps its mode."""
    earlier = {file: file.stat() for file in folder.glob("*.safetensors") if file.exists()}
    yield
    for file in folder.glob("*.safetensors"):
        with suppress(FileNotFoundError):  # a dead link, or a shard that another process has just removed
            if file not in earlier:
                follow_umask(file)
            elif file.stat().st_ino != earlier[file].st_ino:
                _set_mode(file, earlier[file].st_mode)


def follow_umask(file: Path) -> None:
    # Python reads the umask only by changing it, which other threads would feel.
    probe = file.with_name(f".{uuid.uuid4().hex}")
    probe.touch()
    try:
        _set_mode(file, probe.stat().st_mode)
    finally:
        probe.unlink()


def _set_mode(file: Path, mode: int) -> None:
    with suppress(PermissionError):  # some network and FAT file systems have no modes to set
        file.chmod(stat.S_IMODE(mode))
