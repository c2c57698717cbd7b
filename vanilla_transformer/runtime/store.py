"""Compiled code and packed weights, kept on disk between runs. Any of it may be deleted at any time."""

import functools
import json
import os
import struct
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from vanilla_transformer.files import written_whole
from vanilla_transformer.runtime.alignment import aligned_bytes

LARGEST_TOTAL = 4 * 2**30  # bytes; beyond this, the entries used longest ago go
HEAD = struct.Struct("<16s16sQ")  # digests of the key and of the content, and the length of the notes
# All that shapes a program, and all that every kernel is made from.
PROGRAM_SOURCES = [f"{name}/**/*" for name in ("model", "backends", "runtime", "checkpoints", "translation")]
KERNEL_SOURCES = ["runtime/*", "runtime/simd/*", "runtime/products/*"]
PACKAGE = Path(__file__).parents[1]


def folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("VANILLA_TRANSFORMER_CACHE") or f"{caches}/vanilla_transformer").expanduser()


def load(name: Any, key: Any) -> tuple[Any, np.ndarray] | None:
    """The notes and the bytes saved under this name; None if they are absent, damaged or for another key."""
    with suppress(OSError, RuntimeError, struct.error), _path(name).open("rb") as file:
        key_digest, content_digest, notes_size = HEAD.unpack(file.read(HEAD.size))
        size = os.fstat(file.fileno()).st_size - HEAD.size - notes_size
        if key_digest == _digest(ascii(key).encode()) and size >= 0:
            notes, block = file.read(notes_size), aligned_bytes(size)
            file.readinto(block.data)
            if _digest(notes, block) == content_digest:
                with suppress(OSError):  # a read-only cache still serves
                    os.utime(file.name)
                return json.loads(notes), block
    return None


def save(name: Any, key: Any, notes: Any, block: Any) -> bool:
    """Returns whether it worked. A cache that cannot be written costs time, and nothing else."""
    text = json.dumps(notes).encode()
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with written_whole(_path(name)) as draft, draft.open("wb") as file:
            draft.chmod(0o600)  # the weights may be private
            file.write(HEAD.pack(_digest(ascii(key).encode()), _digest(text, block), len(text)) + text)
            file.write(block)
    except OSError, RuntimeError:  # the second for a user without a home folder
        return False
    with suppress(OSError):  # another process is at it too
        _prune()
    return True


@functools.cache
def source_digest(*patterns: str) -> str:
    """Of the package's files that match these patterns, as they were when this process first asked."""
    files = sorted(file for pattern in patterns for file in PACKAGE.glob(f"{pattern}.py"))
    return _digest(*(file.read_bytes() for file in files)).hex()


def file_stamp(path: str | Path) -> tuple[int, ...]:
    """Changes whenever the file is written or replaced, even by one that is given the same date."""
    status = Path(path).stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def library_stamp(name: str) -> tuple | None:
    """Changes when the library is installed anew. It is not imported."""
    spec = find_spec(name)
    return (spec.origin, *file_stamp(spec.origin)[:2]) if spec and spec.origin else None


def _prune() -> None:
    entries = [(file.stat(), file) for file in folder().glob("entry-*")]  # and drafts that a kill left
    total = 0
    for number, (status, file) in enumerate(sorted(entries, key=lambda entry: -entry[0].st_mtime)):
        total += status.st_size
        if number and total > LARGEST_TOTAL:
            file.unlink()


def _path(name: Any) -> Path:
    return folder() / f"entry-{_digest(ascii(name).encode()).hex()}"


def _digest(*parts: Any) -> bytes:
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(len(part).to_bytes(8))  # or a byte could move from one part to the next unnoticed
        digest.update(part)
    return digest.digest()
