"""Results kept on disk for the next run, named after everything they were made from.

An entry's name ends in the checksum of its content, so a damaged one is noticed and made again.
"""

import contextlib
import functools
import hashlib
import json
import os
import shutil
import sys
import tempfile
import time
import zipfile
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import datasets
import pyarrow as pa
import xxhash
from tqdm.auto import tqdm

from vanilla_transformer.errors import UserError
from vanilla_transformer.files import written_whole

SIZE_VARIABLE, DEFAULT_GIGABYTES = "VANILLA_TRANSFORMER_CACHE_GB", 10
ABANDONED_SECONDS = 60  # a draft is written in one go, so one that has rested this long has no writer
HELD_ENTRIES = 64  # a run uses about ten

_held: deque[IO[bytes]] = deque()


def cached_file(kind: str, inputs: object, write: Callable[[IO[bytes]], object]) -> Path:
    """The file that `write` makes from `inputs`, written if it is missing or damaged."""
    folder = Path(datasets.config.HF_DATASETS_CACHE) / "vanilla_transformer"
    stem = f"{kind}-{xxhash.xxh3_128_hexdigest(ascii((inputs, _code_digest())).encode())}"
    max_bytes = _max_bytes()
    try:
        path = next(filter(_hold_if_intact, folder.glob(f"{stem}-{'?' * 32}")), None)
        path = path or _write_entry(folder, stem, write)
    except OSError as error:
        raise UserError(
            f"Cannot write to the cache in {folder} ({error.strerror or error}): "
            "make room there, or set HF_DATASETS_CACHE to another folder."
        ) from error
    _trim(folder, max_bytes)
    return path


def cached_dataset[Findings](
    kind: str, inputs: object, schema: pa.Schema, batches: Iterator[pa.RecordBatch], findings: Findings
) -> tuple[datasets.Dataset, Findings]:
    """`batches` mapped from disk, so that they need not fit in memory, and what making them found.

    `findings` is a list or dict that `batches` fills as it runs. A later run gets both from the cache.
    """

    def write_batches(file: IO[bytes]) -> None:
        with pa.ipc.new_stream(file, schema) as writer:
            for batch in filter(len, batches):
                writer.write_batch(batch)

    def write_findings(file: IO[bytes]) -> None:
        for _ in batches:  # already used up, unless only the batches were in the cache
            pass
        file.write(json.dumps(findings).encode())

    dataset = datasets.Dataset.from_file(str(cached_file(kind, inputs, write_batches)))
    return dataset, json.loads(cached_file(f"{kind}-findings", inputs, write_findings).read_bytes())


def file_digest(path: Path | zipfile.Path) -> str:
    with path.open("rb") as file:
        return _digest(file)


def progress_bar(description: str, total: int | None = None) -> tqdm:
    """Counts pairs on standard error, once a job has lasted long enough to need it."""
    hidden = datasets.are_progress_bars_disabled()
    return tqdm(desc=description, total=total, unit=" pairs", unit_scale=True, delay=2, disable=hidden)


def _write_entry(folder: Path, stem: str, write: Callable[[IO[bytes]], object]) -> Path:
    """The slow work goes to a file without a name, which vanishes with a killed process."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as scratch:
        write(scratch)
        scratch.seek(0)
        path = folder / f"{stem}-{_digest(scratch)}"
        scratch.seek(0)
        with written_whole(path) as draft, draft.open("wb") as file:
            shutil.copyfileobj(scratch, file)
    _hold(path)
    return path


def _hold_if_intact(path: Path) -> bool:
    try:
        is_intact = path.name.endswith(_digest(_hold(path)))
    except FileNotFoundError:  # another run has just made room
        return False
    with contextlib.suppress(OSError):  # a cache that is shared or read-only can still be read
        if is_intact:
            os.utime(path)
        else:
            path.unlink()
    return is_intact


def _hold(path: Path) -> IO[bytes]:
    """Marks an entry as in use, for this process and others, until the process has moved on or ended."""
    _held.append(file := path.open("rb"))
    if len(_held) > HELD_ENTRIES:
        _held.popleft().close()
    with contextlib.suppress(OSError):  # some file systems have no locks
        _lock(file, shared=True)
    return file


def _lock(file: IO[bytes], shared: bool) -> None:
    if sys.platform != "win32":  # there, an open file cannot be deleted anyway
        import fcntl

        fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)


def _trim(folder: Path, max_bytes: float) -> None:
    """Deletes abandoned drafts, then the entries that were used longest ago. Those in use stay."""
    entries = []
    for path in folder.iterdir():
        with contextlib.suppress(OSError):
            status = path.stat()
            if "partial" not in path.name:
                entries.append((status.st_mtime_ns, status.st_size, path))
            elif time.time() - status.st_mtime > ABANDONED_SECONDS:
                path.unlink()
    total = sum(size for _, size, _ in entries)
    for _, size, path in sorted(entries):
        if total <= max_bytes:
            return
        with contextlib.suppress(OSError):
            with path.open("r+b") as file:
                _lock(file, shared=False)
            path.unlink()
            total -= size


def _max_bytes() -> float:
    try:
        return 1e9 * float(os.environ.get(SIZE_VARIABLE) or DEFAULT_GIGABYTES)
    except ValueError as error:
        raise UserError(f"{SIZE_VARIABLE} cannot be {os.environ[SIZE_VARIABLE]!r}: give a number.") from error


def _digest(file: Any) -> str:
    return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


@functools.cache
def _code_digest() -> str:
    """Part of every name, so that a release which reads or tokenizes differently reuses nothing."""
    package = Path(__file__).parent.parent
    files = sorted(file for part in ("text", "data") for file in (package / part).rglob("*.py"))
    return xxhash.xxh3_128_hexdigest(b"".join(file.read_bytes() for file in files))
