"""Leaves out the pairs that would teach a model to copy, or to write the wrong language."""

import io
from collections.abc import Collection
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from datasets import Dataset

from vanilla_transformer.data.cache import cached_file
from vanilla_transformer.data.pairs import BATCH_PAIRS, as_table, content_hash
from vanilla_transformer.data.preparation import sentence_hashes
from vanilla_transformer.data.side_languages import are_prose, check_languages
from vanilla_transformer.errors import UserError
from vanilla_transformer.text.languages import same_language

# By the name that --keep takes: the reason that is shown. A pair counts under the first that holds.
REASONS = {
    "copies": "a copy",
    "turned": "turned round",
    "language": "in the wrong language",
    "repeats": "repeated",
    "validation": "a validation source",
}
RULES = (*REASONS, "shifts")
KEPT = -1

COPYING_IS_THE_TASK = 0.9  # of the pairs
RAMPANT_COPIES = 0.1

WINDOW, LARGEST_SHIFT = 100, 20  # lines


def find_faults(
    corpus: Dataset, name: str, languages: tuple[str | None, str | None], keep: Collection[str]
) -> np.ndarray:
    """For each pair, the place of its fault in REASONS, or KEPT. Cached."""

    def write(file: IO[bytes]) -> None:
        np.save(file, _faults(as_table(corpus), name, languages, keep))

    inputs = content_hash(as_table(corpus)), languages, sorted(keep)
    return np.load(io.BytesIO(cached_file("faults", inputs, write).read_bytes()))


def _faults(
    table: pa.Table, name: str, languages: tuple[str | None, str | None], keep: Collection[str]
) -> np.ndarray:
    sources, targets = (sentence_hashes(column, 0) for column in table.columns)
    is_copy, found = sources == targets, {}
    is_one_language = all(languages) and same_language(*languages)  # type: ignore[arg-type]
    if not is_one_language and is_copy.mean() < COPYING_IS_THE_TASK:
        copies = np.flatnonzero(is_copy)
        is_prose = are_prose(table["source"].take(copies))
        found["copies"] = np.zeros_like(is_copy)
        found["copies"][copies[is_prose]] = True
        # Where copying is rife, a short text is no name either if it is translated elsewhere.
        if is_prose.sum() > RAMPANT_COPIES * len(table):
            found["copies"] |= is_copy & (
                np.isin(sources, sources[~is_copy]) | np.isin(targets, targets[~is_copy])
            )
        if not {"turned", "language"} <= {*keep}:
            found["turned"], found["language"], are_swapped = check_languages(table, languages, is_copy)
            found["language"] &= ~is_copy & ~found["turned"]  # those have rules of their own
            if are_swapped and "turned" not in keep:
                raise UserError(
                    f"The sides of {name} are swapped, as the text shows: they are not {languages[0]} and "
                    f"{languages[1]}, but the reverse. Swap the files or columns, or add --keep turned."
                )
    found["repeats"] = _are_repeats(table)
    faults = np.full(len(table), KEPT, np.int8)
    for place, rule in reversed(list(enumerate(REASONS))):
        if rule in found and rule not in keep:
            faults[found[rule]] = place
    return faults


def _are_repeats(table: pa.Table) -> np.ndarray:
    """To the letter, apart from outer spaces. The first of each stays."""
    hashes = (
        xxhash.xxh3_64_intdigest(f"{source.strip()}\0{target.strip()}".encode())
        for start in range(0, len(table), BATCH_PAIRS)
        for source, target in zip(*table.slice(start, BATCH_PAIRS).to_pydict().values(), strict=True)
    )
    is_repeat = np.ones(len(table), bool)
    is_repeat[np.unique(np.fromiter(hashes, np.uint64), return_index=True)[1]] = False
    return is_repeat


def refuse_shifted_lines(corpus: Dataset, name: str) -> None:
    """Long sentences have long translations. If that holds only between other lines, one side has slipped."""
    lengths = [
        np.log1p(pc.utf8_length(column).to_numpy()).astype(np.float32) for column in as_table(corpus).columns
    ]
    # Differences, as a corpus may be sorted by length.
    source, target = (np.diff(side) for side in lengths)
    windows = len(source) // WINDOW
    if not windows:
        return

    def in_windows(values: np.ndarray) -> np.ndarray:
        rows = values[: windows * WINDOW].reshape(windows, WINDOW)
        return rows / np.maximum(1e-6, np.linalg.norm(rows, axis=1, keepdims=True))

    shifts, own = np.arange(-LARGEST_SHIFT, LARGEST_SHIFT + 1), in_windows(source)
    agreement = np.stack([(own * in_windows(np.roll(target, -shift))).sum(axis=1) for shift in shifts])
    best, aligned = shifts[agreement.argmax(axis=0)], agreement[LARGEST_SHIFT]
    is_shifted = (agreement.max(axis=0) > 0.6) & (aligned < 0.25)
    # Chance can do that once, unless the match is nearly perfect.
    is_lasting = np.append(is_shifted[1:] & (best[1:] == best[:-1]), False) | (agreement.max(axis=0) > 0.8)
    for window in np.flatnonzero(is_shifted & is_lasting)[:1]:
        shift = int(best[window])
        # It may have begun earlier, among sentences whose lengths say less.
        gains = agreement[LARGEST_SHIFT + shift, :window] - aligned[:window]
        start = max(0, int(np.append(0, gains.cumsum()).argmin()) - 1) * WINDOW
        errors = [(lengths[0] - np.roll(lengths[1], -own))[start : start + 2 * WINDOW] for own in (0, shift)]
        usual = np.median(errors[1][-WINDOW // 2 :])
        line = (
            start + int(np.append(0, np.cumsum(abs(errors[0] - usual) - abs(errors[1] - usual))).argmin()) + 1
        )
        raise UserError(
            f"From about pair {line:,} of {name} on, each source goes with the target {abs(shift)} "
            f"line{'s' * (abs(shift) > 1)} {'below' if shift > 0 else 'above'} it: "
            "mend the files there, or add --keep shifts."
        )
