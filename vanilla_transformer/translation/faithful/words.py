"""A translation as words, each linked to the part of the source that it translates."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from vanilla_transformer.text.protected import find_protected
from vanilla_transformer.text.sentences import CJK

Place = tuple[int, int]

# Python's \w lacks the combining marks, of which the scripts of India have many.
MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0981-\u0df3\u200c\u200d"
UNSPACED = f"{CJK}\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
THAI_MARKS = "\u0e31\u0e33-\u0e3a\u0e47-\u0e4e\u0eb1\u0eb4-\u0ebc\u0ec8-\u0ecd\u102b-\u103e\u17b6-\u17d3"
UNIT = re.compile(rf"\d+|(?:[^\W\d_{UNSPACED}]|[{MARKS}])+|\S[{THAI_MARKS}]*")
IS_UNSPACED = re.compile(f"[{UNSPACED}]").match
BYTE_TOKEN = re.compile("<0x..>")

# These were fitted to the tags of LibreOffice's help and to single words of captions, on four models.
SHARPNESS = 2  # the power to which attention's weights are raised
FOR_ALIKE, TIMES_ALIKE = 0.5, 5  # what a link gains, by sum and by product, if its two words look alike
ACROSS_KINDS = 0.3  # what is left of a link between a word and a punctuation mark
WORD_COST, MARK_COST = 0.55, 0.05  # a run gains each word's share of the part, less this
FOR_GLOSS_WORD, FOR_WHOLE_GLOSS = 0.3, 0.6
LENGTH_COST, SMALL_EDGE_COST, FOR_SAME_EDGE = 0.2, 0.2, 0.3


class NeedsLinks(Exception):
    """Finding them takes another pass of the model, so it is done only for the sentences that ask."""


@dataclass(slots=True, eq=False)
class Word:
    space: str  # before it
    text: str
    start: int = -1  # in the model's output
    links: Any = None  # its share of each of the source's units
    source: Place | None = None  # known for certain. Such a word is never replaced.
    is_verbatim: bool = False
    is_invented: bool = False  # a tag or a placeholder of the model's own

    @property
    def is_punctuation(self) -> bool:
        return not self.is_verbatim and not any(map(str.isalnum, self.text))


def split_words(text: str, source: str) -> list[Word]:
    """What the model has copied from the `source` is not invented, such as a stand-in between braces."""
    words, done, source = [], 0, source.replace(" ", "")
    invented = [
        span
        for span in find_protected(text)
        if span.kind not in ("entity", "percent")
        and text[span.start : span.end].replace(" ", "") not in source
    ]
    for start, end in [*((span.start, span.end) for span in invented), (len(text), len(text))]:
        for unit in UNIT.finditer(text, done, start):
            words.append(Word(text[done : unit.start()], unit[0], unit.start()))
            done = unit.end()
        if start < end:
            words.append(Word(text[done:start], text[start:end], start, is_invented=True))
            done = end
    return words


def as_text(words: Sequence[Word]) -> str:
    return "".join(word.space + word.text for word in words).lstrip()


class Source:
    """The plain text of a sentence, in units. `glosses` are the model's translations of some parts alone."""

    def __init__(self, text: str, glosses: dict[Place, str]) -> None:
        self.text, self.glosses = text, glosses
        self.starts, self.ends = np.array([unit.span() for unit in UNIT.finditer(text)]).reshape(-1, 2).T

    def shares(self, words: Sequence[Word], start: int, end: int) -> np.ndarray:
        """How much of each word comes from this part of the source."""
        inside = np.clip(np.minimum(self.ends, end) - np.maximum(self.starts, start), 0, None)
        inside, shares = inside / (self.ends - self.starts), []
        for word in words:
            if word.source:
                first, last = word.source
                shares.append(max(0, min(last, end) - max(first, start)) / (last - first))
            elif word.links is None:
                raise NeedsLinks
            else:
                shares.append(word.links @ inside)
        return np.array(shares)

    def fit(self, words: Sequence[Word], start: int, end: int) -> np.ndarray:
        """How well each run of words, [first, last], translates this part of the source. Above 0 is well.

        Attention alone is often a word off, so the model's translation of the part by itself counts too.
        """
        shares, own = self.shares(words, start, end), UNIT.findall(self.text[start:end]) or [""]
        gloss = _trimmed(UNIT.findall(self.glosses.get((start, end), "")), own)
        # The part may also have been left as it is.
        likeness = [_likeness_table([word.text for word in words], units) for units in (gloss, own)]
        gains = shares - WORD_COST + FOR_GLOSS_WORD * likeness[0].max(axis=1, initial=0)
        gains[[word.is_punctuation for word in words]] = -MARK_COST
        sums, places = np.append(0, gains.cumsum()), np.arange(len(words))
        scores, lengths = sums[1:] - sums[:-1, None], places + 1 - places[:, None]
        misfits = (np.abs(lengths - size) / size**0.5 for size in (len(own), len(gloss) or len(own)))
        scores -= LENGTH_COST * np.minimum(*misfits)
        may_cut_a_word = "-" in self.text[start - 1 : start] + self.text[end : end + 1]
        scores += _edge_scores(words, own[0], may_cut_a_word, 0)[:, None]
        scores += _edge_scores(words, own[-1], may_cut_a_word, 1)
        scores += np.maximum(*(_whole_matches(table, shares) for table in likeness))
        return np.where(lengths > 0, scores, -np.inf)


def _edge_scores(words: Sequence[Word], unit: str, may_cut_a_word: bool, side: int) -> np.ndarray:
    """How well each word would begin (0) or end (1) a run, for a part that has this unit there."""
    gaps = list(pairwise([None, *words, None]))[side:]
    scores = np.zeros(len(words))
    for index, word in enumerate(words):
        if word.is_punctuation:
            scores[index] = -1 if unit.isalnum() or unit == "\ufffc" else FOR_SAME_EDGE * (word.text == unit)
        elif _is_small(word.text) and not word.source and not _is_small(unit):
            scores[index] = -SMALL_EDGE_COST  # an article or a preposition looks ahead to its noun
        if not may_cut_a_word and _are_hyphenated(*gaps[index]):
            scores[index] -= 2 * WORD_COST
    return scores


def _whole_matches(likeness: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """A gain for each run that reads like these units, if attention supports it or it has no rival."""
    words, units = likeness.shape
    gains = np.zeros((words, words))
    for first in range(words - units + 1) if units else ():
        alike = likeness[first:].diagonal()
        is_alone = alike.min() == 1 and (likeness[:, 0] == 1).sum() == 1
        if alike.min() > 0 and (is_alone or shares[first : first + units].mean() > 0.01):
            gains[first, first + units - 1] = FOR_WHOLE_GLOSS * alike.mean() * units**0.5 * (1 + is_alone / 2)
    return gains


def best_run(scores: np.ndarray, is_taken: Any) -> tuple[float, int, int]:
    """Of the runs in `Source.fit` that hold no taken word: the best one's score, its start and its end."""
    taken = np.append(0, np.cumsum(is_taken))
    scores = np.where(taken[1:] > taken[:-1, None], -np.inf, scores)
    first, last = divmod(int(scores.argmax()), len(scores)) if scores.size else (0, 0)
    return scores[first, last] if scores.size else -np.inf, first, last + 1


def _trimmed(gloss: list[str], own: list[str]) -> list[str]:
    """A model that knows only sentences makes one of a single word, with an article and a stop at least."""
    while gloss and not gloss[-1].isalnum() and own[-1].isalnum():
        gloss = gloss[:-1]
    if len(gloss) > len(own) and _is_small(gloss[0]) and not (own[1:] and _is_small(own[0])):
        gloss = gloss[1:]
    size, own_size = (len("".join(units).encode()) for units in (gloss, own))
    return (
        gloss if size <= 2 * own_size + 8 and not (len(own) == 1 and any(map(_is_small, gloss[1:]))) else []
    )


def _are_hyphenated(left: Word | None, right: Word | None) -> bool:
    return bool(
        left
        and right
        and not right.space
        and "-" in (left.text, right.text)
        and not (left.source or right.source)
    )


def _is_small(word: str) -> bool:
    return (
        len(word) <= 3
        and word.isalpha()
        and not word.isupper()
        and not IS_UNSPACED(word)
        or word in ("A", "I")
    )


def best_gap(source: Source, words: Sequence[Word], start: int, end: int) -> list[float]:
    """For each gap, how well it parts what comes before a place in the source from what comes after it."""
    near = 30  # characters; farther words may well have changed sides
    before = source.shares(words, 0, start) + source.shares(words, start - near, start)
    after = source.shares(words, end, len(source.text)) + source.shares(words, end, end + near)
    return list(accumulate(before - after, initial=0.0))


def token_weights(maps: np.ndarray) -> np.ndarray:
    """From every head's attention, [heads, target, source], to one table without the end tokens.

    The later layers look at the word that is being translated, and the first ones mostly gather context.
    """
    heads, targets, sources = maps.shape
    if not heads:
        return diagonal(targets - 1, sources - 1)
    weights = np.linspace(1 / heads, 1, heads) ** 2
    return np.tensordot(weights / weights.sum(), maps[:, :-1, :-1], 1)


def diagonal(targets: int, sources: int) -> np.ndarray:
    """A guess for a model that shows no attention: both languages have one word order."""
    rows, columns = ((np.arange(count) + 0.5) / max(1, count) for count in (targets, sources))
    return np.exp(-2 * np.abs(rows[:, None] - columns) * max(targets, sources))


def token_places(pieces: Sequence[str], text: str) -> list[Place]:
    """Where each token lies in its text, by its spelling. One that is not found has no length."""
    places, done, bytes_left = [], 0, 0
    for piece in pieces:
        if BYTE_TOKEN.fullmatch(piece):
            if not bytes_left:
                done += len(text[done:]) - len(text[done:].lstrip(" ")) + 1
                bytes_left = len(text[done - 1 : done].encode()) or 1
            places.append((done - 1, done))
            bytes_left -= 1
            continue
        spelling, bytes_left = piece.strip(" ▁"), 0
        start = text.find(spelling, done, done + len(spelling) + 12) if spelling else -1
        places.append((start, done := start + len(spelling)) if start >= 0 else (done, done))
    return places


def link_words(
    words: list[Word], source: Source, weights: np.ndarray, tokens: tuple[list[Place], list[Place]]
) -> None:
    """`weights` is [target tokens, source tokens], and `tokens` are the places of those."""
    starts = np.array([word.start for word in words], int)
    in_word = _overlaps(tokens[0], starts, starts + [len(word.text) for word in words])
    in_unit = _overlaps(tokens[1], source.starts, source.ends)
    links = in_word.T @ weights @ (in_unit / np.maximum(1, in_unit.sum(axis=1, keepdims=True)))
    links = (links / np.maximum(1, in_word.sum(axis=0))[:, None]) ** SHARPNESS + 1e-6
    links *= 1 + diagonal(*links.shape) ** (1 / max(links.shape)) / 2  # tells two equal words apart
    links /= links.sum(axis=1, keepdims=True)
    units = [source.text[start:end] for start, end in zip(source.starts, source.ends, strict=True)]
    likeness = _likeness_table([word.text for word in words], units)
    is_mark = np.array([word.is_punctuation for word in words])[:, None] != np.array(
        [not unit[:1].isalnum() for unit in units]
    )
    links *= (1 + TIMES_ALIKE * likeness) * np.where(is_mark, ACROSS_KINDS, 1)
    links += FOR_ALIKE * likeness / np.maximum(1, likeness.sum(axis=1, keepdims=True))
    for _ in range(2):  # each unit of the source is translated about once
        links /= links.sum(axis=1, keepdims=True)
        links /= links.sum(axis=0) + 0.1
    for word, row in zip(words, links / links.sum(axis=1, keepdims=True), strict=True):
        word.links = row


def _overlaps(places: list[Place], starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    first, last = np.array(places, int).reshape(-1, 2).T
    return (np.minimum(last[:, None], ends) > np.maximum(first[:, None], starts)).astype(float)


def _likeness_table(words: list[str], units: list[str]) -> np.ndarray:
    units = [unit.lower() for unit in units]
    return np.array([_likeness(word, unit) for word in map(str.lower, words) for unit in units]).reshape(
        len(words), len(units)
    )


def _likeness(word: str, unit: str) -> float:
    """Names, numbers and punctuation are copied, and many words look like their translations."""
    if word == unit:
        return 1.0 if len(word) > 2 or not word.isascii() or not word.isalpha() else 0.3
    return 0.5 if min(len(word), len(unit)) >= 4 and (word[:4] == unit[:4] or unit[:5] in word) else 0.0
