"""How sure the model is of a translation, and what else it would have written."""

import math
import re
import statistics
from typing import NamedTuple

from vanilla_transformer.translation import doubts
from vanilla_transformer.translation.codec import Codec
from vanilla_transformer.translation.engine import Engine
from vanilla_transformer.translation.faithful.sentence import Sentence
from vanilla_transformer.translation.faithful.words import UNIT, token_places
from vanilla_transformer.translation.segments import Text

DOUBTFUL = math.log(0.25)  # a word is doubtful if one of its tokens is less likely than this
FLAGGED = (
    0.7  # the share of its confidence that a translation keeps if it has looped, as loops are likely text
)


class Translation(NamedTuple):
    text: str
    score: float  # what the search ranks by: the log-probability over the length penalty
    tokens: list[int]  # as the model wrote them, the end token included
    log_probs: list[float]  # of each token
    source_tokens: list[int]


class Review(NamedTuple):
    source: str
    translation: str
    confidence: float  # from 0 to 1
    flags: list[str]
    doubtful_words: list[tuple[int, int]]  # where they start and end in the translation


def reviews(engine: Engine, codec: Codec, sources: list[str], texts: list[Text]) -> list[Review]:
    scored = _log_probs(engine, [(sentence, 0) for text in texts for sentence in _searched(text)])
    found = []
    for source, text in zip(sources, texts, strict=True):
        sentences, translation = _searched(text), text.translation()
        confidence = _confidence(sentences, [value for one in sentences for value in scored[one, 0]])
        confidence *= FLAGGED if text.flags & {doubts.CUT, doubts.LOOP} else 1
        words, done = [], 0
        for sentence in sentences:
            start = translation.find(sentence.translations[0][1:], done)  # its first letter may have changed
            done = max(done, start - 1)
            words += [
                (done + first, done + last) for first, last in _doubtful(codec, sentence, scored[sentence, 0])
            ] * (start >= 0)
            done += len(sentence.translations[0]) * (start >= 0)
        found.append(Review(source, translation, round(confidence, 4), sorted(text.flags), words))
    return found


def alternatives(engine: Engine, texts: list[Text], with_log_probs: bool) -> list[list[Translation]]:
    """Where a text has several sentences, its n-th translation joins their n-th ones."""
    candidates = [
        (sentence, rank)
        for text in texts
        for sentence in _searched(text)
        for rank in range(len(sentence.hypotheses) * with_log_probs)
    ]
    scored = _log_probs(engine, candidates)

    def describe(text: Text, rank: int) -> Translation:
        total, tokens, log_probs, source_tokens = 0.0, [], [], []
        for sentence in _searched(text):
            own = min(rank, len(sentence.hypotheses) - 1)
            hypothesis, values = sentence.hypotheses[own], scored.get((sentence, own), [])
            total += sum(values) if values and math.isnan(hypothesis.score) else hypothesis.score  # a sample
            tokens += hypothesis.tokens
            log_probs += values
            source_tokens += sentence.ids
        return Translation(text.translation(rank), total, tokens, log_probs, source_tokens)

    counts = (max((len(sentence.hypotheses) for sentence in _searched(text)), default=1) for text in texts)
    return [
        [describe(text, rank) for rank in range(count)] for text, count in zip(texts, counts, strict=True)
    ]


def _confidence(sentences: list[Sentence], log_probs: list[float]) -> float:
    """The tokens' mean probability, lowered by three things that go with bad translations."""
    if not sentences:
        return 1.0
    tokens = sum(len(sentence.ids) for sentence in sentences)
    units = sum(len(UNIT.findall(sentence.model_text)) + 1 for sentence in sentences)
    completeness = min(1, len(log_probs) / tokens) ** 0.5
    context = tokens / (tokens + 2)
    familiarity = math.exp(-0.2 * max(0, tokens / units - 1))  # rare words take many tokens
    return statistics.fmean(map(math.exp, log_probs)) * completeness * context * familiarity


def _searched(text: Text) -> list[Sentence]:
    return [sentence for sentence in text.leaves() if sentence.hypotheses]


def _log_probs(
    engine: Engine, candidates: list[tuple[Sentence, int]]
) -> dict[tuple[Sentence, int], list[float]]:
    sources = [sentence.ids for sentence, _ in candidates]
    targets = [sentence.hypotheses[rank].tokens for sentence, rank in candidates]
    return dict(zip(candidates, engine.score(sources, targets) if sources else [], strict=True))


def _doubtful(codec: Codec, sentence: Sentence, log_probs: list[float]) -> list[tuple[int, int]]:
    """Their places in the sentence's translation. A word that was replaced is not there."""
    output, found, done = sentence.outputs[0], [], 0
    places = token_places(codec.spellings(sentence.hypotheses[0].tokens, True), output)
    unsure = [place for place, log_prob in zip(places, log_probs, strict=True) if log_prob < DOUBTFUL]
    written = [
        (unit[0].lower(), unit.span())
        for unit in UNIT.finditer(re.sub("<[^<>]*>", _blank, sentence.translations[0]))
    ]
    for word in UNIT.finditer(output):
        index = next(
            (i for i in range(done, min(done + 30, len(written))) if written[i][0] == word[0].lower()), None
        )
        if index is not None and word[0].isalpha():
            done = index + 1
            if any(start < word.end() and word.start() < end for start, end in unsure):
                found.append(written[index][1])
    return found


def _blank(tag: re.Match[str]) -> str:
    return " " * len(tag[0])
