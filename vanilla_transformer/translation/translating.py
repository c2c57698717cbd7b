"""One call's sentences on their way through the model: searching, searching again, and restoring."""

import re
from dataclasses import dataclass, replace
from typing import Any

from vanilla_transformer.errors import UserError
from vanilla_transformer.model.hf_settings import merge_settings, to_search_options
from vanilla_transformer.model.search import MAX_BEAMS
from vanilla_transformer.text.languages import language_code
from vanilla_transformer.text.protected import HINT, choice_branches
from vanilla_transformer.text.sentences import LETTER
from vanilla_transformer.translation import doubts
from vanilla_transformer.translation.codec import Codec
from vanilla_transformer.translation.engine import Engine
from vanilla_transformer.translation.faithful.glossary import memory_key
from vanilla_transformer.translation.faithful.restoring import NumbersLost, Restoration
from vanilla_transformer.translation.faithful.sentence import Sentence
from vanilla_transformer.translation.faithful.words import (
    NeedsLinks,
    Source,
    diagonal,
    link_words,
    split_words,
    token_places,
    token_weights,
)
from vanilla_transformer.translation.segments import Reading, Segmenter, Text

LENGTH_LIMITS = {"max_new_tokens", "max_length", "max_extra_length", "min_new_tokens", "min_length"}
GREEDY = {"num_beams": 1, "do_sample": False, "num_return_sequences": 1}
LONGEST_ALIGNED = 256  # tokens; every head's weights grow with the square
# A translation is short if it has less than a share of its source's tokens. Models drop whole clauses, so
# with many of those a smaller loss is suspect.
SHORT_SHARE, SHORT_SHARE_WITH_MANY, FAR_TOO_SHORT_SHARE = 0.55, 0.8, 0.4
GAIN_OF_DIVIDING = 1.25  # in length, for the pieces to take the place of the whole
UNREPEATED_TOKENS = 3  # when a loop is searched again
COUNT, MOST_BRANCHES = "{_count}", 100  # the first stands for ICU's #
COUNTING = re.compile(r",\s*(?:plural|selectordinal)\s*,")
SHORTEST_JUDGED, MANY_CLAUSES = 14, 5
NOT_PLAIN = re.compile(rf"\d|[=>}}]|{HINT.pattern}")


@dataclass
class Translating:
    engine: Engine
    segmenter: Segmenter
    reading: Reading
    target: str | None  # the language of sentences without a tag
    settings: dict[str, Any]
    batch_size: int | None = None
    alternatives: int | None = None  # of each sentence, which then stays whole and keeps the model's ranking

    def __post_init__(self) -> None:
        beams = self.settings.get("num_beams")
        for name, value in {
            "num_beams": beams,
            "n": self.alternatives,
            "batch_size": self.batch_size,
        }.items():
            if value is not None and (not isinstance(value, int) or value < 1):
                raise UserError(f"{name} cannot be {value!r}: give a whole number from 1 up.")
            if value and value > MAX_BEAMS and name != "batch_size":
                raise UserError(f"{name} cannot be {value}: give at most {MAX_BEAMS}.")
        if count := self.alternatives:
            width = beams or self.engine.settings["num_beams"] or 1
            if count > width and not self.settings.get("do_sample"):  # a wider one could change the best
                raise UserError(
                    f"A beam of {width} cannot give {count} translations: pass num_beams={count} or more."
                )
            self.settings["num_return_sequences"] = count
        self.codec: Codec = self.segmenter.codec
        self.has_own_limit = not LENGTH_LIMITS.isdisjoint(self.settings)

    def texts(
        self, texts: list[str], first_number: int = 1, found: doubts.Doubts | None = None
    ) -> list[Text]:
        read = self.segmenter.read(texts, self.reading, first_number)
        self._translate([sentence for text in read for sentence in text.sentences], may_divide=True)
        for number, text in enumerate(read, first_number):
            for sentence in text.sentences:
                text.flags |= sentence.flags
            if found and text.flags:
                found.note(text.flags, number)
        return read

    def _translate(self, sentences: list[Sentence], may_divide: bool) -> None:
        """`may_divide` is about sentences whose translation is short."""
        reading, is_careful = self.reading, not (self.reading.raw or self.alternatives)
        if reading.memory:
            sentences = [sentence for sentence in sentences if not self._recall(sentence)]
        for sentence in sentences:
            self.segmenter.prepare(sentence, reading)
            if sentence.spans and sentence.plain and not LETTER.search(sentence.plain.text):
                sentence.translations = [sentence.text]
        unread = [sentence for sentence in sentences if not sentence.translations]
        self.segmenter.encode(unread, reading, may_divide=is_careful)
        whole = [sentence for sentence in unread if not sentence.pieces]
        self._search(whole, self.settings)
        if reading.raw:
            for sentence in whole:
                sentence.translations = sentence.outputs
        else:
            self._search_blanks_again(whole)
            if is_careful:
                self._search_loops_again(whole)
                for sentence in whole if may_divide and not self.has_own_limit else ():
                    self._divide_if_short(sentence)
            self._restore(whole, may_ask_again=is_careful)
            self._translate_choices([sentence for sentence in sentences if sentence.spans])
        self._note_doubts(whole)
        if divided := [sentence for sentence in sentences if sentence.pieces]:
            self._translate([piece for one in divided for piece in one.pieces.sentences], may_divide=False)
            for sentence in divided:
                self._join_pieces(sentence)

    def _recall(self, sentence: Sentence) -> bool:
        assert self.reading.memory
        if stored := self.reading.memory.get(memory_key(sentence.text)):
            sentence.translations, sentence.flags = [stored], {doubts.FROM_MEMORY}
        return bool(stored)

    # Searching

    def _search(self, sentences: list[Sentence], settings: dict[str, Any]) -> None:
        if not sentences:
            return
        sources = [sentence.ids for sentence in sentences]
        results = self.engine.search(sources, settings, self.batch_size, bool(self.alternatives))
        outputs = iter(self.codec.decode([found.tokens for result in results for found in result]))
        for sentence, result in zip(sentences, results, strict=True):
            # Many readers would take a carriage return for the end of a line.
            own = [next(outputs).replace("\r", " ") for _ in result]
            sentence.hypotheses = result
            sentence.outputs = (
                own if "\n" in sentence.model_text else [text.replace("\n", " ") for text in own]
            )

    def _search_blanks_again(self, sentences: list[Sentence]) -> None:
        """Forbidding blanks from the start would change other sentences' beams."""
        if blank := [sentence for sentence in sentences if not sentence.outputs[0].strip()]:
            self._search(blank, self._with_a_visible_start())

    def _with_a_visible_start(self) -> dict[str, Any]:
        banned = self.settings.get("begin_suppress_tokens", self.engine.settings["begin_suppress_tokens"])
        return self.settings | {"begin_suppress_tokens": [*(banned or ()), *self.codec.blank_tokens]}

    def _search_loops_again(self, sentences: list[Sentence]) -> None:
        looping = [
            one for one in sentences if self._loops(one) and not doubts.is_a_word_or_two(one.model_text)
        ]
        if looping:
            self._search(looping, self._with_a_visible_start() | {"no_repeat_ngram_size": UNREPEATED_TOKENS})

    def _loops(self, sentence: Sentence, rank: int = 0) -> bool:
        source = sentence.model_text
        return doubts.may_loop(sentence.hypotheses[rank].tokens, source) and bool(
            doubts.find_loop(sentence.outputs[rank], source)
        )

    def _translate_choices(self, sentences: list[Sentence]) -> None:
        """The messages inside an ICU plural or select are texts of their own."""
        choices = {
            text: sentence
            for sentence in sentences
            for _, text, kind in (sentence.plain.objects if sentence.translations else ())
            if kind == "choice" and text.count("{") <= MOST_BRANCHES
        }
        if not choices:
            return
        places = [(text, place) for text in choices for place in choice_branches(text)]
        messages = [
            choices[text].tag + text[start:end].replace("#", COUNT if COUNTING.search(text) else "#")
            for text, (start, end) in places
        ]
        inner = replace(self, settings=self.settings | {"num_return_sequences": 1}, alternatives=None)
        translated = {text: text for text in choices}
        for (text, (start, end)), found in reversed(list(zip(places, inner.texts(messages), strict=True))):
            whole = translated[text]
            translated[text] = whole[:start] + found.translation().replace(COUNT, "#") + whole[end:]
        for sentence in sentences:
            for _, text, _ in sentence.plain.objects if sentence.translations else ():
                sentence.translations = [
                    own.replace(text, translated.get(text, text)) for own in sentence.translations
                ]

    # Dividing

    def _divide_if_short(self, sentence: Sentence) -> None:
        share = len(sentence.hypotheses[0].tokens) / len(sentence.ids)
        if share >= SHORT_SHARE_WITH_MANY or len(sentence.ids) < SHORTEST_JUDGED:
            return
        cuts = self.segmenter.clause_cuts(sentence)
        if cuts and (share < SHORT_SHARE or len(cuts) + 1 >= MANY_CLAUSES):
            sentence.pieces = self.segmenter.divided(sentence, cuts)

    def _join_pieces(self, sentence: Sentence) -> None:
        """They take the place of the sentence's own translation only if they say clearly more."""
        pieces = sentence.pieces
        length = sum(len(piece.hypotheses[0].tokens) - 1 for piece in pieces.leaves() if piece.hypotheses)
        if sentence.hypotheses and length < GAIN_OF_DIVIDING * len(sentence.hypotheses[0].tokens):
            sentence.pieces = None
            return
        for piece in pieces.sentences[1:]:
            if not piece.text[0].isupper():
                piece.translations[0] = self.segmenter.casing.inside_a_sentence(piece.translations[0])
        sentence.translations = [pieces.translation()]
        sentence.flags = {doubts.DIVIDED}.union(*(piece.flags for piece in pieces.sentences))

    # Restoring

    def _restore(self, sentences: list[Sentence], may_ask_again: bool) -> None:
        waiting, again = [], []
        for sentence in sentences:
            sentence.translations = list(sentence.outputs)
            for rank in range(len(sentence.outputs)):
                try:
                    self._restore_one(sentence, rank, None, may_ask_again)
                except NumbersLost as lost:
                    sentence.add_needs(lost.needs)
                    again.append(sentence)
                except NeedsLinks:
                    waiting.append((sentence, rank))
        if again:
            self.segmenter.encode(again, self.reading, may_divide=False)
            self._search(again, self._with_a_visible_start())
            self._restore(again, may_ask_again=False)
        self._gloss(list(dict.fromkeys(sentence for sentence, _ in waiting)))
        pairs = [(sentence.ids, sentence.hypotheses[rank].tokens) for sentence, rank in waiting]
        aligned = [pair for pair in pairs if max(map(len, pair)) <= LONGEST_ALIGNED]
        sources, targets = ([pair[side] for pair in aligned] for side in (0, 1))
        found = iter(self.engine.source_attention(sources, targets, token_weights) if aligned else [])
        for (sentence, rank), (source, target) in zip(waiting, pairs, strict=True):
            is_aligned = max(len(source), len(target)) <= LONGEST_ALIGNED
            self._restore_one(
                sentence, rank, next(found) if is_aligned else diagonal(len(target) - 1, len(source) - 1)
            )

    def _gloss(self, sentences: list[Sentence]) -> None:
        parts = [
            (sentence, place, sentence.tag + text)
            for sentence in sentences
            for place, text in sentence.parts().items()
        ]
        if texts := list(dict.fromkeys(text for _, _, text in parts)):
            results = self.engine.search(self.codec.encode(texts), GREEDY)
            glosses = dict(zip(texts, self.codec.decode([found[0].tokens for found in results]), strict=True))
            for sentence, place, text in parts:
                sentence.glosses[place] = glosses[text]

    def _restore_one(self, sentence: Sentence, rank: int, weights: Any, may_ask_again: bool = False) -> None:
        output, source = sentence.outputs[rank].strip(), sentence.model_text
        is_plain = not (
            sentence.spans or sentence.needs or sentence.is_in_capitals or NOT_PLAIN.search(source)
        )
        if (
            is_plain
            and output[-1:] == source[-1]
            and not NOT_PLAIN.search(output)
            and not self._loops(sentence, rank)
        ):
            sentence.translations[rank] = output if output != source else sentence.text
            return
        if output == source and all(need.is_verbatim for need in sentence.needs):
            sentence.translations[rank] = sentence.text  # with all its spaces as they were
            return
        words = split_words(output, source)
        if weights is not None and words:
            link_words(
                words, Source(sentence.plain.text, {}), weights, self._token_places(sentence, rank, output)
            )
        restoration = Restoration(
            sentence,
            words,
            (language_code(self.segmenter.language), language_code(sentence.tag.strip("<> ") or self.target)),
            may_ask_again,
        )
        # Where settings leave no room for a single word, the source is better than a hole.
        sentence.translations[rank] = (restoration.text() if words else "") or sentence.text
        sentence.flags |= restoration.flags if rank == 0 else set()

    def _token_places(self, sentence: Sentence, rank: int, output: str) -> tuple[list, list]:
        """Of the translation's tokens in the output, and of the source's in the plain text."""
        targets = token_places(self.codec.spellings(sentence.hypotheses[rank].tokens[:-1], True), output)
        sources = token_places(self.codec.spellings(sentence.ids[:-1], False), sentence.model_text)
        if origins := sentence.origins:
            sources = [
                (origins[start], origins[end - 1] + 1) if start < end <= len(origins) else (0, 0)
                for start, end in sources
            ]
        return targets, sources

    # Doubts

    def _note_doubts(self, sentences: list[Sentence]) -> None:
        unknown, stored = self.codec.unknown_token, self.engine.settings
        # OPUS-MT forces an end token on a translation that is cut.
        is_forced = stored["forced_eos_token_id"] is not None
        options = is_forced and to_search_options(merge_settings(stored, {}, {})[0], self.engine.facts)
        ending = [self.engine.facts.eos_token_id]
        for sentence in sentences:
            source, tokens = sentence.ids, sentence.hypotheses[0].tokens
            if unknown is not None and unknown in source:
                sentence.flags.add(doubts.UNKNOWN_IN_SOURCE)
            if unknown is not None and unknown in tokens:
                sentence.flags.add(doubts.UNKNOWN_IN_TRANSLATION)
            if self.has_own_limit:
                continue
            if len(tokens) >= options.limit(len(source)) if options else tokens[-1:] != ending:
                sentence.flags.add(doubts.CUT)
            if len(source) >= SHORTEST_JUDGED and len(tokens) < FAR_TOO_SHORT_SHARE * len(source):
                sentence.flags.add(doubts.SHORT)
