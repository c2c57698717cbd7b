"""The output folder. Whenever the process dies, what is in it is whole and the same command can go on.

DIR/config.json, model.safetensors, ...   the finished model; config.json arrives last
DIR/checkpoint-N/                         renamed into place once written
DIR/.training/                            only while a run is unfinished:
    run.json                              its settings and, once it is trained, the names of its files
    staging/                              files that are being written
    final/                                the trained model, until it has been published
    earlier-N/                            the run that --overwrite displaced, until this one has succeeded
"""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from vanilla_transformer.checkpoints import publishing
from vanilla_transformer.checkpoints.ownership import CURVES, HISTORY, RECORD, SUMMARY, our_files, read_json
from vanilla_transformer.errors import UserError, one_line
from vanilla_transformer.files import flush_to_disk
from vanilla_transformer.training.results.resuming import is_ours, last_whole_checkpoint, list_checkpoints

# What every run writes. The tokenizer's files and the model's code are only known after preparation.
FIXED_FILES = ["config.json", "generation_config.json", "model.safetensors", "README.md"]
FIXED_FILES += [SUMMARY, HISTORY, CURVES]


class OutputFolder:
    def __init__(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        self.path, self.overwrite = Path(path).expanduser(), overwrite
        self.work = self.path / ".training"
        self.staging, self.final = self.work / "staging", self.work / "final"
        self.run_file = self.work / "run.json"
        self.hold: ExitStack | None = None
        self.new_record: dict[str, Any] = {}
        self.resuming = False

    @property
    def record(self) -> dict[str, Any]:
        """Of the unfinished run in the folder, if there is one."""
        return read_json(self.run_file)

    @property
    def has_final_model(self) -> bool:
        return self.resuming and "files" in self.record

    @property
    def holds_model(self) -> bool:
        return "config.json" in our_files(self.path)

    def check_early(self) -> None:
        """The part of `claim` that needs no settings, to be done before any long preparation."""
        if not self.work.exists():
            self.check_room()

    def check_room(self, more_files: Iterable[str] = ()) -> None:
        publishing.check_room(self.path, [*FIXED_FILES, *more_files], self.overwrite)
        for checkpoint in [] if self.resuming else list_checkpoints(self.path):
            if not is_ours(checkpoint):
                raise UserError(
                    f"{checkpoint} is named like a checkpoint of this run, and --overwrite replaces only "
                    "what this program wrote: move it, or choose another output."
                )
            if not self.overwrite:
                raise UserError(
                    f"{self.path} already holds a model ({checkpoint.name}): "
                    "choose another output, or add --overwrite."
                )

    def refuse_own_checkpoint(self, source: str | os.PathLike[str]) -> None:
        """A new run clears the folder of checkpoints, so it must not depend on one of them."""
        if Path(source).expanduser().resolve() in list_checkpoints(self.path.resolve()):
            raise UserError(f"Writing to {self.path} would delete {source}: choose another output.")

    def record_of(self, settings: dict[str, Any]) -> dict[str, Any]:
        """The unfinished run's record if it has these settings, among others."""
        record = self.record
        earlier = {name: value for name, value in record.get("settings", {}).items() if name in settings}
        return record if earlier and not _changes(earlier, settings) else {}

    def claim(self, settings: dict[str, Any], **facts: Any) -> None:
        """Take the folder for a run with these settings. An unfinished run with the same ones goes on."""
        hold = ExitStack()
        try:
            hold.enter_context(publishing.holding(self.path))
            self.hold = hold
            self.work.mkdir(exist_ok=True)
        except OSError as error:
            raise UserError(
                f"Cannot write to {self.path} ({error.strerror}): choose another output."
            ) from error
        self._clear_staging()
        self._bring_back_earlier_run()

        changes = _changes(self.record.get("settings", {}), settings)
        if changes and self._holds_work() and not self.overwrite:
            raise UserError(
                f"{self.path} holds an unfinished run, and this one differs in {', '.join(changes)}: "
                "repeat that command to resume, choose another output, or add --overwrite."
            )
        self.new_record, self.resuming = {"settings": settings} | facts, self._holds_work() and not changes
        if not self.has_final_model:
            self.check_room()

    def begin(self) -> None:
        """Set an earlier run aside, now that this one is sure to start. Its model stays until `publish`."""
        if self.resuming:
            return
        aside = self.work / f"earlier-{len(self._earlier_runs())}"
        aside.mkdir()
        for part in [self.run_file, self.final, *list_checkpoints(self.path)]:
            if part.exists():
                part.rename(aside / part.name)
        self._write_record(self.new_record)
        self.resuming = True

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Around writes to `staging`, which a failure leaves empty."""
        try:
            self.staging.mkdir(parents=True, exist_ok=True)
            yield
        except Exception as error:  # torch, safetensors and tokenizers each have their own for a full disk
            self._clear_staging()
            raise UserError(
                f"Cannot save to {self.path} ({one_line(error)}): free some disk space and repeat the "
                "command. What was saved before is intact."
            ) from error

    def commit(self, staged: Path, destination: Path) -> None:
        """Give a staged folder its real name."""
        publishing.finish_staging(staged)
        self.discard([destination] if destination.exists() else [])
        staged.rename(destination)

    def discard(self, folders: list[Path]) -> None:
        """Rename first, so that a half-deleted folder never has a checkpoint's name."""
        self.staging.mkdir(exist_ok=True)
        for folder in folders:
            shutil.rmtree(folder.rename(self.staging / "discarded"))

    def checkpoint_to_resume(self) -> Path | None:
        return last_whole_checkpoint(self.path) if self.resuming else None

    def stage_final_model(self, write: Callable[[Path], None]) -> None:
        """From here on the run counts as trained: repeating the command only has to `publish`."""
        with self.writing():
            staged = self.staging / "final"
            staged.mkdir()
            write(staged)
            files = sorted(file.name for file in staged.iterdir())
            self.commit(staged, self.final)
            self._write_record(self.record | {"files": files})

    def publish(self) -> list[str]:
        """Move the final model to the top level, and return the names of its files."""
        publishing.publish(self.final, self.path, self.overwrite)
        return [name for name in sorted([*self.record["files"], RECORD]) if (self.path / name).exists()]

    def abandon(self) -> None:
        """Drop this run's work, so that `release` leaves the folder as the run found it."""
        self.discard(list_checkpoints(self.path))

    def release(self, finished: bool) -> None:
        """Unlock, and leave no trace of the run unless there is something to continue."""
        if self.hold is None:
            return
        with self.hold:
            self.hold = None
            if finished:
                self.discard(self._earlier_runs())
            else:
                self._bring_back_earlier_run()
            if finished or not self._holds_work():
                self.run_file.unlink(missing_ok=True)
                shutil.rmtree(self.work, ignore_errors=True)

    def _holds_work(self) -> bool:
        record = self.record
        return "files" in record or bool(record and list_checkpoints(self.path))

    def _earlier_runs(self) -> list[Path]:
        return sorted(self.work.glob("earlier-*"), key=lambda path: int(path.name.removeprefix("earlier-")))

    def _bring_back_earlier_run(self) -> None:
        """Undo `begin` for a run that has nothing to show. Its record moves last, in case of a kill."""
        for aside in reversed(self._earlier_runs()):
            if self._holds_work():
                return
            self.run_file.unlink(missing_ok=True)
            for part in sorted(aside.iterdir(), key=lambda part: part.name == self.run_file.name):
                home = self.work if part.name in (self.run_file.name, self.final.name) else self.path
                shutil.rmtree(home / part.name, ignore_errors=True)
                part.rename(home / part.name)
            aside.rmdir()

    def _clear_staging(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)

    def _write_record(self, record: dict[str, Any]) -> None:
        with self.writing():
            staged = self.staging / self.run_file.name
            staged.write_text(json.dumps(record, indent=2, default=str), encoding="utf-8")
            flush_to_disk(staged)
            staged.replace(self.run_file)


def _changes(earlier: dict[str, Any], settings: dict[str, Any]) -> list[str]:
    """A setting that is None equals one that is missing, as from a version that did not have it yet."""
    settings = json.loads(json.dumps(settings, default=str))
    return [name for name in earlier | settings if earlier.get(name) != settings.get(name)]
