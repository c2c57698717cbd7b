"""From what the model wrote to the translation: every placeholder, number and term, once and in its place."""

import re
from itertools import accumulate, pairwise

import numpy as np

from vanilla_transformer.text.numerals import (
    DIGITS,
    Numeral,
    bare_digits,
    find_numerals,
    in_words,
    respelled,
)
from vanilla_transformer.translation import doubts
from vanilla_transformer.translation.faithful.casing import in_capitals
from vanilla_transformer.translation.faithful.placing import with_marks
from vanilla_transformer.translation.faithful.sentence import Need, Sentence
from vanilla_transformer.translation.faithful.words import (
    IS_UNSPACED,
    Place,
    Source,
    Word,
    as_text,
    best_gap,
    best_run,
)

LEAST_FIT = {True: -0.05, False: -0.45}  # of the words that give way to a placeholder, and to a term
STOPS = ".。．।։።។"
ENDS_WITH_A_STOP = re.compile(rf"[{STOPS}…][\W_]*$|[\u0e00-\u0eff]$")  # Thai and Lao write none
WIDE_MARKS = dict(zip("!?:;,", "！？：；，", strict=True))
NARROW_MARKS = {wide: narrow for narrow, wide in WIDE_MARKS.items()} | {"、": ",", "؟": "?", "،": ","}
MARKUP_CHARACTERS = "<>{}`"
HALF_A_TAG = re.compile(r'(?:\b(?:a|span|img) )?\b[a-z]+="[^\s"]*"?')  # from a model that has learned markup
MINUS = re.compile(r"(?<![^\s(=])(?<!\d )[-−](?=\d)")  # not the dash of "3 -5"
FOR_PRINTF = re.compile(r"%(?:\(\w+\)|\d+\$)?[-+#\d.]*l*[sdifu@%]")
LONGEST_ENDING = 3  # letters that grammar may add to a term


class NumbersLost(Exception):
    """A number that a model cannot copy often spoils the words around it. With a stand-in they come right."""

    def __init__(self, needs: list[Need]) -> None:
        self.needs = needs


class Restoration:
    """Raises `NeedsLinks` if the words have none, and it cannot do without."""

    def __init__(
        self,
        sentence: Sentence,
        words: list[Word],
        languages: tuple[str | None, str | None],
        may_ask_again: bool,
    ) -> None:
        self.sentence, self.words, self.languages = sentence, words, languages
        self.may_ask_again = may_ask_again
        self.source, self.flags = Source(sentence.plain.text, sentence.glosses), set[str]()

    def text(self) -> str:
        sentence = self.sentence
        self._remove_loops()
        self._remove_halves_of_tags()
        missing = [need for need in sentence.needs if not self._find(need)]
        self._restore_numbers()
        for need in missing:
            self._put_in(need)
        self._keep_order_of_unnamed()
        self._remove([word for word in self.words if self._is_stray(word)])
        self._keep_numbers_apart()
        self._keep_signs()
        self._escape_percent_signs()
        self._mend_ending()
        if sentence.is_in_capitals:
            for word in self.words:
                word.text = word.text if word.is_verbatim else in_capitals(word.text, self.languages[1])
        if sentence.plain.marks:
            return with_marks(self.source, self.words, sentence.plain.marks, 0, len(self.source.text))
        return as_text(self.words)

    # Placeholders and terms

    def _find(self, need: Need) -> bool:
        """Whether the model has written the stand-in, or the term. Those words then belong to the need."""
        runs = (
            self._occurrences(need.stand_in, False)
            if need.is_verbatim
            else self._occurrences(need.text, True)
        )
        if not runs and need.stand_in.isdecimal():
            runs = list(filter(None, [self._spelled(find_numerals(need.stand_in, None)[0], False)]))
        if not runs:
            return False
        rivals = sum(other.wanted == need.wanted for other in self.sentence.needs)
        if len(runs) > 1 and (need.is_verbatim or rivals > 1):
            runs.sort(key=lambda run: -self.source.shares(run, need.start, need.end).mean())
        if need.is_verbatim:
            word = self._replace(runs[0], need.text, need.place, is_verbatim=True)
            if need.kind == "number" and self._is_in_a_name(need.start) and self._index(word):
                word.space *= not self.words[self._index(word) - 1].text.isalpha()
            if rivals == 1 and need.stand_in.lower() not in self.source.text.lower():
                self._remove([word for run in runs[1:] for word in run])
            return True
        # The term gets the glossary's case. After the first part of a compound, a capital needs a hyphen.
        before, term, after = re.split(f"({re.escape(need.text)})", as_text(runs[0]), maxsplit=1, flags=re.I)
        if before or self._index(runs[0][0]) or not need.text.islower():
            before, term = before + "-" * (before[-1:].isalpha() and need.text[0].isupper()), need.text
        self._replace(runs[0], before + term + after, need.place)
        return True

    def _occurrences(self, wanted: str, is_term: bool) -> list[list[Word]]:
        """Among the words that are still free. A term may have an ending, or be part of a compound."""
        pattern, runs = re.compile(re.escape(wanted), re.I if is_term else 0), []
        for found in pattern.finditer(self._whole()):
            run, before, after = self._words_at(*found.span())
            is_compound = len(wanted) >= 4 and (before > 2 or after > 2)
            fits = not before and after <= LONGEST_ENDING * (len(wanted) >= 3) or is_compound
            if run and not any(word.source or word.is_invented for word in run):
                runs += [run] if (fits if is_term else not before and not after) else []
        return runs

    def _put_in(self, need: Need) -> None:
        """In the place of the words that translate its source, or else between those of its neighbours."""
        if need.stand_in.isdecimal() and (wrong := self._wrong_numeral(need.place)):
            self._part(self._replace(wrong[1], need.text, need.place, is_verbatim=True), both_sides=False)
            return
        is_taken = [bool(word.source) for word in self.words]
        score, first, last = best_run(self.source.fit(self.words, need.start, need.end), is_taken)
        if score > LEAST_FIT[need.is_verbatim]:
            text = need.text
            if first == 0 and not need.is_verbatim and self.words[0].text[0].isupper() and text.islower():
                text = text[0].upper() + text[1:]
            self._part(self._replace(self.words[first:last], text, need.place, need.is_verbatim))
        else:
            self._insert(Word("", need.text, source=need.place, is_verbatim=need.is_verbatim))

    def _keep_order_of_unnamed(self) -> None:
        """A program fills in %s and {} from left to right."""
        needs = {need.place: need for need in self.sentence.needs if need.kind == "unnamed"}
        words = [word for word in self.words if word.is_verbatim and word.source in needs]
        if [word.source for word in words] != list(needs):
            self.flags.add(doubts.REORDERED)
            for word, need in zip(words, needs.values(), strict=True):
                word.text = need.text

    # Numbers

    def _restore_numbers(self) -> None:
        hidden = [
            need.place
            for need in self.sentence.needs
            if need.is_verbatim or need.kind == "term" or DIGITS.search(need.text)
        ]
        wanted = [
            numeral
            for numeral in find_numerals(self.source.text, self.languages[0])
            if not any(start <= numeral.start < end for start, end in hidden)
        ]
        if not wanted:
            return
        free = self._free_numerals()
        missing = [numeral for numeral in wanted if not self._find_number(numeral, free)]
        missing = [numeral for numeral in missing if not self._find_parts(numeral)]
        missing = [numeral for numeral in missing if not self._find_spelled(numeral)]
        if self.may_ask_again and (plain := [numeral for numeral in missing if numeral.scale == 1]):
            texts = (respelled(numeral, self.languages[1], 1) for numeral in plain)
            raise NumbersLost(
                [Need(*numeral[:2], text, "", "number") for numeral, text in zip(plain, texts, strict=True)]
            )
        for numeral in missing:
            self._put_in_number(numeral)
        for _, run in self._free_numerals():  # such as a second copy
            if sum(self.source.shares(run, numeral.start, numeral.end).mean() for numeral in wanted) > 0.5:
                self._remove(run)

    def _free_numerals(self) -> list[tuple[Numeral, list[Word]]]:
        text = "".join(
            word.space + ("x" * len(word.text) if word.source or word.is_invented else word.text)
            for word in self.words
        )
        return [
            (numeral, self._words_at(numeral.start, numeral.end)[0])
            for numeral in find_numerals(text, self.languages[1])
        ]

    def _find_number(self, numeral: Numeral, free: list[tuple[Numeral, list[Word]]]) -> bool:
        found = [entry for entry in free if numeral.equals(entry[0])]
        if len(found) > 1 and (
            self.sentence.plain.marks or self.source.text.count(numeral.text) < len(found)
        ):
            found.sort(key=lambda entry: -self.source.shares(entry[1], numeral.start, numeral.end).mean())
        for word in found[0][1] if found else ():
            word.source = numeral.start, numeral.end
        if (
            found
            and self.source.text[numeral.start - 1 : numeral.start] == " "
            and self._index(found[0][1][0])
        ):
            self._part(found[0][1][0], both_sides=False)
        free[:] = [entry for entry in free if not found or entry is not found[0]]
        return bool(found)

    def _find_parts(self, numeral: Numeral) -> bool:
        """A date may be rearranged, with its month in words, and 12:30 may become 12 Uhr 30."""
        loose = [
            word
            for own, run in self._free_numerals()
            for word in run
            if own.parts or (numeral.parts and len(run) == 1)
        ]
        taken, parts = [], numeral.parts or ([bare_digits(numeral.text)] if numeral.text.isdecimal() else [])
        for part in parts:
            word = next((w for w in loose if w.text.isdecimal() and bare_digits(w.text) == part), None)
            if word:
                loose.remove(word)
                taken.append(word)
            elif len(parts) < 3 or len(part) > 2 or not self._spelled(find_numerals(part, None)[0], True):
                return False
        for word in taken:
            word.source = numeral.start, numeral.end
        return bool(taken)

    def _find_spelled(self, numeral: Numeral) -> bool:
        if self._is_in_a_name(numeral.start):
            return False
        run = self._spelled(numeral, self.source.text[numeral.end : numeral.end + 1] in ("月", "월"))
        # In many languages the word for one is also an article.
        if run and numeral.text == "1" and self.source.shares(run, numeral.start, numeral.end).mean() < 0.2:
            return False
        for word in run:
            word.source = numeral.start, numeral.end
        return bool(run)

    def _is_in_a_name(self, start: int) -> bool:
        """As in B52 and Sheet1."""
        before = self.source.text[start - 1 : start]
        return before.isalpha() and not IS_UNSPACED(before)

    def _keep_numbers_apart(self) -> None:
        """Two of the source's must not be read as one, as 2.3 for "2. 3."."""
        for first, between, second in zip(self.words, self.words[1:], [*self.words[2:], None], strict=False):
            following = between if between.text not in ".," else None if between.space else second
            are_two = following and first.source and following.source not in (None, first.source)
            if following and are_two and first.text[-1].isdecimal() and following.text[0].isdecimal():
                following.space = following.space or " "

    def _keep_signs(self) -> None:
        """Unless a word such as "minus" stands for it."""
        for sign in MINUS.finditer(self.source.text):
            word = next((word for word in self.words if word.source and word.source[0] == sign.end()), None)
            if not word or not word.text[0].isdecimal():
                continue
            before = self.words[: self._index(word)][-1:]
            if before and before[0].text in "-−–":
                continue
            if not before or self.source.shares(before, *sign.span())[0] < 0.3:
                word.text = sign[0] + word.text

    def _spelled(self, numeral: Numeral, may_be_a_month: bool) -> list[Word]:
        pattern = in_words(numeral, self.languages[1], may_be_a_month)
        runs = (
            [self._words_at(*found.span())[0] for found in pattern.finditer(self._whole())] if pattern else []
        )
        return next((run for run in runs if not any(word.source for word in run)), [])

    def _wrong_numeral(self, place: Place) -> tuple[Numeral, list[Word]] | None:
        """What the model has made of the number at this place. A lone digit may also spell out a word."""
        found = [
            (self.source.shares(run, *place).mean(), numeral, run) for numeral, run in self._free_numerals()
        ]
        share, numeral, run = max(found, key=lambda entry: entry[0], default=(0, None, []))
        return (numeral, run) if numeral and (share > 0.1 or len(numeral.text) > 1) else None

    def _put_in_number(self, numeral: Numeral) -> None:
        place, language = (numeral.start, numeral.end), self.languages[1]
        if found := self._wrong_numeral(place):
            (wrong, run), scale = found, numeral.scale
            if wrong.scale not in (1, scale):
                run, scale = self._words_at(wrong.start, wrong.scale_end)[0], 1
            word = self._replace(run, respelled(numeral, language, scale), place, is_verbatim=True)
            if not self._is_in_a_name(numeral.start):
                self._part(word, both_sides=False)
            return
        # With what is attached to it, as in "B52", "$5" and "10%".
        text = self.source.text
        before = re.search(r"(?:(?<![^\W\d_])[A-Z]{1,4}-?|[$€£¥#])?$", text[: numeral.start])[0]  # type: ignore[index]
        after = "%" if text[numeral.end : numeral.end + 1] == "%" else ""
        before, after = (part if part not in self._whole() else "" for part in (before, after))
        spelling = before + respelled(numeral, language, numeral.scale) + after
        self._put_in(Need(numeral.start - len(before), numeral.end + len(after), spelling, "", "number"))

    # What the model has added

    def _remove_loops(self) -> None:
        for _ in self.words[:]:
            if not (loop := doubts.find_loop(self._whole(), self.sentence.model_text)):
                return
            run, before, _ = self._words_at(*loop)
            if before:  # within a word
                run[0].text, run = run[0].text[:before], run[1:]
            self.words = [word for word in self.words if word not in run]
            self.flags.add(doubts.LOOP)

    def _remove_halves_of_tags(self) -> None:
        halves = () if "=" in self.source.text else HALF_A_TAG.finditer(self._whole())
        words = [word for half in halves for word in self._words_at(*half.span())[0]]
        if len(words) < len(self.words):
            self._remove(words)

    def _is_stray(self, word: Word) -> bool:
        is_markup = word.text in MARKUP_CHARACTERS and word.text not in self.source.text
        is_own = word.is_invented and word.text.lower() not in self.sentence.model_text.lower()
        return not word.source and (is_own or is_markup)

    def _escape_percent_signs(self) -> None:
        """printf would take one of the model's own for a placeholder."""
        if "%" not in self.source.text and any(FOR_PRINTF.match(need.text) for need in self.sentence.needs):
            for word in self.words:
                word.text = "%%" if word.text == "%" else word.text

    def _mend_ending(self) -> None:
        """A full stop that the source lacks gives way to the source's own last mark, if it has one."""
        source, last = self.source.text, self.words[-1] if len(self.words) > 1 else None
        if not last or last.source or last.text not in STOPS or ENDS_WITH_A_STOP.search(source[-8:]):
            return
        mark = NARROW_MARKS.get(source[-1], source[-1])
        while len(self.words) > 1 and self.words[-1].text in STOPS and not self.words[-1].source:
            self.words.pop()
        if mark in WIDE_MARKS and self.words[-1].text not in (mark, WIDE_MARKS[mark]):
            last.text = WIDE_MARKS[mark] if last.text == "。" else mark
            self.words.append(last)

    # Editing the words

    def _whole(self) -> str:
        return "".join(word.space + word.text for word in self.words)

    def _index(self, word: Word) -> int:
        return self.words.index(word)

    def _words_at(self, start: int, end: int) -> tuple[list[Word], int, int]:
        """Those that touch this part of `_whole`, and how many of their letters lie before and after it."""
        ends = accumulate(len(word.space) + len(word.text) for word in self.words)
        run = [
            (word, last)
            for word, last in zip(self.words, ends, strict=True)
            if start < last and last - len(word.text) < end
        ]
        if not run:
            return [], 0, 0
        return (
            [word for word, _ in run],
            max(0, start - run[0][1] + len(run[0][0].text)),
            max(0, run[-1][1] - end),
        )

    def _replace(self, run: list[Word], text: str, source: Place, is_verbatim: bool = False) -> Word:
        first, word = self._index(run[0]), Word(run[0].space, text, source=source, is_verbatim=is_verbatim)
        self.words[first : first + len(run)] = [word]
        return word

    def _insert(self, word: Word) -> None:
        assert word.source
        words, scores = self.words, np.array(best_gap(self.source, self.words, *word.source))
        is_unspaced = any(IS_UNSPACED(other.text) for other in words)
        for gap in range(1, len(words) + 1):
            following = words[gap] if gap < len(words) else None
            is_last = not following or all(other.is_punctuation for other in words[gap:])
            if (
                is_last
                and words[gap - 1].text in STOPS + "!?"
                or following
                and not (following.space or is_last or is_unspaced or following.text in ",;:")
            ):
                scores[gap] -= 10
        words.insert(gap := int(scores.argmax()), word)
        word.space = "" if is_unspaced or not gap else " "
        if not gap and len(words) > 1 and not is_unspaced:
            words[1].space = " "
        self.flags.add(doubts.INSERTED)

    def _part(self, word: Word, both_sides: bool = True) -> None:
        """From a neighbour with which it would run together."""
        index = self._index(word)
        for left, right in pairwise(self.words[max(0, index - 1) : index + 1 + both_sides]):
            if not right.space and not (left.is_punctuation or right.is_punctuation):
                right.space = "" if IS_UNSPACED(left.text[-1]) or IS_UNSPACED(right.text) else " "

    def _remove(self, unwanted: list[Word]) -> None:
        for word in unwanted:
            index = self._index(word)
            following = self.words[index + 1] if index + 1 < len(self.words) else None
            if (
                following
                and not following.space
                and (not following.is_punctuation or following.text in '("„“«')
            ):
                following.space = word.space
            del self.words[index]
