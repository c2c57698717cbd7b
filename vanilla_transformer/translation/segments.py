"""What the model is given of a user's texts, what is refused, and how the answers are put back together."""

import html
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from vanilla_transformer.errors import UserError
from vanilla_transformer.text import layout
from vanilla_transformer.text.languages import bracketed_tag, language_code
from vanilla_transformer.text.numerals import DIGITS
from vanilla_transformer.text.plain_text import PlainText, plain_text
from vanilla_transformer.text.protected import Span, find_protected
from vanilla_transformer.text.sentences import LETTER, respaced
from vanilla_transformer.translation import doubts
from vanilla_transformer.translation.codec import LANGUAGE_TAG, Codec
from vanilla_transformer.translation.faithful.casing import Casing
from vanilla_transformer.translation.faithful.glossary import Glossary, memory_key
from vanilla_transformer.translation.faithful.sentence import Need, Sentence

MAX_TOKENS = 2048  # in one segment, far above any real sentence
MAX_CHARACTERS = 32 * MAX_TOKENS  # so that an enormous one is refused without tokenizing all of it
MAX_SPANS = 400  # tags and placeholders in one segment
MAX_NUMBERS = 100
PIECE_TOKENS = 100  # a longer sentence is divided into pieces of at most this, as models learn from such
CLAUSE_GAP = re.compile(r"(?<=[;:,])\s+|(?<=[；：，、])\s*|\s+(?=[–—]\s)")
DIVISIONS = [CLAUSE_GAP, re.compile(r"\s+"), re.compile("")]  # the best first
SHORTEST_CLAUSE = 12  # characters, of which a Chinese one counts for three
TAGGED_LINE = re.compile(rf"([ \t]*)({LANGUAGE_TAG.pattern} ?)")
# One sentence of words alone, as most are. It has no markup, marker, quote or odd space.
SIMPLE = re.compile(r"[^\W\d_ﬀ-\ufeff]+(?:(?:,? |['’-])[^\W\d_\u0e00-\u0eff\ufb00-\ufeff]+)*+[.!?]?")


@dataclass(slots=True)
class Text:
    """It is `kept[0] + sentences[0] + kept[1] + ... + sentences[-1] + kept[-1]`."""

    sentences: list[Sentence]
    kept: list[str]
    flags: set[str] = field(default_factory=set)

    def translation(self, rank: int = 0) -> str:
        """From each sentence's translation of that rank, or from its last."""
        parts = [self.kept[0]]
        for number, (sentence, gap) in enumerate(zip(self.sentences, self.kept[1:], strict=True), start=1):
            translation = sentence.translations[min(rank, len(sentence.translations) - 1)]
            if number < len(self.sentences) and "\n" not in gap:
                gap = respaced(gap, sentence.text, translation)
            parts += translation, gap
        return "".join(parts)

    def leaves(self) -> Iterator[Sentence]:
        """The sentences, with their pieces in the place of those that were divided."""
        for sentence in self.sentences:
            yield from sentence.pieces.leaves() if sentence.pieces else [sentence]


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How texts are to be read."""

    raw: bool = False
    split_sentences: bool = True
    join_lines: bool = False
    language_tag: str | None = None
    glossary: Glossary | None = None
    memory: Mapping[str, str] | None = None


class Segmenter:
    def __init__(self, codec: Codec, language: str | None, max_positions: int | None) -> None:
        self.codec, self.language = codec, language
        self.casing = Casing(codec, language_code(language))
        self.max_tokens = min(MAX_TOKENS, codec.max_length, max_positions or MAX_TOKENS)

    def read(self, texts: list[str], reading: Reading, first_number: int = 1) -> list[Text]:
        _check_texts(texts, "Line", first_number)
        tag = self._known_tag(reading.language_tag)
        return [self._text(text, number, tag, reading) for number, text in enumerate(texts, first_number)]

    def encode(self, sentences: list[Sentence], reading: Reading, may_divide: bool) -> None:
        """Gives each sentence its ids, or its pieces if it is too long."""
        encoded = self._encode([sentence.tag + sentence.model_text for sentence in sentences])
        for sentence, ids in zip(sentences, encoded, strict=True):
            sentence.ids = ids
            is_too_long = sentence.plain is None or self._is_too_long(sentence.model_text, ids)
            if is_too_long and may_divide and len(sentence.text) > 1:
                sentence.pieces = self.divided(sentence, self._fitting_cuts(sentence))
                sentence.flags.add(doubts.DIVIDED)
                is_too_long = any(piece.place == sentence.place for piece in sentence.pieces.sentences)
            if is_too_long or self.codec.language_tags:
                number, line = sentence.where
                place = f"Text {number}, line {line}," if line else f"Line {number}"
                self._check(sentence.tag, is_too_long, place)

    def encode_whole(
        self, texts: list[str], is_target: bool, language_tag: str | None = None
    ) -> list[list[int]]:
        side, tag = "Target" if is_target else "Source", self._known_tag(language_tag)
        _check_texts(texts, side, 1)
        texts = [text if LANGUAGE_TAG.match(text) else tag + text for text in texts] if tag else texts
        encoded = self._encode(texts, is_target)
        for number, (text, ids) in enumerate(zip(texts, encoded, strict=True), start=1):
            self._check(None if is_target else text, self._is_too_long(text, ids), f"{side} {number}")
        return encoded

    # Finding the sentences

    def _text(self, text: str, number: int, tag: str, reading: Reading) -> Text:
        if reading.memory and (stored := reading.memory.get(memory_key(text))):
            before, _, after = text.partition(text.strip())
            return Text([], [before + stored + after], {doubts.FROM_MEMORY})
        if len(text) < 1000 and SIMPLE.fullmatch(text) and not reading.memory:
            sentence = Sentence(text, (0, len(text)), [], tag, (number, 0), PlainText(text, [], []))
            return Text([sentence], ["", ""])
        lines = text.split("\n")
        if reading.join_lines:
            lines = [line for line, _ in layout.paragraphs(lines)]
        is_split = reading.split_sentences and not reading.raw
        lines, result = lines if is_split else ["\n".join(lines)], Text([], [])
        kept: list[str] = []
        is_numbered = is_split and "\n" in text.rstrip()
        for line_number, line in enumerate(lines, start=1):
            # A tag such as >>fra<< holds until the next one, and goes before every sentence.
            if self.codec.language_tags and (match := TAGGED_LINE.match(line)):
                line, tag = match[1] + line[match.end() :], match[2]
            done, spans = 0, [] if reading.raw else find_protected(line)
            for place in self._places(line, spans, reading):
                result.kept.append("".join(kept) + line[done : place[0]])
                own, where = layout.spans_within(spans, place), (number, line_number * is_numbered)
                result.sentences.append(Sentence(line, place, own, tag, where))
                kept, done = [], place[1]
            kept += line[done:], "\n" * (line_number < len(lines))
        result.kept.append("".join(kept))
        return result

    def _places(self, line: str, spans: list[Span], reading: Reading) -> list[layout.Place]:
        if reading.raw:
            return [(0, len(line.rstrip("\r\n")))] if line.strip() else []
        if reading.memory and memory_key(line) in reading.memory:
            return [(len(line) - len(line.lstrip()), len(line.rstrip()))]
        return layout.find_sentences(line, spans, self.language, reading.split_sentences)

    def _known_tag(self, language_tag: str | None) -> str:
        if not language_tag:
            return ""
        tag = bracketed_tag(language_tag)
        if tag not in (known := self.codec.language_tags):
            choice = f"use one of {' '.join(sorted(known))}" if known else "it needs none, so leave it out"
            raise UserError(f"This model does not know the language tag {tag}: {choice}.")
        return tag + " "

    # What the model reads

    def prepare(self, sentence: Sentence, reading: Reading) -> None:
        """A sentence that is too long even for that gets no plain text."""
        if reading.raw:
            sentence.model_text, sentence.plain = sentence.text, PlainText(sentence.text, [], [])
            return
        if sentence.plain is None:
            size = (
                sentence.place[1] - sentence.place[0] - sum(span.end - span.start for span in sentence.spans)
            )
            if size > MAX_CHARACTERS or len(sentence.spans) > MAX_SPANS or _has_too_many_numbers(sentence):
                return
            sentence.plain = plain_text(sentence.line, *sentence.place, sentence.spans, self._familiar_form)
        plain = sentence.plain
        if not plain.text:
            return
        sentence.familiar, sentence.is_in_capitals = self.casing.familiar(plain.text)
        sentence.model_text = sentence.familiar
        needs = [
            Need(place, place + 1, text, self._entity(text) if kind in ("entity", "percent") else "", kind)
            for place, text, kind in plain.objects
        ]
        for start, end, target in (
            reading.glossary.find(plain.text, sentence.is_in_capitals) if reading.glossary else ()
        ):
            needs.append(Need(start, end, target or plain.text[start:end], "", "term" if target else "kept"))
        if needs:
            sentence.add_needs(needs)

    def _entity(self, text: str) -> str:
        """A model that has learned from text with entities knows them better than their characters."""
        is_known = text[0] == "&" and len(self.codec.encode([text])[0]) <= 4 and len(text) > 5
        character = "%" if text == "%%" else html.unescape(text)
        return (
            text
            if is_known
            else character
            if character.isprintable() and not set(character) & set("<>{}`;")
            else ""
        )

    def _familiar_form(self, text: str) -> str:
        """macOS and PDFs write "ä" as "a" and an accent. Join them, unless the model learned them apart."""
        if unicodedata.is_normalized("NFC", text):
            return text
        composed = unicodedata.normalize("NFC", text)
        given_ids, composed_ids = self.codec.encode([text, composed])
        return composed if len(composed_ids) < len(given_ids) else text

    def _encode(self, segments: list[str], is_target: bool = False) -> list[list[int]]:
        return self.codec.encode([segment[:MAX_CHARACTERS] for segment in segments], is_target)

    # Dividing a sentence

    def clause_cuts(self, sentence: Sentence) -> list[int]:
        shown, cuts = layout.as_shown(sentence.line, sentence.spans, sentence.place), [0]
        for gap in CLAUSE_GAP.finditer(shown):
            sides = shown[cuts[-1] : gap.start()], shown[gap.end() : gap.end() + SHORTEST_CLAUSE]
            if all(len(side.encode()) >= SHORTEST_CLAUSE and LETTER.search(side) for side in sides):
                cuts.append(gap.start())
        return cuts[1:]

    def _fitting_cuts(self, sentence: Sentence) -> list[int]:
        """It halves at a clause, else at a word, until the pieces fit."""
        shown = layout.as_shown(sentence.line, sentence.spans, sentence.place)
        limit = min(PIECE_TOKENS, self.max_tokens)

        def cuts(start: int, end: int, must: bool) -> list[int]:
            size, quarter = end - start, max(1, (end - start) // 4)
            fits = (
                size <= 32 * limit
                and len(self._encode([sentence.tag + shown[start:end].strip()])[0]) <= limit
            )
            if size < 2 or (fits and not must):
                return []
            found = (list(division.finditer(shown, start + quarter, end - quarter)) for division in DIVISIONS)
            cut = min(
                (gap.start() for gap in next(filter(None, found))), key=lambda cut: abs(2 * cut - start - end)
            )
            return [*cuts(start, cut, False), cut, *cuts(cut, end, False)]

        return cuts(0, len(shown), True)

    def divided(self, sentence: Sentence, cuts: list[int]) -> Text:
        """At these places in its own text."""
        line, (start, end), pieces = sentence.line, sentence.place, Text([], [])
        done = start
        for place in layout.pieces_between(
            line, sentence.spans, [start, *(start + cut for cut in cuts), end]
        ):
            pieces.kept.append(line[done : place[0]])
            pieces.sentences.append(
                Sentence(
                    line, place, layout.spans_within(sentence.spans, place), sentence.tag, sentence.where
                )
            )
            done = place[1]
        pieces.kept.append(line[done:end])
        return pieces

    # Refusing

    def _is_too_long(self, segment: str, ids: list[int]) -> bool:
        return len(ids) > self.max_tokens or len(segment) > MAX_CHARACTERS

    def _check(self, source: str | None, is_too_long: bool, place: str) -> None:
        if is_too_long:
            limits = f"{self.max_tokens} tokens, {MAX_CHARACTERS} characters, "
            limits += f"{MAX_SPANS} tags or {MAX_NUMBERS} numbers"
            raise UserError(f"{place} has a sentence over the limit of {limits}: break it up.")
        # With a tag that it lacks, or with none, the model would pick a language itself.
        known = set() if source is None else self.codec.language_tags
        tag = known and LANGUAGE_TAG.match(source or "")
        if tag and tag[0] not in known:
            raise UserError(
                f"{place} asks for {tag[0]}, which this model does not know: "
                f"use one of {' '.join(sorted(known))}."
            )
        if len(known) > 1 and not tag:
            raise UserError(
                f"{place} names no language, and this model translates into several: "
                f"start it with one of {' '.join(sorted(known))}, or give --target."
            )


def _has_too_many_numbers(sentence: Sentence) -> bool:
    """Putting each one back takes a pass over the sentence."""
    if sentence.place[1] - sentence.place[0] <= 2 * MAX_NUMBERS:
        return False
    return len(DIGITS.findall(layout.as_shown(sentence.line, sentence.spans, sentence.place))) > MAX_NUMBERS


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
