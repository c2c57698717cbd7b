"""Where streamed text comes from and where its translation goes, in bounded memory."""

import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

from vanilla_transformer.errors import UserError
from vanilla_transformer.text.lines import BLOCK_BYTES

File = str | os.PathLike[str] | IO[Any]


def in_chunks(texts: Iterable[str]) -> Iterator[list[str]]:
    """Lists of about a block of text each."""
    chunk, size = [], 0
    for text in texts:
        chunk.append(text)
        size += len(str(text)) + 1
        if size >= BLOCK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def open_input(file: File) -> AbstractContextManager[Any]:
    if not isinstance(file, str | os.PathLike):
        return nullcontext(getattr(file, "buffer", file))
    try:
        return Path(file).expanduser().open("rb")
    except OSError as error:
        raise UserError(f"Cannot read {file} ({error.strerror}): give a text file.") from error


@contextmanager
def open_output(file: File | None, source: IO[bytes], overwrite: bool) -> Iterator[IO[str]]:
    """A file gets its name once it is complete. Until then, and after a failure, it is NAME.partial."""
    if not isinstance(file, str | os.PathLike):
        yield file or sys.stdout
        return
    path = Path(file).expanduser()
    is_device = path.exists() and not path.is_file()  # such as /dev/stdout
    draft = path if is_device else Path(f"{path.resolve()}.partial")
    status = file_status(source)
    if status and any(name.is_file() and os.path.samestat(status, name.stat()) for name in (path, draft)):
        raise UserError(f"Writing {file} would destroy the input: name another file.")
    if path.is_file() and path.stat().st_size and not overwrite:
        raise UserError(f"{file} already exists: name another file, or add --overwrite.")
    try:
        sink = draft.open("w", encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {file} ({error.strerror}): name another file.") from error
    with sink:
        yield sink
    if not is_device:
        draft.replace(path.resolve())


def file_status(stream: IO[bytes]) -> os.stat_result | None:
    try:
        return os.fstat(stream.fileno())
    except io.UnsupportedOperation:  # it lives in memory
        return None
