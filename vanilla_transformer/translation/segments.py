"""What the model is given of a user's texts, what is refused, and how the answers are put back together."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

from vanilla_transformer.errors import UserError
from vanilla_transformer.text.sentences import split_text
from vanilla_transformer.translation.codec import LANGUAGE_TAG, Codec

MAX_TOKENS = 2048  # in one segment, far above any real sentence
MAX_CHARACTERS = 32 * MAX_TOKENS  # so that an enormous one is refused without tokenizing all of it
TAGGED_LINE = re.compile(rf"([ \t]*)({LANGUAGE_TAG.pattern} ?)")


class Segments(NamedTuple):
    """The pieces of one text that are translated, each on its own."""

    texts: list[str]
    line_numbers: Sequence[int]  # of each, within the text
    join: Callable[[Sequence[str]], str]  # from their translations to the translation of the whole


class Segmenter:
    def __init__(self, codec: Codec, language: str | None, max_positions: int | None) -> None:
        self.codec, self.language = codec, language
        self.max_tokens = min(MAX_TOKENS, codec.tokenizer.model_max_length, max_positions or MAX_TOKENS)

    def segment(
        self, texts: list[str], split_sentences: bool, first_number: int = 1
    ) -> tuple[list[Segments], list[list[int]]]:
        """Each text's segments, and the ids of all the segments in a row."""
        _check_texts(texts, "Line", first_number)
        parts = list(map(self._by_sentence if split_sentences else _as_given, texts))

        def place(index: int) -> str:
            places = ((number, line) for number, part in enumerate(parts) for line in part.line_numbers)
            number, line = next(islice(places, index, None))
            if split_sentences and "\n" in texts[number].rstrip():
                return f"Text {first_number + number}, line {line},"
            return f"Line {first_number + number}"

        return parts, self._encode([segment for part in parts for segment in part.texts], place)

    def encode_whole(self, texts: list[str], is_target: bool) -> list[list[int]]:
        side = "Target" if is_target else "Source"
        _check_texts(texts, side, 1)
        return self._encode(texts, lambda index: f"{side} {index + 1}", is_target)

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

    def _encode(
        self, segments: list[str], place: Callable[[int], str], is_target: bool = False
    ) -> list[list[int]]:
        encoded = self.codec.encode([segment[:MAX_CHARACTERS] for segment in segments], is_target)
        for index, (segment, ids) in enumerate(zip(segments, encoded, strict=True)):
            too_many = len(ids) > self.max_tokens
            if too_many or len(segment) > MAX_CHARACTERS:
                limit = f"{self.max_tokens} tokens" if too_many else f"{MAX_CHARACTERS} characters"
                raise UserError(f"{place(index)} has a sentence over the limit of {limit}: break it up.")
            # The model would read a tag that it lacks as an unknown word, and pick a language itself.
            tag = LANGUAGE_TAG.match(segment)
            if tag and not is_target and (known := self.codec.language_tags) and tag[0] not in known:
                raise UserError(
                    f"{place(index)} asks for {tag[0]}, which this model does not know: "
                    f"use one of {' '.join(sorted(known))}."
                )
        return encoded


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
