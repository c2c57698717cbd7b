"""Takes a line apart into sentences.

A model trained on single sentences drops whatever follows the first one.
"""

import re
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
POSSIBLE_ENDING = re.compile(r"""[^ a-zA-Z\w,'"-]""")
CLOSING = re.compile(r"(?:[,;:，；：、”’」』）)]|</\w+>)*")
QUOTE_OR_BRACKET = re.compile(r"""["“”„‘’‚«»‹›「」『』()（）\[\]]|(?<!\w)'|'(?!\w)""")


def sentence_spans(line: str, language: str | None) -> list[tuple[int, int]]:
    """Where each sentence starts and ends, without the spaces around it.

    `language` ("de", "pt-BR", "deu_Latn", "German") selects the abbreviations to expect.
    English ones are the default.
    """
    if not LETTER.search(line):
        return []
    # Most lines are one sentence, and have no word after their first possible ending.
    ending = POSSIBLE_ENDING.search(line)
    may_go_on = (ending and LETTER.search(line, ending.end())) or (
        not line.isascii() and THAI_GAP.search(line)
    )
    cuts = _cuts(line, language_code(language) or "en") if may_go_on else []
    if not cuts:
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


def respaced(gap: str, source: str, translation: str) -> str:
    """What goes between two sentences of a line: Chinese and Japanese put no space there, others need one."""
    was_unspaced, is_unspaced = map(_ends_in_cjk, (source, translation))
    if is_unspaced:
        return gap if was_unspaced or gap.strip(" ") else ""
    if any(map(str.isspace, gap)) or (gap and not was_unspaced):
        return gap
    closing = CLOSING.match(gap).end()  # type: ignore[union-attr]
    return f"{gap[:closing]} {gap[closing:]}"


def _ends_in_cjk(text: str) -> bool:
    last = LETTER_OR_CJK.search(text[::-1])
    return bool(last and CJK_CHARACTER.match(last[0]))
