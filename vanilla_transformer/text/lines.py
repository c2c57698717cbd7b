"""Turns the bytes of a file or a pipe into lines of text."""

import codecs
import io
from collections.abc import Iterable, Iterator

from vanilla_transformer.errors import UserError
from vanilla_transformer.text.encodings import detect_encoding, is_plain, looks_like_utf8

BLOCK_BYTES = 2**17  # about 2,000 sentences: enough to sort into even batches
MAX_LINE_CHARACTERS = 10_000_000


def arriving_lines(
    stream: io.BufferedIOBase, encoding: str | None, name: str = "the input"
) -> Iterator[tuple[list[str], int]]:
    """The whole lines that have arrived, and the bytes read so far.

    It never waits for a block to fill, so a terminal or a slow pipe has each line answered at once.
    """
    return split_lines(arriving_text(stream, encoding, name), name)


def arriving_text(
    stream: io.BufferedIOBase, encoding: str | None, name: str, declared: str | None = None
) -> Iterator[tuple[str, int]]:
    """Each block's text, and the bytes read so far. `declared` is the encoding that the file itself names."""
    decoder = _decoder(encoding) if encoding else None
    line, bytes_read = 1, 0
    code_page_line = 0  # the first line that was taken for a code page, if one was
    while True:
        block = stream.read1(BLOCK_BYTES)
        if decoder is None and not is_plain(block):
            if not block.endswith((b"\n", b"\n\0")):
                block += stream.readline(BLOCK_BYTES)  # half a character would mislead
            encoding = detect_encoding(block, stream, name, declared)
            decoder = _decoder(encoding)
            if not encoding.startswith("utf"):
                code_page_line = line + _lines_of_utf8(block)
        if code_page_line and looks_like_utf8(block):
            raise _undecodable(code_page_line, name, "utf-8, as other lines are")
        try:
            text = block.decode() if decoder is None else decoder.decode(block, final=not block)
        except UnicodeError as error:
            raise _undecodable(
                line + block.count(b"\n", 0, getattr(error, "start", 0)), name, encoding
            ) from error
        if not block:
            return
        line += text.count("\n")
        bytes_read += len(block)
        yield text, bytes_read


def split_lines(
    blocks: Iterable[tuple[str, int]], name: str, max_characters: int = MAX_LINE_CHARACTERS
) -> Iterator[tuple[list[str], int]]:
    """Only a line feed ends a line: U+0085 and U+2028 occur inside sentences."""
    pending: list[str] = []
    pending_size = lines_read = bytes_read = 0
    ending = "\n"
    for text, bytes_read in blocks:
        if not lines_read and len(text) > BLOCK_BYTES // 8 and _is_from_old_mac(text):
            ending = "\r"
        first, *others = text.replace(ending, "\n").split("\n")
        pending.append(first)
        pending_size += len(first)
        if pending_size > max_characters:
            raise UserError(
                f"Line {lines_read + 1} of {name} is over the limit of {max_characters:,} characters: "
                "break it into shorter lines."
            )
        if others:
            lines = ["".join(pending), *others[:-1]]
            pending, pending_size = others[-1:], len(others[-1])
            lines_read += len(lines)
            yield _bare(lines), bytes_read
    if last := "".join(pending):
        is_several = not lines_read and _is_from_old_mac(last)
        yield _bare(last.removesuffix("\r").split("\r") if is_several else [last]), bytes_read


def _is_from_old_mac(text: str) -> bool:
    return "\n" not in text and text.count("\r") > 1


def _bare(lines: list[str]) -> list[str]:
    """Files that were joined have a byte-order mark where each of them began."""
    return [line.rstrip("\r").removeprefix("\ufeff") for line in lines]


def _decoder(encoding: str) -> codecs.IncrementalDecoder:
    try:
        "".encode(encoding)  # refuses codecs that are not for text, too
    except LookupError as error:
        raise UserError(f"There is no encoding {encoding!r}: name one such as utf-8 or cp1252.") from error
    return codecs.getincrementaldecoder(encoding)()


def _lines_of_utf8(block: bytes) -> int:
    """How many lines come before the first that is not UTF-8."""
    try:
        block.decode()
    except UnicodeDecodeError as error:
        return block.count(b"\n", 0, error.start)
    return 0


def _undecodable(line: int, name: str, encoding: str | None) -> UserError:
    return UserError(
        f"Line {line} of {name} is not valid {encoding}: repair that line, or give the right --encoding."
    )
