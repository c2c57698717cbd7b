"""Turns the bytes of a file or a pipe into lines of text."""

import bz2
import codecs
import gzip
import io
import lzma
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from vanilla_transformer.errors import UserError

DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
BLOCK_BYTES = 2**17  # about 2,000 sentences: enough to sort into even batches
SAMPLE_PIECE_BYTES, SAMPLE_PIECES = 4096, 4


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The lines of a file, compressed or not, without their endings."""
    with DECOMPRESSORS.get(path.suffix.lower(), open)(path, "rb") as file:
        encoding = encoding or _detect_encoding(file, str(path))
        file.seek(0)
        for lines, _ in arriving_lines(file, encoding, str(path)):
            yield from lines


def arriving_lines(
    stream: io.BufferedIOBase, encoding: str | None, name: str = "the input"
) -> Iterator[tuple[list[str], int]]:
    """The whole lines that have arrived, and the bytes read so far.

    It never waits for a block to fill, so a terminal or a slow pipe has each line answered at once.
    Only a line feed ends a line: U+0085 and U+2028 occur inside sentences.
    """
    decoder = _decoder(encoding) if encoding else None
    pending, bytes_read, lines_read = "", 0, 0
    while True:
        block = stream.read1(BLOCK_BYTES)
        # ASCII reads the same in every encoding, so the first other byte decides. UTF-16 shows by its zeros.
        if decoder is None and (not block.isascii() or b"\0" in block):
            if not block.endswith((b"\n", b"\n\0")):
                block += stream.readline(BLOCK_BYTES)  # half a character would mislead
            encoding = _detect_encoding(io.BytesIO(block), name)
            decoder = _decoder(encoding)
        try:
            text = block.decode() if decoder is None else decoder.decode(block, final=not block)
        except UnicodeError as error:
            line = lines_read + 1 + block.count(b"\n", 0, getattr(error, "start", 0))
            raise UserError(
                f"Line {line} of {name} is not valid {encoding}: "
                "repair that line, or give the right --encoding."
            ) from error
        bytes_read += len(block)
        pending += text
        if not block and not lines_read and pending.count("\r") > 1:  # no line feed at all: from an old Mac
            pending = pending.removesuffix("\r").replace("\r", "\n")
        if "\n" in text or (pending and not block):
            *lines, pending = (pending if block else pending + "\n").split("\n")
            lines_read += len(lines)
            # Files that were joined have a byte-order mark where each of them began.
            yield [line.rstrip("\r").removeprefix("\ufeff") for line in lines], bytes_read
        if not block:
            return


def uncompressed(path: Path) -> Path:
    """The name that tells the format: corpus.tsv for corpus.tsv.gz."""
    return path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path


def _decoder(encoding: str) -> codecs.IncrementalDecoder:
    try:
        "".encode(encoding)  # refuses codecs that are not for text, too
    except LookupError as error:
        raise UserError(f"There is no encoding {encoding!r}: name one such as utf-8 or cp1252.") from error
    return codecs.getincrementaldecoder(encoding)()


def _detect_encoding(file: io.BufferedIOBase, name: str) -> str:
    import chardet

    sample = _sample(file)
    # XML declares its encoding. For other text, rare code pages would only invite wrong guesses.
    era = chardet.EncodingEra.ALL if sample.startswith(b"<?xml") else chardet.EncodingEra.MODERN_WEB
    encoding = chardet.detect(sample, encoding_era=era, compat_names=False, no_match_encoding="utf-8")[
        "encoding"
    ]
    if encoding is None:
        raise UserError(
            f"Cannot read {name}, which does not look like text: save it as UTF-8, or give --encoding."
        )
    return "utf-8" if encoding == "ascii" else encoding


def _sample(file: io.BufferedIOBase) -> bytes:
    """The start of the file. Later pieces of pure ASCII are passed over, as they fit every encoding."""
    first = file.read(SAMPLE_PIECE_BYTES)
    telling = (piece for piece in iter(lambda: file.read(SAMPLE_PIECE_BYTES), b"") if not piece.isascii())
    sample = first + b"".join(islice(telling, SAMPLE_PIECES - 1))
    # One stray byte would pass a whole UTF-8 file off as a code page. Left out here, it is refused later.
    intact = sample.decode(errors="ignore")
    strays = len(sample) - len(intact.encode())
    return intact.encode() if 2 * strays <= sum(not character.isascii() for character in intact) else sample
