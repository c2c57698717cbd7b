"""The language pairs on offer: which model has each, and which one a request means."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import babel

from vanilla_transformer.errors import UserError
from vanilla_transformer.serving.lanes import Lanes
from vanilla_transformer.text.languages import (
    identified,
    identifier_knows,
    language_code,
    language_probabilities,
    parse_language,
    same_language,
)
from vanilla_transformer.translation.translator import Translator

logger = logging.getLogger(__name__)

AUTO, ANY_SOURCE, UNNAMED_TARGET = "auto", "mul", "und"
ALIASES = {"zt": "zh-Hant", "pb": "pt-BR"}  # LibreTranslate's own codes
SURE, SHORTEST_SURE, LONGEST_READ = 0.99, 40, 1000  # a probability, and bytes of text
PLAUSIBLE = 1 / 3  # of the likeliest language's probability


@dataclass(eq=False)
class Pair:
    source: str
    target: str
    checkpoint: str | os.PathLike[str]
    translator: Translator
    options: dict[str, Any]  # for each of its calls


class Detected(NamedTuple):
    language: str
    confidence: float  # from 0 to 100


class Pairs:
    def __init__(
        self, checkpoints: Sequence[str | os.PathLike[str]], loading: dict[str, Any], **options: Any
    ) -> None:
        """Of two models for one pair, the first has it."""
        self.by_languages: dict[tuple[str, str], Pair] = {}
        lanes, tables = Lanes(), {name: options.pop(name, None) for name in ("glossary", "memory")}
        for checkpoint in checkpoints:
            translator, before = Translator.from_pretrained(checkpoint, **loading), len(self.by_languages)
            translator._codec.keep_no_words()
            shared = lanes.shared(translator)
            for source, target in translator.directions:
                codes = _code(source or ANY_SOURCE), _code(target or UNNAMED_TARGET)
                direction = {"source": source, "target": target} if len(translator.directions) > 1 else {}
                self.by_languages.setdefault(codes, Pair(*codes, checkpoint, shared, options | direction))
            if len(self.by_languages) == before:
                raise UserError(f"{checkpoint} has only pairs that an earlier model has: leave it out.")
        for name, table in tables.items():
            if table is not None:
                self._add_table(name, table)
        for pair in self.by_languages.values():  # bad options show now, and no client waits for a first use
            pair.translator.review(["Hello <b>1</b> world."], **pair.options)
        self.languages = list(dict.fromkeys(code for codes in self.by_languages for code in codes))

    def _add_table(self, name: str, table: Any) -> None:
        """A glossary or a memory serves the pairs whose languages it has."""
        contents, errors = {}, []
        for pair in self.by_languages.values():
            try:
                read = getattr(pair.translator._translating(pair.options | {name: table}).reading, name)
            except UserError as error:
                errors.append((pair, error))
            else:
                pair.options[name] = read
                entries = chain(*read.terms.values()) if name == "glossary" else read.items()
                languages = tuple(language_code(code) or code for code in (pair.source, pair.target))
                contents[languages] = {(source, target) for source, target in entries if source != target}
        if not contents:
            raise errors[0][1]
        first, *others = contents.values()  # what is left untranslated may be alike in all languages
        if first and others and not errors and all(other == first for other in others):
            raise UserError(f"The {name} does not say which pair it is for: name its languages in a header.")
        for pair, cause in errors:
            logger.warning(f"{pair.source} to {pair.target} is served without the {name}. {cause}")

    def described(self) -> list[dict[str, Any]]:
        names = babel.Locale("en").languages
        return [
            {
                "code": code,
                "name": names.get(code.replace("-", "_")) or names.get(language_code(code) or "", code),
                "targets": [target for source, target in self.by_languages if source == code],
            }
            for code in self.languages
        ]

    def find(self, source: str, target: str) -> Pair | None:
        """None if both are one language, which needs no translation."""
        if pair := self.by_languages.get((source, target)):
            return pair
        into = self._into(target)
        fitting = _named(source, {pair.source: pair for pair in into}) if into else []
        if not fitting and same_language(source, target) and _named(target, dict.fromkeys(self.languages)):
            return None
        fitting = fitting or [pair for pair in into if pair.source == ANY_SOURCE]
        if not fitting:
            known = ", ".join(" to ".join(codes) for codes in self.by_languages)
            raise UserError(f"{source} to {target} is not supported: this server has {known}.")
        return fitting[0]

    def source_of(self, text: str, target: str) -> Detected:
        """One that can be translated into the target, unless the text is surely in another language."""
        sources = [pair.source for pair in self._into(target)]
        best, surest = next(iter(_ranked(text, sources)), None), self._identified(text)[0]
        is_long = len(text.encode()) >= SHORTEST_SURE
        unknown = _unknown(sources)
        # The identifier spreads Chinese over several languages, so none of them is sure.
        is_only_one = best and not unknown and best.confidence == 0 < surest.confidence
        is_sure = is_long and (surest.confidence >= 100 * SURE or is_only_one)
        if best is None or (is_sure and same_language(surest.language, target)):
            return surest
        if unknown and not _is_plausible(best, text):
            return Detected(unknown[0], 0.0)
        return surest if is_sure and not same_language(surest.language, best.language) else best

    def detect(self, text: str) -> list[Detected]:
        """The likeliest first. It is one of the server's languages, unless the text is surely in another."""
        found = self._identified(text)
        unknown = _unknown([code for code in self.languages if code not in (ANY_SOURCE, UNNAMED_TARGET)])
        return [Detected(unknown[0], 0.0)] if unknown and not _is_plausible(found[0], text) else found

    def _identified(self, text: str) -> list[Detected]:
        own = _ranked(text, self.languages)
        language, probability = identified(text[:LONGEST_READ])
        is_foreign = not any(same_language(language, code) for code in self.languages)
        if is_foreign and probability >= SURE and len(text.encode()) >= SHORTEST_SURE:
            return [Detected(language, round(100 * float(probability), 1))]
        return [own[0], *(one for one in own[1:] if one.confidence >= 1)]

    def _into(self, target: str) -> list[Pair]:
        codes = _named(target, {code: code for _, code in self.by_languages})[:1]
        return [pair for pair in self.by_languages.values() if pair.target in codes]


def _code(name: str) -> str:
    """As clients expect it: "de" for "deu" and "German". A column's name stays."""
    language = parse_language(name)
    return "-".join(filter(None, language)) if language else name


def _named(name: str, by_code: dict[str, Any]) -> list:
    name = ALIASES.get(name, name)
    exact = [value for code, value in by_code.items() if code.casefold() == _code(name).casefold()]
    return exact or [value for code, value in by_code.items() if same_language(code, name)]


def _unknown(codes: list[str]) -> list[str]:
    """Those that the identifier lacks. It takes a text in one of them for some other language."""
    return [code for code in codes if not identifier_knows(language_code(code))]


def _is_plausible(found: Detected, text: str) -> bool:
    """No language is likely for a few words, so it is measured against the likeliest."""
    return found.confidence >= 100 * PLAUSIBLE * identified(text)[1]


def _ranked(text: str, codes: list[str]) -> list[Detected]:
    probabilities = language_probabilities(text[:LONGEST_READ], codes)
    ranked = sorted(zip(codes, probabilities, strict=True), key=lambda found: -found[1])
    return [Detected(code, round(100 * float(probability), 1)) for code, probability in ranked]
