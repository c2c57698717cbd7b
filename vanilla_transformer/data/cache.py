"""Results kept on disk for the next run, named after everything they were made from."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import datasets
import pyarrow as pa
import xxhash
from tqdm.auto import tqdm

from vanilla_transformer.errors import UserError
from vanilla_transformer.files import written_whole

Findings = TypeVar("Findings")


def cached_file(kind: str, inputs: object, write: Callable[[Path], None]) -> Path:
    """The file that `write` makes from `inputs`, written if missing. It appears whole or not at all."""
    folder = Path(datasets.config.HF_DATASETS_CACHE) / "vanilla_transformer"
    path = folder / f"{kind}-{xxhash.xxh3_128_hexdigest(ascii((inputs, _code_digest())).encode())}"
    if path.exists():
        return path
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with written_whole(path) as draft:
            write(draft)
    except OSError as error:
        raise UserError(
            f"Cannot write to the cache in {folder} ({error.strerror or error}): "
            "make room there, or set HF_DATASETS_CACHE to another folder."
        ) from error
    return path


def cached_dataset(
    kind: str, inputs: object, schema: pa.Schema, batches: Iterator[pa.RecordBatch], findings: Findings
) -> tuple[datasets.Dataset, Findings]:
    """`batches` mapped from disk, so that they need not fit in memory, and what making them found.

    `findings` is a list or dict that `batches` fills as it runs. A later run gets both from the cache.
    """

    def write_batches(path: Path) -> None:
        with pa.ipc.new_stream(str(path), schema) as writer:
            for batch in filter(len, batches):
                writer.write_batch(batch)

    def write_findings(path: Path) -> None:
        for _ in batches:  # already used up, unless an interrupted run saved only the batches
            pass
        path.write_text(json.dumps(findings), encoding="utf-8")

    dataset = datasets.Dataset.from_file(str(cached_file(kind, inputs, write_batches)))
    found = cached_file(f"{kind}-findings", inputs, write_findings)
    return dataset, json.loads(found.read_text(encoding="utf-8"))


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def progress_bar(description: str, total: int | None = None) -> tqdm:
    """Counts pairs on standard error, once a job has lasted long enough to need it."""
    hidden = datasets.are_progress_bars_disabled()
    return tqdm(desc=description, total=total, unit=" pairs", unit_scale=True, delay=2, disable=hidden)


@functools.cache
def _code_digest() -> str:
    """Part of every name, so that a release which reads or tokenizes differently reuses nothing."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return xxhash.xxh3_128_hexdigest(b"".join(file.read_bytes() for file in files))
