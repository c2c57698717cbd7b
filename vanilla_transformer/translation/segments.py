"""What the model is given of a user's texts, what is refused, and how the answers are put back together."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

from vanilla_transformer.errors import UserError
from vanilla_transformer.text.languages import bracketed_tag
from vanilla_transformer.text.sentences import SplitText, split_text
from vanilla_transformer.translation.codec import LANGUAGE_TAG, Codec

MAX_TOKENS = 2048  # in one segment, far above any real sentence
MAX_CHARACTERS = 32 * MAX_TOKENS  # so that an enormous one is refused without tokenizing all of it
PIECE_TOKENS = 100  # a longer sentence is divided into pieces of at most this, as models learn from such
DIVISIONS = [re.compile(gap) for gap in (r"(?<=[;:,])\s+|(?<=[；：，、])\s*", r"\s+", "")]  # the best first
TAGGED_LINE = re.compile(rf"([ \t]*)({LANGUAGE_TAG.pattern} ?)")


class Segments(NamedTuple):
    """The pieces of one text that are translated, each on its own."""

    texts: list[str]
    line_numbers: Sequence[int]  # of each, within the text
    join: Callable[[Sequence[str]], str]  # from their translations to the translation of the whole
    is_divided: bool = False  # a sentence was too long


class Segmenter:
    def __init__(self, codec: Codec, language: str | None, max_positions: int | None) -> None:
        self.codec, self.language = codec, language
        self.max_tokens = min(MAX_TOKENS, codec.max_length, max_positions or MAX_TOKENS)

    def segment(
        self,
        texts: list[str],
        split_sentences: bool,
        first_number: int = 1,
        language_tag: str | None = None,
        may_divide: bool = True,
    ) -> tuple[list[Segments], list[list[int]]]:
        """Each text's segments, and the ids of all the segments in a row."""
        _check_texts(texts, "Line", first_number)
        parts = list(map(self._by_sentence if split_sentences else _as_given, texts))
        parts = (
            [part._replace(texts=self._tagged(part.texts, language_tag)) for part in parts]
            if language_tag
            else parts
        )

        def place(index: int) -> str:
            places = ((number, line) for number, part in enumerate(parts) for line in part.line_numbers)
            number, line = next(islice(places, index, None))
            if split_sentences and "\n" in texts[number].rstrip():
                return f"Text {first_number + number}, line {line},"
            return f"Line {first_number + number}"

        segments = [segment for part in parts for segment in part.texts]
        encoded = self._encode(segments)
        if may_divide and any(overs := list(map(self._is_too_long, segments, encoded))):
            is_over = iter(overs)
            parts = [self._divided(part, list(islice(is_over, len(part.texts)))) for part in parts]
            segments = [segment for part in parts for segment in part.texts]
            encoded = self._encode(segments)
        self._check(segments, encoded, place, is_target=False)
        return parts, encoded

    def encode_whole(
        self, texts: list[str], is_target: bool, language_tag: str | None = None
    ) -> list[list[int]]:
        side = "Target" if is_target else "Source"
        _check_texts(texts, side, 1)
        texts = self._tagged(texts, language_tag) if language_tag else texts
        encoded = self._encode(texts, is_target)
        self._check(texts, encoded, lambda index: f"{side} {index + 1}", is_target)
        return encoded

    def _tagged(self, segments: list[str], language_tag: str) -> list[str]:
        """A segment's own tag stands."""
        tag = bracketed_tag(language_tag)
        if tag not in (known := self.codec.language_tags):
            choice = f"use one of {' '.join(sorted(known))}" if known else "it needs none, so leave it out"
            raise UserError(f"This model does not know the language tag {tag}: {choice}.")
        return [segment if LANGUAGE_TAG.match(segment) else f"{tag} {segment}" for segment in segments]

    def _divided(self, part: Segments, is_too_long: list[bool]) -> Segments:
        """The part with its over-long segments in pieces, each of which keeps the language tag."""
        if not any(is_too_long):
            return part
        texts, line_numbers, splits = [], [], []
        for text, line, is_over in zip(part.texts, part.line_numbers, is_too_long, strict=True):
            tag = (
                match[0]
                if is_over and self.codec.language_tags and (match := TAGGED_LINE.match(text))
                else ""
            )
            pieces = self._pieces(tag, text[len(tag) :].strip()) if is_over else [text]
            splits.append(SplitText(pieces[::2], ["", *pieces[1::2], ""], []))
            texts += [tag + piece for piece in pieces[::2]]
            line_numbers += [line] * len(pieces[::2])

        def join(translations: Sequence[str]) -> str:
            waiting = iter(translations)
            return part.join([split.join(list(islice(waiting, len(split.sentences)))) for split in splits])

        return Segments(texts, line_numbers, join, is_divided=True)

    def _pieces(self, tag: str, text: str) -> list[str]:
        """Pieces that fit, with the gap between each two. It halves at a clause, else at a word."""
        limit = min(PIECE_TOKENS, self.max_tokens)
        if len(text) < 2 or (len(text) <= 32 * limit and len(self._encode([tag + text])[0]) <= limit):
            return [text]
        start, stop = max(1, len(text) // 4), len(text) - max(1, len(text) // 4)
        gaps = next(filter(None, (list(division.finditer(text, start, stop)) for division in DIVISIONS)))
        gap = min(gaps, key=lambda gap: abs(gap.start() - len(text) / 2))
        left, right = text[: gap.start()].rstrip(), text[gap.end() :].lstrip()
        return [*self._pieces(tag, left), text[len(left) : len(text) - len(right)], *self._pieces(tag, right)]

    def _by_sentence(self, text: str) -> Segments:
        if ">>" not in text or not self.codec.language_tags:
            split = split_text(text, self.language)
            return Segments(list(map(self._familiar_form, split.sentences)), split.line_numbers, split.join)
        # A tag such as >>fra<< holds until the next one, and goes before every sentence.
        lines, tags, tag = text.split("\n"), [], ""
        for index, line in enumerate(lines):
            if match := TAGGED_LINE.match(line):
                indentation, tag = match.groups()
                lines[index] = indentation + line[match.end() :]
            tags.append(tag)
        split = split_text("\n".join(lines), self.language)
        sentences = zip(split.line_numbers, map(self._familiar_form, split.sentences), strict=True)
        return Segments([tags[line - 1] + words for line, words in sentences], split.line_numbers, split.join)

    def _familiar_form(self, sentence: str) -> str:
        """macOS and PDFs write "ä" as "a" and an accent. Join them, unless the model learned them apart."""
        if len(sentence) > MAX_CHARACTERS or unicodedata.is_normalized("NFC", sentence):
            return sentence
        composed = unicodedata.normalize("NFC", sentence)
        given_ids, composed_ids = self.codec.encode([sentence, composed])
        return composed if len(composed_ids) < len(given_ids) else sentence

    def _encode(self, segments: list[str], is_target: bool = False) -> list[list[int]]:
        return self.codec.encode([segment[:MAX_CHARACTERS] for segment in segments], is_target)

    def _is_too_long(self, segment: str, ids: list[int]) -> bool:
        return len(ids) > self.max_tokens or len(segment) > MAX_CHARACTERS

    def _check(
        self, segments: list[str], encoded: list[list[int]], place: Callable[[int], str], is_target: bool
    ) -> None:
        known = set() if is_target else self.codec.language_tags
        for index, (segment, ids) in enumerate(zip(segments, encoded, strict=True)):
            if self._is_too_long(segment, ids):
                limit = (
                    f"{self.max_tokens} tokens"
                    if len(ids) > self.max_tokens
                    else f"{MAX_CHARACTERS} characters"
                )
                raise UserError(f"{place(index)} has a sentence over the limit of {limit}: break it up.")
            # With a tag that it lacks, or with none, the model would pick a language itself.
            tag = known and LANGUAGE_TAG.match(segment)
            if tag and tag[0] not in known:
                raise UserError(
                    f"{place(index)} asks for {tag[0]}, which this model does not know: "
                    f"use one of {' '.join(sorted(known))}."
                )
            if len(known) > 1 and not tag:
                raise UserError(
                    f"{place(index)} names no language, and this model translates into several: "
                    f"start it with one of {' '.join(sorted(known))}, or give --language-tag."
                )


def _as_given(text: str) -> Segments:
    """The text as one segment. Only a final line ending is set aside, and a blank text is not translated."""
    if not text.strip():
        return Segments([], (), lambda _: text)
    body = text.rstrip("\r\n")

    def join(translations: Sequence[str]) -> str:
        translation = translations[0] if "\n" in body else translations[0].replace("\n", " ")
        return translation + text[len(body) :]

    return Segments([body], (1,), join)


def _check_texts(texts: list[str], name: str, first_number: int) -> None:
    for number, text in enumerate(texts, start=first_number):
        if not isinstance(text, str):
            raise UserError(f"{name} {number} is {type(text).__name__}, not text: give strings only.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(
                f"{name} {number} is not valid Unicode: decode it with its real encoding."
            ) from error
