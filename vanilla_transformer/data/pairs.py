"""The one form that every corpus takes: an Arrow table of two text columns."""

import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from datasets import Dataset

PAIRS = pa.schema({"source": pa.string(), "target": pa.string()})
BATCH_PAIRS = 2000


def as_table(corpus: Dataset) -> pa.Table:
    return _as_text(corpus.with_format("arrow", columns=PAIRS.names)[:])


def as_dataset(table: pa.Table) -> Dataset:
    # Without a fingerprint, `datasets` makes one by serialising the whole table in memory.
    table = _as_text(table)
    return Dataset(table, fingerprint=content_hash(table))


def content_hash(table: pa.Table) -> str:
    """Depends on the pairs and their order, not on how they are stored."""
    digests = []
    for column in table.columns:
        lengths, text = xxhash.xxh3_128(), xxhash.xxh3_128()
        for chunk in column.chunks:
            lengths.update(pc.binary_length(chunk).to_numpy())
            text.update(pc.binary_join(pa.ListArray.from_arrays([0, len(chunk)], chunk), "")[0].as_buffer())
        digests += [lengths.digest(), text.digest()]
    return xxhash.xxh3_128_hexdigest(b"".join(digests))


def _as_text(table: pa.Table) -> pa.Table:
    columns = [table[name].cast(pa.string()) for name in PAIRS.names]
    return pa.table(
        [column.fill_null("") if column.null_count else column for column in columns], schema=PAIRS
    )
