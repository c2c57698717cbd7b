"""Which pairs of a corpus are turned round, or have a side in the wrong language.

The identifier lacks many languages, and is too slow for a large corpus. So it sees only a sample and the
suspects. All the rest is judged by a model of each side's byte trigrams, learned from the corpus itself.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vanilla_transformer.text.languages import identified, identifier_knows, language_code

SAMPLE_PAIRS, BATCH_PAIRS, HASH_BITS = 3000, 10_000, 17
FEWEST_EXAMPLES = 200  # from which one side can be judged alone
SHORTEST_JUDGED = 30  # trigrams; a shorter text is often a name or a title
TURNED_NATS, OTHER_SIDE_NATS_EACH = 3, 0.3
SUSPECT_SHARE, SURE = 0.03, 0.6
# A third language counts if this share of the sample is in it. The identifier's mistakes are scattered.
THIRD_LANGUAGE_SHARE = 0.01
IS_LETTER = np.array([byte > 127 or chr(byte).isalpha() for byte in range(256)])
# Names, titles and interface strings are rightly left as they are. Sentences are not.
PROSE = (
    r"(?:^| )(?:\p{Ll}{2,},? (?:.* )?){2}\p{Ll}{2}| \p{Ll}{2,} .*\p{Ll}[.!?]$"  # in a script with capitals
    r"|(?:\p{Lo}\pM*){12}|(?:(?:\p{Lo}\pM*){2,} ){3}|\p{Lo}{3}[。！？]$"  # in one without
)
MARKUP = r"<[^<>]*>|https?://\S+"
RARELY_TURNED = 0.005  # of the pairs; then a name that seems turned is more likely a name


class Findings(NamedTuple):
    is_turned: np.ndarray
    is_wrong: np.ndarray
    are_swapped: bool  # the two sides as a whole


def check_languages(table: pa.Table, names: tuple[str | None, str | None], is_copy: np.ndarray) -> Findings:
    codes = [code if identifier_knows(code := language_code(name)) else None for name in names]
    rows = np.random.default_rng(0).permutation(np.flatnonzero(~is_copy))[:SAMPLE_PAIRS]
    sample = table.take(rows)
    labels = [
        np.array([identified(text)[0] if any(codes) else "" for text in column.to_pylist()], str)
        for column in sample.columns
    ]
    is_right, is_swapped = (
        [labels[side] == (codes[side ^ turn] or "?") for side in (0, 1)] for turn in (0, 1)
    )
    swapped, right = (int((votes[0] | votes[1]).sum()) for votes in (is_swapped, is_right))
    are_swapped = swapped > max(2 * right, len(rows) / 2)

    # An example is a pair whose sides are as expected, as far as the identifier can tell.
    is_example = np.ones(len(rows), bool)
    for confirmed in is_right:
        is_example &= confirmed if confirmed.sum() > len(rows) / 4 else True
    if not is_example.any():
        return Findings(np.zeros_like(is_copy), np.zeros_like(is_copy), are_swapped)
    own, other, _ = _scores(sample, _models(sample.filter(is_example)))
    is_example &= (own - other).sum(axis=0) >= 0
    models = _models(sample.filter(is_example))
    own, other, sizes = _scores(table, models)  # each [2, pairs]

    is_turned = (other - own > TURNED_NATS).all(axis=0)
    is_long = (sizes >= SHORTEST_JUDGED) & (is_example.sum() >= FEWEST_EXAMPLES)
    is_turned &= is_long.all(axis=0) | (is_turned.mean() > RARELY_TURNED)
    is_wrong = np.zeros_like(is_turned)
    for column, suspects in zip(
        table.columns, is_long & (other - own > OTHER_SIDE_NATS_EACH * sizes), strict=True
    ):
        is_wrong[suspects] |= are_prose(column.filter(suspects))
    is_turned[rows] |= is_swapped[0] & is_swapped[1] & is_long[:, rows].all(axis=0) & (not are_swapped)
    for side, code in enumerate(codes):
        fit = own[side] / np.maximum(1, sizes[side])
        if code and is_right[side].sum() > len(rows) / 4 and is_long[side].any():
            third = {
                label
                for label, count in Counter(labels[side][is_long[side, rows]]).items()
                if count >= max(3, THIRD_LANGUAGE_SHARE * len(rows))
            } - {*codes}
            usual = np.quantile(fit[rows[is_example]], SUSPECT_SHARE)
            suspects = np.flatnonzero(
                is_long[side] & (fit < usual) & ~is_turned & ~is_wrong & ~is_copy & bool(third)
            )
            suspects = suspects[are_prose(table.column(side).take(suspects))]
            for row, text in zip(suspects, _bare(table.column(side).take(suspects)).to_pylist(), strict=True):
                label, probability = identified(text)
                is_wrong[row] = label in third and probability > SURE
    return Findings(is_turned, is_wrong, are_swapped)


def are_prose(texts: pa.ChunkedArray) -> np.ndarray:
    return pc.match_substring_regex(_bare(texts), PROSE).to_numpy()


def _bare(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.replace_substring_regex(texts, MARKUP, "")


def _trigrams(texts: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A hash for each byte and the two before it, whether the middle one is a letter, and the starts."""
    spaced = pc.binary_join_element_wise("", pc.utf8_lower(_bare(texts)), "", " ").combine_chunks()
    joined = pc.binary_join(pa.ListArray.from_arrays([0, len(spaced)], spaced), "")[0].as_buffer()
    values = np.frombuffer(joined, np.uint8)
    values = np.where(IS_LETTER[values], values, 0).astype(np.uint32)
    middle = np.roll(values, 1)
    hashes = ((np.roll(values, 2) << 16 | middle << 8 | values) * np.uint32(2654435761)) >> (32 - HASH_BITS)
    lengths = pc.binary_length(spaced).to_numpy()
    return hashes, middle > 0, lengths.cumsum() - lengths


def _models(examples: pa.Table) -> np.ndarray:
    """Each side's log-probability of each trigram."""
    counts = np.full((2, 2**HASH_BITS), 0.1)
    for side, column in enumerate(examples.columns):
        hashes, is_counted, _ = _trigrams(column)
        counts[side] += np.bincount(hashes[is_counted], minlength=2**HASH_BITS)
    return np.log(counts / counts.sum(axis=1, keepdims=True)).astype(np.float32)


def _scores(table: pa.Table, models: np.ndarray) -> np.ndarray:
    """Each text's log-probability by its own side's model and by the other's, and its number of trigrams."""
    found = np.zeros((3, 2, len(table)), np.float32)
    for start in range(0, len(table), BATCH_PAIRS):
        for side, column in enumerate(table.slice(start, BATCH_PAIRS).columns):
            hashes, is_counted, starts = _trigrams(column)
            for kind, values in enumerate((models[side][hashes], models[1 - side][hashes], np.float32(1))):
                found[kind, side, start : start + len(starts)] = np.add.reduceat(values * is_counted, starts)
    return found
