"""Gives a model capitals and Title Case in the form that it knows. Its vocabulary is the dictionary."""

import functools
import re

from vanilla_transformer.translation.codec import Codec

WORD = re.compile(r"(?<!\w)[^\W\d_]+(?!\w)")
LONG_WORD_IN_LOWER_CASE = re.compile(r"(?<![\w'’-])[a-zß-ÿа-я][^\W\d_]{4}")
REMEMBERED_WORDS = 50_000


class Casing:
    """Every change keeps the text's length."""

    def __init__(self, codec: Codec, language: str | None) -> None:
        self.codec, self.language = codec, language
        self._costs: dict[str, tuple[int, int]] = {}

    def familiar(self, text: str) -> tuple[str, bool]:
        """The text for the model, and whether the translation is to be put in capitals."""
        if text.isupper():
            recased = self._from_capitals(text)
            return recased, len(WORD.findall(text)) > 1 or recased != text
        if text[0].islower():
            return self._with_a_capital(text) if text[-1] in ".!?" and " " in text else text, False
        return text if LONG_WORD_IN_LOWER_CASE.search(text) else self._from_title_case(text), False

    def inside_a_sentence(self, text: str) -> str:
        """A translation that is to go on from another. Only a name or a German noun keeps its capital."""
        word = WORD.match(text)
        if word and word[0].istitle() and self._cost(word[0].lower(), True)[0] == 1:
            return word[0].lower() + text[word.end() :]
        return text

    def _from_capitals(self, text: str) -> str:
        def recased(word: re.Match[str]) -> str:
            lower = self._lower(word[0])
            if len(lower) != len(word[0]) or (word[0], self.language) == ("I", "en"):
                return word[0]
            if text[word.start() - 1 : word.start()] in ("'", "’") and len(lower) <= 2:
                return lower
            best = lower if self._is_better_in_lower_case(word[0][0] + lower[1:]) else word[0][0] + lower[1:]
            return word[0] if self._cost(word[0])[0] < self._cost(best)[0] else best

        recased_text = self._with_a_capital(WORD.sub(recased, text))
        # A lone word is mostly an abbreviation or a code, unless the model knows it well.
        return text if " " not in text and self._cost(recased_text)[0] > 2 else recased_text

    def _from_title_case(self, text: str) -> str:
        words = list(WORD.finditer(text))
        titled = [word for word in words[1:] if word[0].istitle() and (word[0], self.language) != ("I", "en")]
        lower = [word for word in words if word[0].islower() and len(word[0]) > 2]
        strange = sum(self._is_strange(word[0]) for word in titled)
        if 2 * strange < max(1, len(titled) - 1) or len(lower) >= len(titled):
            return text
        if len(words) == 2 and self._cost(self._lower(words[0][0]))[0] > 1:  # it is a name
            return text
        letters = list(text)
        for word in titled:
            form = self._lower(word[0])
            is_first = text[: word.start()].rstrip("\"“„«'‘( ")[-1:] in (".", "!", "?")
            if len(form) == len(word[0]) and self._is_better_in_lower_case(word[0]) and not is_first:
                letters[word.start() : word.end()] = form
        return "".join(letters)

    def _is_better_in_lower_case(self, word: str) -> bool:
        """A small word is often learned first with the capital that it has at the start of a sentence."""
        lower, own = self._cost(self._lower(word)), self._cost(word)
        return lower < own or (len(word) <= 3 and lower[0] == 1)

    def _is_strange(self, word: str) -> bool:
        """The model knows it far better in lower case."""
        (tokens, rank), (lower_tokens, lower_rank) = self._cost(word), self._cost(self._lower(word))
        return lower_tokens < tokens or (lower_tokens == tokens == 1 and 3 * lower_rank < rank)

    def _with_a_capital(self, text: str) -> str:
        word = WORD.search(text)
        if not word or any(map(str.isalnum, text[: word.start()])) or "\ufffc" in text[: word.start()]:
            return text
        capital = in_capitals(word[0][0], self.language)
        is_possible = self._knows_capitals and len(capital) == 1 and word[0].islower()
        return text[: word.start()] + capital + text[word.start() + 1 :] if is_possible else text

    @functools.cached_property
    def _knows_capitals(self) -> bool:
        return any(token.lstrip(" ▁").istitle() and token[-1].islower() for token in self.codec.vocabulary())

    def _lower(self, word: str) -> str:
        return (word.replace("I", "ı").replace("İ", "i") if self.language in ("tr", "az") else word).lower()

    def _cost(self, word: str, is_target: bool = False) -> tuple[int, int]:
        """Its tokens, and then how late they were learned. A vocabulary learns common strings first."""
        key = "\t" * is_target + word
        if (cost := self._costs.get(key)) is None:
            if len(self._costs) > REMEMBERED_WORDS:
                self._costs = {}
            ids = self.codec.encode([word], is_target)[0][:-1]
            cost = self._costs[key] = len(ids) + 100 * ids.count(self.codec.unknown_token), sum(ids)  # type: ignore[arg-type]
        return cost


def in_capitals(text: str, language: str | None) -> str:
    """With the capital ẞ, as SS would turn "Maße" into "Masse"."""
    return (text.replace("i", "İ") if language in ("tr", "az") else text).replace("ß", "ẞ").upper()
