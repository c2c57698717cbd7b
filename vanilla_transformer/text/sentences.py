"""Takes a text apart into sentences and the layout around them, and puts translations back in their place.

A model trained on single sentences drops whatever follows the first one, and knows nothing of layout.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import sentencex

from vanilla_transformer.text.endings import THAI_GAP, further_endings, true_endings
from vanilla_transformer.text.languages import language_code

# The splitter takes quadratic time on some texts, so it sees a long line through a moving window.
# Boundaries within the margin of the window's edge are decided by the neighbouring window.
WINDOW, MARGIN = 1000, 100

CJK = "\u3001-\u30ff\u3400-\u9fff\uf900-\ufaff\uff01-\uff9f\U00020000-\U0003ffff"  # with their punctuation
CJK_CHARACTER = re.compile(f"[{CJK}]")
LETTER_OR_CJK = re.compile(rf"[^\W\d_]|[{CJK}]")
LETTER = re.compile(r"[^\W\d_]")
LETTER_OR_DIGIT = re.compile(r"[^\W_]")
POSSIBLE_ENDING = re.compile(r"""[^ a-zA-Z\w,'"-]""")
QUOTE_OR_BRACKET = re.compile(r"""["“”„‘’‚«»‹›「」『』()（）\[\]]|(?<!\w)'|'(?!\w)""")


@dataclass(slots=True)
class SplitText:
    """The text is `kept[0] + sentences[0] + kept[1] + ... + sentences[-1] + kept[-1]`."""

    sentences: list[str]
    kept: list[str]
    line_numbers: list[int]  # of each sentence, from 1

    def join(self, translations: Sequence[str]) -> str:
        """The text with each sentence replaced by its translation, on the same line."""
        parts = [self.kept[0]]
        for number, (translation, gap) in enumerate(zip(translations, self.kept[1:], strict=True), start=1):
            if number < len(translations) and "\n" not in gap:
                gap = _respace(gap, translation)
            parts += [translation.replace("\n", " "), gap]
        return "".join(parts)


def split_text(text: str, language: str | None = None) -> SplitText:
    """Find what to translate in `text`. Only a line feed ends a line.

    `language` ("de", "pt-BR", "deu_Latn", "German") selects the abbreviations to expect.
    English ones are the default.
    """
    split = SplitText([], [], [])
    line_start = kept_start = 0
    for number, line in enumerate(text.split("\n"), start=1):
        for start, end in _spans(line, language):
            split.kept.append(text[kept_start : line_start + start])
            split.sentences.append(line[start:end])
            split.line_numbers.append(number)
            kept_start = line_start + end
        line_start += len(line) + 1
    split.kept.append(text[kept_start:])
    return split


def _spans(line: str, language: str | None) -> list[tuple[int, int]]:
    """Where each sentence starts and ends, without the spaces around it."""
    if not LETTER_OR_DIGIT.search(line):
        return []
    # Most lines are one sentence, and have no word after their first possible ending.
    ending = POSSIBLE_ENDING.search(line)
    may_go_on = (ending and LETTER.search(line, ending.end())) or (
        not line.isascii() and THAI_GAP.search(line)
    )
    cuts = _cuts(line, language_code(language) or "en") if may_go_on else []
    if not cuts or not LETTER.search(line):
        return [(len(line) - len(line.lstrip()), len(line.rstrip()))]
    spans = []
    for start, end in pairwise([0, *cuts, len(line)]):
        piece = line[start:end]
        if LETTER.search(piece):  # a list's "1." or a stray "..." is kept as it is
            spans.append((end - len(piece.lstrip()), start + len(piece.rstrip())))
    return spans


def _cuts(line: str, language: str) -> list[int]:
    """The positions inside `line` at which a new sentence starts."""
    cuts = {*_boundaries(line, language), *further_endings(line)}
    # The splitter never cuts inside quotes or brackets, which can hold a whole paragraph: ask again
    # with those marks hidden.
    hidden, marks = QUOTE_OR_BRACKET.subn("x", line)
    if marks:
        cuts |= {cut for cut in _boundaries(hidden, language) if hidden[cut] == line[cut]}
    return true_endings(line, sorted(cuts), language)


def _boundaries(line: str, language: str) -> list[int]:
    boundaries = []
    for start in range(0, len(line), WINDOW):
        left = max(0, start - MARGIN)
        sentences = sentencex.segment(language, line[left : start + WINDOW + MARGIN])
        if len(sentences) > 1:
            ends = accumulate(map(len, sentences[:-1]), initial=left)
            boundaries += [end for end in ends if start < end <= min(start + WINDOW, len(line) - 1)]
    return boundaries


def _respace(gap: str, translation: str) -> str:
    """What goes between two sentences of a line: Chinese and Japanese put no space there, others need one."""
    last = LETTER_OR_CJK.search(translation[::-1])
    if last and CJK_CHARACTER.match(last[0]):
        return gap if gap.strip(" ") else ""
    return gap if gap[-1:].isspace() else gap + " "
