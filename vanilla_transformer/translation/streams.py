"""Where streamed text comes from and where its translation goes, in bounded memory."""

import io
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

from vanilla_transformer.errors import UserError
from vanilla_transformer.files import keep_mode, sole_writer
from vanilla_transformer.text.lines import BLOCK_BYTES, arriving_lines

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


def checked_lines(stream: io.BufferedIOBase, encoding: str | None) -> Iterator[tuple[list[str], int]]:
    """As `arriving_lines`, but a file is read through first, so that a bad line costs no work.

    A pipe or a terminal cannot be read twice, and is answered as it arrives.
    """
    status = file_status(stream)
    if stream.seekable() and (status is None or stat.S_ISREG(status.st_mode)):
        start = stream.tell()
        for _ in arriving_lines(stream, encoding):
            pass
        stream.seek(start)
    yield from arriving_lines(stream, encoding)


@contextmanager
def open_output(file: File | None, source: IO[bytes], overwrite: bool) -> Iterator[IO[str]]:
    """A file gets its name once it is complete. Until then, and after a failure, it is NAME.partial."""
    if not isinstance(file, str | os.PathLike):
        yield file or sys.stdout
        return
    path = Path(file).expanduser()
    with ExitStack() as stack:
        try:
            if path.exists() and not path.is_file():  # a device or a pipe, such as /dev/stdout
                sink: IO[str] = stack.enter_context(path.open("w", encoding="utf-8"))
            else:
                sink = stack.enter_context(_drafting(file, path.resolve(), source, overwrite))
        except OSError as error:
            raise UserError(f"Cannot write {file} ({error.strerror}): name another file.") from error
        yield sink


@contextmanager
def _drafting(file: File, path: Path, source: IO[bytes], overwrite: bool) -> Iterator[IO[str]]:
    draft, status = path.with_name(f"{path.name}.partial"), file_status(source)
    if status and any(name.is_file() and os.path.samestat(status, name.stat()) for name in (path, draft)):
        raise UserError(f"Writing {file} would destroy the input: name another file.")
    path.parent.stat()  # fails for a mistyped folder, which taking the lock would create
    with sole_writer(file, path.with_name(f".{path.name}.lock")):
        if path.is_file() and path.stat().st_size and not overwrite:
            raise UserError(f"{file} already exists: name another file, or add --overwrite.")
        draft.unlink(missing_ok=True)  # an earlier draft would pass on its mode
        with draft.open("x", encoding="utf-8") as sink:
            keep_mode(path, draft)  # now, so that the draft of a private file is private too
            try:
                yield sink
            except BaseException:
                if not sink.tell():
                    draft.unlink()
                raise
        draft.replace(path)


def write_bytes(sink: Any, data: bytes, is_text: bool) -> None:
    """Past a text stream's own line endings, if it has bytes beneath it."""
    if not isinstance(sink, io.TextIOBase) and not hasattr(sink, "buffer"):
        sink.write(data)
    elif hasattr(sink, "buffer") and (is_text or not sink.isatty()):
        sink.flush()
        sink.buffer.write(data)
    elif is_text:
        sink.write(data.decode())
    else:
        raise UserError("This document is not text, and cannot be shown: give --output FILE.")
    sink.flush()


def file_status(stream: IO[bytes] | io.BufferedIOBase) -> os.stat_result | None:
    try:
        return os.fstat(stream.fileno())
    except io.UnsupportedOperation:  # it lives in memory
        return None


@contextmanager
def progress_bar(
    progress: bool | None, total: int | None, unit: str = " lines"
) -> Iterator[Callable[[int], Any]]:
    """Gives a function to call with the amount done. By default, only a terminal shows the bar."""
    if progress is None:
        progress = bool(sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules
    if not progress:
        yield lambda done: None
        return
    from tqdm.auto import tqdm

    with tqdm(desc="Translating", total=total, unit=unit, unit_scale=True) as bar:
        yield lambda done: bar.update(done - bar.n)
