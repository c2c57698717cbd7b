"""The output folder. Whenever the process dies, what is in it is whole and the same command can go on.

DIR/config.json, model.safetensors, ...   the finished model; config.json arrives last
DIR/checkpoint-N/                         renamed into place once written
DIR/.training/                            only while a run is unfinished: its record, and files being written
"""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vanilla_transformer.checkpoints.publishing import MODEL_FILES
from vanilla_transformer.errors import UserError
from vanilla_transformer.training.results.resuming import last_whole_checkpoint, list_checkpoints

SUMMARY, HISTORY, CURVES = "training_summary.json", "trainer_state.json", "training_curves.png"

# Any other file in the folder is the user's, and is left alone.
RUN_FILES = [*MODEL_FILES, "README.md", SUMMARY, HISTORY, CURVES]


class OutputFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.work = self.path / ".training"
        self.staging = self.work / "staging"
        self.lock = FileLock(self.work / "lock", timeout=0)
        self.record: dict[str, Any] = {}  # the unfinished run's settings and, once it is trained, its files
        self.settings: dict[str, Any] = {}
        self.resuming = False
        self.existed = self.path.exists()

    def refuse_finished_model(self, overwrite: bool) -> None:
        """The part of `claim` that needs no settings, to be done before any long preparation."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file: give a folder as the output.")
        if not overwrite and not self.work.exists():
            self._refuse(self.model_files() + list_checkpoints(self.path))

    def refuse_own_checkpoint(self, source: str | os.PathLike[str]) -> None:
        """A new run clears the folder of checkpoints, so it must not depend on one of them."""
        if Path(source).expanduser().resolve() in list_checkpoints(self.path.resolve()):
            raise UserError(f"Writing to {self.path} would delete {source}: choose another output.")

    def claim(self, settings: dict[str, Any], overwrite: bool) -> None:
        """Take the folder for a run with these settings. An unfinished run with the same ones goes on."""
        settings = json.loads(json.dumps(settings, default=str))
        self.refuse_finished_model(overwrite)
        try:
            self.work.mkdir(parents=True, exist_ok=True)
            self.lock.acquire()
        except Timeout as error:
            raise UserError(
                f"Another run is writing to {self.path}: stop it, or choose another output."
            ) from error
        except OSError as error:
            raise UserError(
                f"Cannot write to {self.path} ({error.strerror}): choose another output."
            ) from error
        self.clear_staging()
        with suppress(FileNotFoundError):
            self.record = json.loads((self.work / "run.json").read_text(encoding="utf-8"))

        earlier = self.record.get("settings", {})
        if not overwrite:
            if earlier and earlier != settings and self._holds_work():
                changed = [name for name in earlier | settings if earlier.get(name) != settings.get(name)]
                raise UserError(
                    f"{self.path} holds an unfinished run, and this one differs in {', '.join(changed)}: "
                    "repeat that command to resume, choose another output, or add --overwrite."
                )
            if "files" not in self.record:
                self._refuse(self.model_files() + ([] if earlier else list_checkpoints(self.path)))
        self.settings, self.resuming = settings, earlier == settings

    def begin(self) -> None:
        """Clear away an earlier run, now that this one is sure to start. Its model stays until `publish`."""
        if not self.resuming:
            self.discard(list_checkpoints(self.path))
            self._write_record({"settings": self.settings})
            self.resuming = True

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Around writes to `staging`, which a failure leaves empty."""
        try:
            self.staging.mkdir(parents=True, exist_ok=True)
            yield
        except Exception as error:  # torch, safetensors and tokenizers each have their own for a full disk
            self.clear_staging()
            cause = " ".join(str(error).split())
            raise UserError(
                f"Cannot save to {self.path} ({cause}): free some disk space and repeat the command. "
                "What was saved before is intact."
            ) from error

    def commit(self, staged: Path, destination: Path) -> None:
        """Give a staged folder its real name, once its files are on the disk and not merely in its cache."""
        for file in staged.iterdir():
            _flush(file)
        self.discard([destination] if destination.exists() else [])
        staged.rename(destination)

    def discard(self, folders: list[Path]) -> None:
        """Rename first, so that a half-deleted folder never has a checkpoint's name."""
        self.staging.mkdir(exist_ok=True)
        for folder in folders:
            shutil.rmtree(folder.rename(self.staging / "discarded"))

    def clear_staging(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)

    @property
    def has_final_model(self) -> bool:
        return self.resuming and "files" in self.record

    def checkpoint_to_resume(self) -> Path | None:
        return last_whole_checkpoint(self.path) if self.resuming else None

    def stage_final_model(self, write: Callable[[Path], None]) -> None:
        """From here on the run counts as trained: repeating the command only has to `publish`."""
        with self.writing():
            staged = self.staging / "final"
            staged.mkdir()
            write(staged)
            files = sorted(file.name for file in staged.iterdir())
            self.commit(staged, self.work / "final")
            self._write_record(self.record | {"files": files})

    def publish(self) -> list[str]:
        """Move the final model to the top level, and return the names of its files."""
        waiting = sorted((self.work / "final").glob("*"), key=lambda file: file.name == "config.json")
        if waiting:
            # Without config.json the folder is no model, so old and new files are never loaded together.
            for file in self.model_files():
                if file.name == "config.json" or file.name not in self.record["files"]:
                    file.unlink()
        for file in waiting:
            file.replace(self.path / file.name)
        return self.record["files"]

    def release(self, finished: bool) -> None:
        """Unlock, and leave no trace of the run unless there is something to continue."""
        if not self.lock.is_locked:
            return
        self.lock.release()
        if finished or not self._holds_work():
            (self.work / "run.json").unlink(missing_ok=True)
            shutil.rmtree(self.work, ignore_errors=True)
            if not self.existed and not any(self.path.iterdir()):
                self.path.rmdir()

    def model_files(self) -> list[Path]:
        return [file for pattern in RUN_FILES for file in self.path.glob(pattern)]

    def _holds_work(self) -> bool:
        return "files" in self.record or bool(self.record and list_checkpoints(self.path))

    def _refuse(self, in_the_way: list[Path]) -> None:
        if in_the_way:
            raise UserError(
                f"{self.path} already holds a model or a file named like part of one ({in_the_way[0].name}): "
                "choose another output, or add --overwrite."
            )

    def _write_record(self, record: dict[str, Any]) -> None:
        with self.writing():
            staged = self.staging / "run.json"
            staged.write_text(json.dumps(record, indent=2), encoding="utf-8")
            _flush(staged)
            staged.replace(self.work / "run.json")
        self.record = record


def _flush(file: Path) -> None:
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())
