"""Changes some pairs of each batch, so that a new model meets what its corpus lacks.

Casing, the missing stop and noise follow Firefox's translation pipeline (OpusTrainer). Made-up names teach a
model to copy what it does not know, and a target word inside the source teaches it to take a given term.
"""

import random
import string
from collections.abc import Sequence

import numpy as np
import regex

from vanilla_transformer.training.plan.recipes import Plan
from vanilla_transformer.translation.codec import Codec

Ids = list[int]
Pair = tuple[str, str]

LEXICON_MEETINGS = 2_000_000  # of a source token with a target token, from which the lexicon is counted
FEWEST_MEETINGS, LEAST_DICE = 3, 0.4
LONGEST_IN_CAPITALS = 24  # tokens; in capitals a sentence takes three times as many
STOPS = {".", "。"}
SPACED_LETTER = r"[\p{L}\p{M}--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]]"
CONTENT_WORD = regex.compile(r"\p{L}{3,}|\p{Han}+")
OPENING, SUBJECT_SHARE = regex.compile(r"(?:\S+ ){0,2}"), 0.4
WORD_START = regex.compile(r"(?<![\p{L}\p{M}'’])\p{Ll}")
NOISE = (string.digits, string.ascii_uppercase, string.ascii_letters + string.digits, "#$%&*+/=@^_|~§©°µ±×→★")


class Variations:
    """Each batch's changes follow from its seed alone, so a resumed run makes the same ones."""

    def __init__(self, plan: Plan, codec: Codec, sample: Sequence[tuple[Ids, Ids]], max_tokens: int) -> None:
        self.plan, self.codec, self.max_tokens = plan, codec, max_tokens
        tokens = range(len(codec.vocabulary()))
        self.spelling = [text.strip() for text in codec.decode([[token] for token in tokens])]
        self.lexicon = {
            source: target
            for source, target in likely_translations(sample, len(tokens)).items()
            if all(CONTENT_WORD.fullmatch(self.spelling[token]) for token in (source, target))
        }
        syllables = {
            text.lower() for text in self.spelling if len(text) <= 4 and regex.fullmatch(r"\p{LC}+", text)
        }
        self.syllables = sorted(syllables) + 20 * list(string.ascii_lowercase)

    def __call__(self, source: Ids, target: Ids, chance: random.Random) -> tuple[Ids, Ids]:
        plan = self.plan
        if chance.random() < plan.no_stop_share and min(len(source), len(target)) > 2:
            source, target = self._without_stop(source, target)
        changes = [
            change
            for share, change in (
                (plan.name_share, self._with_a_name),
                (plan.term_share, self._with_a_term),
                (plan.noise_share, self._with_noise),
                (plan.title_case_share, _in_title_case),
                (plan.upper_case_share * (len(source) <= LONGEST_IN_CAPITALS), _in_capitals),
            )
            if chance.random() < share
        ]
        if not changes:
            return source, target
        words = [
            (self.spelling[token], self.spelling[self.lexicon[token]])
            for token in source
            if self.lexicon.get(token) in target
        ]
        tag = source[:1] if self.spelling[source[0]] in self.codec.language_tags else []
        pair: Pair = tuple(self.codec.decode([source[len(tag) :], target]))  # type: ignore[assignment]
        for change in changes:
            pair = change(pair, words, chance)
        new_source, new_target = self.codec.encode(list(pair))
        new_source = tag + new_source
        fits = max(len(new_source), len(new_target)) <= self.max_tokens
        return (new_source, new_target) if fits else (source, target)

    def _without_stop(self, *sides: Ids) -> tuple[Ids, ...]:
        """A side's last token is the end token."""
        if all(self.spelling[side[-2]] in STOPS for side in sides):
            return tuple(side[:-2] + side[-1:] for side in sides)
        return sides

    def _with_a_name(self, pair: Pair, words: list[Pair], chance: random.Random) -> Pair:
        sizes = [chance.randint(2, 5) for _ in range(chance.choice((1, 1, 2)))]
        name = " ".join("".join(chance.choices(self.syllables, k=size)) for size in sizes).title()
        if chance.random() < SUBJECT_SHARE:  # "A man" as a whole
            for word, translation in reversed(words):
                source, target = (OPENING.match(text)[0] for text in pair)  # type: ignore[index]
                ends = (
                    _only_place(source, word) + len(word),
                    _only_place(target, translation) + len(translation),
                )
                is_there = ends[0] >= len(word) and ends[1] >= len(translation)
                if is_there and source[: ends[0]].count(" ") == target[: ends[1]].count(" "):
                    return name + pair[0][ends[0] :], name + pair[1][ends[1] :]
        return _replaced(pair, words, chance, name, name)

    def _with_a_term(self, pair: Pair, words: list[Pair], chance: random.Random) -> Pair:
        return _replaced(pair, words, chance, "{target}", "{target}")

    def _with_noise(self, pair: Pair, words: list[Pair], chance: random.Random) -> Pair:
        noise = "".join(chance.choices(chance.choice(NOISE), k=chance.randint(1, 8)))
        return _replaced(pair, words, chance, f"{{source}} {noise}", f"{{target}} {noise}")


def _replaced(pair: Pair, words: list[Pair], chance: random.Random, *templates: str) -> Pair:
    """With a word and its translation replaced, if each is a whole word that occurs once."""
    for source, target in chance.sample(words, len(words)):
        places = [_only_place(text, word) for text, word in zip(pair, (source, target), strict=True)]
        if min(places) >= 0:
            first, second = (
                text[:place] + template.format(source=source, target=target) + text[place + len(word) :]
                for text, place, word, template in zip(pair, places, (source, target), templates, strict=True)
            )
            return first, second
    return pair


_is_spaced_letter = regex.compile(SPACED_LETTER, regex.V1).match


def _only_place(text: str, word: str) -> int:
    start = text.find(word)
    end = start + len(word)
    is_joined = (_is_spaced_letter(word) and start > 0 and _is_spaced_letter(text[start - 1])) or (
        _is_spaced_letter(word[-1]) and _is_spaced_letter(text[end : end + 1])
    )
    return -1 if is_joined or text.count(word) != 1 else start


def _in_title_case(pair: Pair, *_: object) -> Pair:
    """Few languages write titles so, and the target stays as it is."""
    return pair if pair[0].islower() else (WORD_START.sub(lambda letter: letter[0].upper(), pair[0]), pair[1])


def _in_capitals(pair: Pair, *_: object) -> Pair:
    """Not from a script without case, nor in a corpus that has been put in lower case."""
    return pair if pair[0] == pair[0].lower() else (pair[0].upper(), pair[1].upper())


def likely_translations(pairs: Sequence[tuple[Ids, Ids]], vocabulary: int) -> dict[int, int]:
    """For a source token, the target token that mostly comes with it, by Dice's coefficient."""
    meetings, counts, total = [], np.zeros((2, vocabulary)), 0
    for source, target in pairs:
        sources, targets = np.unique(source), np.unique(target)
        counts[0, sources] += 1
        counts[1, targets] += 1
        meetings.append(np.add.outer(sources.astype(np.int64) * vocabulary, targets).ravel())
        if (total := total + len(meetings[-1])) > LEXICON_MEETINGS:
            break
    codes, together = np.unique(np.concatenate(meetings), return_counts=True)
    sources, targets = np.divmod(codes, vocabulary)
    dice = 2 * together / (counts[0, sources] + counts[1, targets])
    likely = np.flatnonzero((together >= FEWEST_MEETINGS) & (dice >= LEAST_DICE))
    likely = likely[np.argsort(dice[likely], kind="stable")]  # the best comes last, and stands
    return dict(zip(sources[likely].tolist(), targets[likely].tolist(), strict=True))
