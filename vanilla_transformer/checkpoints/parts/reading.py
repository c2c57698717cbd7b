"""Finding a checkpoint's files, in a folder or on the Hub, and saying in one line what is wrong with them."""

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers.utils import cached_file, logging

from vanilla_transformer.errors import UserError, one_line
from vanilla_transformer.text.hub_ids import is_hub_id

REPAIR = "Copy or save the whole checkpoint again."
HUB_OPTIONS = ("token", "cache_dir", "local_files_only", "force_download", "proxies", "subfolder")


class Location:
    """A folder, or one revision of a Hub repository. It prints as the name that the user gave."""

    def __init__(self, path: str | os.PathLike[str], revision: str | None = None, **hub_options: Any) -> None:
        self.name = os.path.expanduser(path)  # noqa: PTH111 (a Hub id is not a path)
        self.hub_options = hub_options | {"revision": revision}
        self.is_folder = Path(self.name).is_dir()
        if Path(self.name).is_file():
            raise UserError(f"{self} is a file. Give the checkpoint's folder.")
        if not self.is_folder:
            self._pin_commit(revision)

    def __str__(self) -> str:
        return self.name

    def find(self, file: str) -> Path | None:
        """The file's path, downloaded if need be, or None if the checkpoint has no such file."""
        with reading(self, file):
            path = cached_file(
                self.name, file, _raise_exceptions_for_missing_entries=False, **self.hub_options
            )
        return Path(path) if path else None

    def read_json(self, file: str) -> dict[str, Any] | None:
        if (path := self.find(file)) is None:
            return None
        with reading(self, file):
            content = json.loads(path.read_bytes())  # given bytes, it takes Notepad's byte-order marks too
            if not isinstance(content, dict):
                raise ValueError("it should hold names and their values between { and }")
        return content

    def _pin_commit(self, revision: str | None) -> None:
        """Read every file from one commit, even if the repository changes meanwhile."""
        unreachable = UserError(
            f"{self} is neither a folder nor a model that can be reached on the Hub"
            + (f" at revision {revision}. Check both names." if revision else ". Check the name.")
        )
        if not is_hub_id(self.name):
            raise unreachable
        try:
            first_file = self.find("config.json") or self.find("adapter_config.json")
        except UserError as error:
            raise unreachable from error
        if first_file is None:
            raise unreachable
        # The Hub's cache keeps a commit's files in snapshots/<commit>/.
        [commit, *_] = (folder.name for folder in first_file.parents if folder.parent.name == "snapshots")
        self.hub_options["revision"] = commit


@contextmanager
def reading(location: Location, part: str) -> Iterator[None]:
    """Whatever goes wrong inside becomes one line that names the damaged part."""
    try:
        yield
    except UserError:
        raise
    except ImportError as error:
        raise UserError(
            f"The {part} of {location} needs a package that is missing ({_first_sentence(error)}). "
            "For OPUS-MT models, install vanilla-transformer[marian]."
        ) from error
    except Exception as error:  # the parsers share no error type, and `tokenizers` raises a bare Exception
        raise UserError(
            f"Cannot read the {part} of {location} ({_first_sentence(error)}). {REPAIR}"
        ) from error


def bad_setting(location: Location, file: str, name: str, value: Any, expected: str) -> UserError:
    shown = json.dumps(value, default=str)
    shown = shown if len(shown) <= 40 else f"{shown[:40]}..."
    return UserError(f"{name} cannot be {shown} in the {file} of {location}: set it to {expected}.")


def _first_sentence(error: Exception) -> str:
    return one_line(error).partition(". ")[0].rstrip(".")


@contextmanager
def quietly() -> Iterator[None]:
    """Hide transformers' progress bars and warnings. The loader raises an error for those that matter."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    with warnings.catch_warnings(action="ignore"):
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
            if had_bars:
                logging.enable_progress_bar()
