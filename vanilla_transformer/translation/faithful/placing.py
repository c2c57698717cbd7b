"""Puts tags, emoji and line breaks back among the words of a translation. Pairs stay well nested."""

import numpy as np

from vanilla_transformer.text.plain_text import Mark
from vanilla_transformer.translation.faithful.words import Source, Word, best_gap, best_run


def with_marks(source: Source, words: list[Word], marks: list[Mark], start: int, end: int) -> str:
    """`words` translate the source from `start` to `end`, where `marks` lie. No space comes first."""
    runs: dict[int, tuple[Mark, int]] = {}  # by the first word of a pair: the pair, and where it ends
    is_taken = np.zeros(len(words), bool)
    fits = [(mark, _fit(source, words, mark, start, end)) for mark in marks if mark.closing]
    for pair, fit in sorted(fits, key=lambda entry: -entry[1].max(initial=-np.inf)):  # the surest first
        score, first, last = best_run(fit, is_taken)
        if score > -np.inf:
            runs[first], is_taken[first:last] = (pair, last), True

    placed = {id(pair) for pair, _ in runs.values()}
    points: dict[int, list[Mark]] = {}
    gap, is_inside = 0, np.zeros(len(words) + 1, bool)
    for first, (_, last) in runs.items():
        is_inside[first + 1 : last] = True
    for point in (mark for mark in marks if id(mark) not in placed):  # they keep their order
        gap = _gap_for(source, words, point, (start, end), is_inside | (np.arange(len(is_inside)) < gap))
        points.setdefault(gap, []).append(point)

    pieces, index = [], 0
    while True:
        space = words[index].space if 0 < index < len(words) else ""
        pieces.append(_in_gap(points.get(index, []), space, index == 0, index == len(words)))
        if index == len(words):
            return "".join(pieces)
        if index in runs:
            pair, last = runs[index]
            inner = with_marks(source, words[index:last], pair.inside, pair.start, pair.end)
            pieces.append(pair.opening + inner + pair.closing)
            index = last
        else:
            pieces.append(words[index].text)
            index += 1


def _fit(source: Source, words: list[Word], pair: Mark, start: int, end: int) -> np.ndarray:
    before, after = source.text[start : pair.start].strip(), source.text[pair.end : end].strip()
    if _has_words(before + after):
        return source.fit(words, pair.start, pair.end)
    # It holds all the words, and the punctuation on each side where it does in the source.
    inner = [index for index, word in enumerate(words) if not word.is_punctuation] or [0, len(words) - 1]
    first, last, places = (
        inner[0] if before else 0,
        inner[-1] if after else len(words) - 1,
        np.arange(len(words)),
    )
    return np.where(places[:, None] <= places, -abs(places[:, None] - first) - abs(places - last), -np.inf)


def _has_words(text: str) -> bool:
    return any(character.isalnum() or character == "\ufffc" for character in text)


def _gap_for(
    source: Source, words: list[Word], point: Mark, whole: tuple[int, int], is_barred: np.ndarray
) -> int:
    before, after = source.text[whole[0] : point.start].strip(), source.text[point.end : whole[1]].strip()
    scores = -np.arange(len(words) + 1.0)
    if before and not after:
        scores = -scores
    elif before and not _has_words(after):  # before the final punctuation
        scores = -abs(
            scores
            + max((index + 1 for index, word in enumerate(words) if not word.is_punctuation), default=0)
        )
    elif before:
        scores = np.array(best_gap(source, words, point.start, point.end))
        scores[[0, -1]] -= 10
        if " " in source.text[point.start - 1 : point.start + 1]:
            scores[:-1] += [5 * bool(word.space) for word in words]
    return int(np.where(is_barred, -np.inf, scores).argmax())


def _in_gap(points: list[Mark], space: str, is_first: bool, is_last: bool) -> str:
    """The points, spaced as they were in the source as far as the gap allows."""
    if not points:
        return space
    text = "".join(
        " " * (index > 0 and point.space_before) + _whole(point) for index, point in enumerate(points)
    )
    before, after = points[0].space_before and not is_first, points[-1].space_after and not is_last
    if not any(point.parts_words for point in points):
        after = bool(space) and (after or not before) or (after and is_first)
    return " " * before + text + " " * after


def _whole(mark: Mark) -> str:
    """A pair for which no word was left stays, empty."""
    return mark.opening + "".join(map(_whole, mark.inside)) + mark.closing
