"""Turns the bytes of a file, compressed or not, into lines of text."""

import bz2
import gzip
import io
import lzma
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

import chardet

from vanilla_transformer.errors import UserError

DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
BLOCK_BYTES, SAMPLE_BLOCKS = 4096, 4


def detect_encoding(sample: bytes, name: str = "The input") -> str:
    """The codec for text that starts with `sample`. It drops a byte-order mark, and ASCII counts as UTF-8."""
    encoding = chardet.detect(
        sample, encoding_era=chardet.EncodingEra.MODERN_WEB, compat_names=False, no_match_encoding="utf-8"
    )["encoding"]
    if encoding is None:
        raise UserError(f"{name} does not look like text: save it as UTF-8, or give --encoding.")
    return "utf-8" if encoding == "ascii" else encoding


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The lines with their endings. Only a line feed ends one: U+0085 and U+2028 occur inside sentences."""
    encoding = encoding or detect_encoding(_sample(path), str(path))
    with _open(path) as file:
        try:
            text = io.TextIOWrapper(file, encoding, newline="\n")
        except LookupError as error:
            raise UserError(
                f"There is no encoding {encoding!r}: name one such as utf-8 or cp1252."
            ) from error
        lines_read = 0
        try:
            for lines_read, line in enumerate(text, start=1):
                if lines_read > 1:
                    yield line
                elif "\n" not in line and line.count("\r") > 1:  # no line feed at all: saved by an old Mac
                    yield from io.StringIO(line.removeprefix("\ufeff"), newline=None)
                else:
                    yield line.removeprefix("\ufeff")
        except UnicodeError as error:
            # Decoding runs a block ahead of the lines that were handed out.
            ahead = error.object.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 0
            raise UserError(
                f"{path}, line {lines_read + ahead + 1}, is not valid {encoding}: "
                "repair that line, or give the right --encoding."
            ) from error


def without_ending(line: str) -> str:
    return line.removesuffix("\n").rstrip("\r")


def uncompressed(path: Path) -> Path:
    """The name that tells the format: corpus.tsv for corpus.tsv.gz."""
    return path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path


def _open(path: Path) -> IO[bytes]:
    return DECOMPRESSORS.get(path.suffix.lower(), open)(path, "rb")


def _sample(path: Path) -> bytes:
    """The start of the file. Later blocks of pure ASCII are passed over, as they fit every encoding."""
    with _open(path) as file:
        first = file.read(BLOCK_BYTES)
        telling = (block for block in iter(lambda: file.read(BLOCK_BYTES), b"") if not block.isascii())
        return first + b"".join(islice(telling, SAMPLE_BLOCKS - 1))
