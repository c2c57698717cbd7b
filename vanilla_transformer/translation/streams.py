"""Reading lines as they arrive, and writing their translations, in bounded memory."""

import codecs
import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

from vanilla_transformer.data.decoding import detect_encoding, without_ending
from vanilla_transformer.errors import UserError

BLOCK_BYTES = 2**17  # about 2,000 sentences: enough to sort into even batches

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


def arriving_lines(stream: io.BufferedIOBase, encoding: str | None) -> Iterator[tuple[list[str], int]]:
    """The whole lines that have arrived, and the bytes read so far.

    It never waits for a block to fill, so a terminal or a slow pipe has each line answered at once.
    """
    decoder = None if encoding is None else _decoder(encoding)
    pending, bytes_read, lines_read = "", 0, 0
    while True:
        block = stream.read1(BLOCK_BYTES)
        # ASCII reads the same in every encoding, so the first other byte decides. UTF-16 shows by its zeros.
        if decoder is None and (not block.isascii() or b"\0" in block):
            if not block.endswith((b"\n", b"\n\0")):
                block += stream.readline(BLOCK_BYTES)  # half a character would mislead
            encoding = detect_encoding(block)
            decoder = _decoder(encoding)
        try:
            text = block.decode() if decoder is None else decoder.decode(block, final=not block)
        except UnicodeError as error:
            line = lines_read + 1 + block.count(b"\n", 0, getattr(error, "start", 0))
            raise UserError(
                f"Line {line} is not valid {encoding}: repair that line, or give the right --encoding."
            ) from error
        bytes_read += len(block)
        pending += text
        if "\n" in text or (pending and not block):
            *lines, pending = (pending if block else pending + "\n").split("\n")
            lines_read += len(lines)
            yield [without_ending(line).removeprefix("\ufeff") for line in lines], bytes_read
        if not block:
            return


def _decoder(encoding: str) -> codecs.IncrementalDecoder:
    try:
        "".encode(encoding)  # refuses codecs that are not for text, too
    except LookupError as error:
        raise UserError(f"There is no encoding {encoding!r}: name one such as utf-8 or cp1252.") from error
    return codecs.getincrementaldecoder(encoding)()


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
