"""From a corpus to token ids. Every step goes through the corpus in batches, so its size does not matter."""

import json
import math
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from datasets import Dataset
from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerBase

from vanilla_transformer.data.cache import cached_dataset, cached_file, progress_bar
from vanilla_transformer.data.pairs import BATCH_PAIRS, as_dataset, as_table, content_hash
from vanilla_transformer.data.tokenizer import train_on_pairs, wrap_tokenizer
from vanilla_transformer.errors import UserError

TOKENIZER_SAMPLE_BYTES = 30_000_000  # more text changes the vocabulary little, and costs memory
LONG_SENTENCE_BYTES = 1000
LONGEST_TOKEN_CHARACTERS = 65  # text with more characters than this per allowed token is not even tokenized

# One side is absurdly longer than the other at 4 times its tokens plus 12. The margin spares short pairs
# such as an abbreviation and its meaning.
MAX_LENGTH_RATIO, LENGTH_MARGIN = 4, 12

ENCODED = pa.schema(
    {
        "input_ids": pa.list_(pa.int32()),
        "labels": pa.list_(pa.int32()),
        "source_length": pa.int32(),
        "target_length": pa.int32(),
    }
)


def fingerprint(corpus: Dataset) -> str:
    """A hash of the pairs and their order, wherever they were read from."""
    return content_hash(as_table(corpus))


def hold_out(corpus: Dataset, size: int, seed: int) -> tuple[Dataset, Dataset]:
    """Split off about `size` pairs for validation. All pairs with the same source stay on one side."""
    table = as_table(corpus)
    sources, targets = (sentence_hashes(column, seed) for column in table.columns)
    # Sorting by a seeded hash both groups equal sources and shuffles the groups.
    _, group, group_sizes = np.unique(sources, return_inverse=True, return_counts=True)
    if len(group_sizes) < 2:
        raise UserError(
            "The corpus needs at least two different sources to hold one out: add pairs or give --validation."
        )

    # Taken only if nothing else is left: pairs that would flatter the score, or say nothing about it.
    last_resort = group_sizes > size
    last_resort[group[_shares_target(group, targets)]] = True
    for column, hashes in zip(table.columns, (sources, targets), strict=True):
        unusable = (hashes == _sentence_hash("", seed)) | (_byte_lengths(column) > LONG_SENTENCE_BYTES)
        last_resort[group[unusable]] = True
    candidates = np.argsort(last_resort, kind="stable")[:-1]  # one group always stays for training
    count = np.searchsorted(np.cumsum(group_sizes[candidates]), size, side="right")
    held = np.flatnonzero(np.isin(group, candidates[: max(count, min(size, 1))]))

    # Slices share the corpus's memory, and are far quicker to read than a list of indices.
    gaps = zip([0, *held + 1], [*held, len(table)], strict=True)
    train = pa.concat_tables(table.slice(start, end - start) for start, end in gaps)
    validation = pa.concat_tables(
        [table.slice(0, 0), *(table.slice(row, 1) for row in held)]
    ).combine_chunks()
    return as_dataset(train), as_dataset(validation)


def count_overlap(train: Dataset, validation: Dataset) -> int:
    """How many validation sources also occur in training, apart from case and outer spaces."""
    seen, asked = (sentence_hashes(as_table(corpus)["source"], seed=0) for corpus in (train, validation))
    return int(np.isin(asked[asked != _sentence_hash("", seed=0)], seen).sum())


def learn_tokenizer(corpus: Dataset, vocab_size: int, tags: Sequence[str] = ()) -> PreTrainedTokenizerBase:
    """The tokenizer for both sides of `corpus`, learned from an even sample if it is large. Cached.

    Each of the `tags` is one more token, which takes the space after it.
    """
    vocab_size -= len(tags)

    def write(file: IO[bytes]) -> None:
        table = as_table(corpus)
        text_bytes = sum(_byte_lengths(column).sum() for column in table.columns)
        step = max(1, math.ceil(text_bytes / TOKENIZER_SAMPLE_BYTES))
        sample: list[tuple[str, str]] = []
        for start, (sources, targets) in _batches(table, "Sampling text for the vocabulary"):
            sample += zip(sources[-start % step :: step], targets[-start % step :: step], strict=True)
        file.write(train_on_pairs(sample, vocab_size).backend_tokenizer.to_str().encode())

    path = cached_file("tokenizer", (fingerprint(corpus), vocab_size), write)
    backend = Tokenizer.from_file(str(path))
    backend.add_tokens([AddedToken(tag, rstrip=True, normalized=False) for tag in tags])
    return wrap_tokenizer(backend)


def encode_corpus(
    corpus: Dataset, tokenizer: PreTrainedTokenizerBase, max_tokens: int
) -> tuple[Dataset, dict[str, int]]:
    """Token ids of the pairs fit for training, and how many were left out for each reason. Cached."""
    left_out: Counter[str] = Counter()
    batches = (
        _encode_batch(sources, targets, tokenizer, max_tokens, left_out)
        for _, (sources, targets) in _batches(as_table(corpus), "Tokenizing")
    )
    inputs = (fingerprint(corpus), _tokenizer_digest(tokenizer), max_tokens)
    encoded, counts = cached_dataset("ids", inputs, ENCODED, batches, left_out)
    return encoded, {reason: count for reason, count in counts.items() if count}


def _encode_batch(
    sources: list[str],
    targets: list[str],
    tokenizer: PreTrainedTokenizerBase,
    max_tokens: int,
    left_out: Counter[str],
) -> pa.RecordBatch:
    # Outer spaces are layout, which a model never sees when it translates.
    filled = [
        pair for pair in zip(map(str.strip, sources), map(str.strip, targets), strict=True) if all(pair)
    ]
    left_out["empty side"] += len(sources) - len(filled)
    pairs = [pair for pair in filled if max(map(len, pair)) <= max_tokens * LONGEST_TOKEN_CHARACTERS]
    left_out["too long"] += len(filled) - len(pairs)
    if not pairs:
        return pa.RecordBatch.from_pylist([], ENCODED)

    options = {"return_attention_mask": False, "split_special_tokens": True, "verbose": False}
    input_ids = tokenizer([source for source, _ in pairs], **options)["input_ids"]
    labels = tokenizer(text_target=[target for _, target in pairs], **options)["input_ids"]
    lengths = np.array([[len(ids) for ids in side] for side in (input_ids, labels)])  # [2, pairs]
    longer, shorter = lengths.max(axis=0), lengths.min(axis=0)
    too_long = longer > max_tokens
    lopsided = ~too_long & (longer > MAX_LENGTH_RATIO * shorter + LENGTH_MARGIN)
    left_out["too long"] += int(too_long.sum())
    left_out["absurd length ratio"] += int(lopsided.sum())
    return pa.record_batch([input_ids, labels, *lengths], schema=ENCODED).filter(~(too_long | lopsided))


def _tokenizer_digest(tokenizer: PreTrainedTokenizerBase) -> str:
    """A hash of what the tokenizer saves, less the padding and truncation that its last call left behind."""
    digest = xxhash.xxh3_128(type(tokenizer).__name__.encode())
    if tokenizer.is_fast:
        saved = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
        digest.update(json.dumps(saved).encode())
        return digest.hexdigest()
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        for file in sorted(Path(folder).glob("*.*")):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def _batches(table: pa.Table, description: str) -> Iterator[tuple[int, list[list[str]]]]:
    """Each batch's first row number, with its sources and its targets."""
    with progress_bar(description, len(table)) as bar:
        for start in range(0, len(table), BATCH_PAIRS):
            batch = table.slice(start, BATCH_PAIRS)
            yield start, [column.to_pylist() for column in batch.columns]
            bar.update(len(batch))


def _byte_lengths(column: pa.ChunkedArray) -> np.ndarray:
    return pc.binary_length(column).to_numpy()


def _sentence_hash(sentence: str, seed: int) -> int:
    return xxhash.xxh3_64_intdigest(sentence.strip().casefold().encode(), seed)


def sentence_hashes(column: pa.ChunkedArray, seed: int) -> np.ndarray:
    """Eight bytes that stand for each sentence, so that millions can be compared in little memory."""
    batches = _batches(pa.table({"text": column}), "Comparing sentences")
    hashes = (_sentence_hash(sentence, seed) for _, (sentences,) in batches for sentence in sentences)
    return np.fromiter(hashes, np.uint64)


def _shares_target(group: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """True for each pair whose target also translates another source."""
    _, first_row, target = np.unique(targets, return_index=True, return_inverse=True)
    return np.isin(target, target[group != group[first_row[target]]])
