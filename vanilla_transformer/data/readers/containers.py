"""Opens the files of a corpus, whether plain, compressed or inside a zip, and bounds what they may hold."""

import bz2
import codecs
import gzip
import lzma
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

from vanilla_transformer.errors import UserError
from vanilla_transformer.text.lines import BLOCK_BYTES, MAX_LINE_CHARACTERS, arriving_text, split_lines

type CorpusFile = Path | zipfile.Path

DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
MAX_DOCUMENT_CHARACTERS = 250_000_000  # in a format that is loaded whole
# Real text packs to a tenth of its size at best. Small files may pack as well as they like.
MAX_PACKING, UNPACKED_ALLOWANCE = 200, 32_000_000
MAX_ZIP_MEMBERS = 10_000


def plain_name(file: CorpusFile) -> PurePath:
    """The name that tells the format: corpus.tsv for corpus.tsv.gz."""
    name = PurePath(file.name)
    return PurePath(name.stem) if name.suffix.lower() in DECOMPRESSORS else name


def format_suffix(file: CorpusFile) -> str:
    return plain_name(file).suffix.lower()


@contextmanager
def open_bytes(file: CorpusFile) -> Iterator[Any]:
    with _opened(file) as (stream, _):
        yield stream


@contextmanager
def _opened(file: CorpusFile) -> Iterator[tuple[Any, Any]]:
    """The file's content, and its bytes as they are stored."""
    decompress = DECOMPRESSORS.get(file.suffix.lower())
    with file.open("rb") as stored, decompress(stored) if decompress else stored as stream:
        yield stream, stored


def _text_blocks(file: CorpusFile, encoding: str | None, declared: str | None) -> Iterator[tuple[str, int]]:
    with _opened(file) as (stream, stored):
        for text, bytes_read in arriving_text(stream, encoding, str(file), declared):
            check_unpacked(file, bytes_read, stored.tell())
            yield text, bytes_read


def read_text(file: CorpusFile, encoding: str | None, declared: str | None = None) -> Iterator[str]:
    """The text in blocks, for formats in which lines mean nothing."""
    return (text for text, _ in _text_blocks(file, encoding, declared))


def read_lines(
    file: CorpusFile,
    encoding: str | None,
    declared: str | None = None,
    max_characters: int = MAX_LINE_CHARACTERS,
) -> Iterator[str]:
    """The lines of a file, without their endings."""
    for lines, _ in split_lines(_text_blocks(file, encoding, declared), str(file), max_characters):
        yield from lines


def declared_encoding(file: CorpusFile, declaration: re.Pattern[bytes]) -> str | None:
    """The code page that a file names near its start. Unicode needs no declaration, as its bytes show it."""
    with open_bytes(file) as stream:
        return declared_in(stream.read(BLOCK_BYTES), declaration)


def declared_in(start: bytes, declaration: re.Pattern[bytes]) -> str | None:
    found = declaration.search(start)
    try:
        name = codecs.lookup(found[1].decode()).name if found else "ascii"
    except LookupError:  # such as a template's "CHARSET"
        return None
    # Files with these labels have long been written in Windows' wider code pages.
    name = {"iso8859-1": "cp1252", "gb2312": "gb18030", "shift_jis": "cp932", "euc_kr": "cp949"}.get(
        name, name
    )
    return None if name.startswith(("utf", "ascii")) else name


def check_loadable(file: CorpusFile) -> None:
    """For a format that is loaded whole."""
    with open_bytes(file) as stream:
        stream.seek(MAX_DOCUMENT_CHARACTERS)
        if stream.read(1):
            raise too_large_to_load(file)


def too_large_to_load(file: CorpusFile) -> UserError:
    return UserError(
        f"{file} is over the limit of {MAX_DOCUMENT_CHARACTERS // 10**6} MB for a format that is "
        "loaded whole: divide it, or save it as TSV or JSON Lines."
    )


def unpacked_limit(packed_bytes: int) -> int:
    return max(UNPACKED_ALLOWANCE, MAX_PACKING * packed_bytes)


def check_unpacked(file: CorpusFile, unpacked_bytes: int, packed_bytes: int) -> None:
    if unpacked_bytes > unpacked_limit(packed_bytes):
        raise UserError(
            f"{file} unpacks to more than the limit of {MAX_PACKING} times its size: "
            "check what it holds, and give it unpacked if that is right."
        )


def check_compression(file: CorpusFile) -> None:
    """Unpacking is far quicker than parsing, so a file that is absurd from its start is refused at once."""
    with _opened(file) as (stream, stored):
        while stored.tell() < 2 * UNPACKED_ALLOWANCE / MAX_PACKING and stream.read(BLOCK_BYTES):
            check_unpacked(file, stream.tell(), stored.tell())


def check_zip(file: CorpusFile, archive: zipfile.ZipFile) -> None:
    """zipfile reads no more of a member than its stated size, but only deflate keeps to that in memory."""
    members = archive.infolist()
    if len(members) > MAX_ZIP_MEMBERS:
        raise UserError(f"{file} holds more than the limit of {MAX_ZIP_MEMBERS:,} files: unpack it.")
    methods = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
    if any(member.flag_bits & 1 or member.compress_type not in methods for member in members):
        raise UserError(f"{file} is encrypted, or packed by a rare method: unpack it.")
    unpacked, packed = (
        sum(getattr(member, size) for member in members) for size in ("file_size", "compress_size")
    )
    check_unpacked(file, unpacked, packed)
