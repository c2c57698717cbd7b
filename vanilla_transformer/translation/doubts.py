"""What may be wrong with a translation: how it is noticed, and how it is reported."""

import logging
import re

from vanilla_transformer.text.sentences import CJK_CHARACTER

logger = logging.getLogger(__name__)

CUT, LOOP, SHORT, DIVIDED, INSERTED, REORDERED = "cut", "loop", "short", "divided", "inserted", "reordered"
UNKNOWN_IN_SOURCE, UNKNOWN_IN_TRANSLATION, FROM_MEMORY = (
    "unknown-in-source",
    "unknown-in-translation",
    "memory",
)
MESSAGES = {
    CUT: "The translation of {} reached the model's length limit, and may be incomplete: "
    "give shorter sentences, or set --max-new-tokens.",
    LOOP: "The model repeated itself on {}. The repeats are removed, but the translation may be wrong.",
    SHORT: "The translation of {} is far shorter than its source, and may be incomplete.",
    DIVIDED: "The text of {} has a sentence too long for the model, which was translated in pieces.",
    INSERTED: "The model left a placeholder, a number or a term out of {}. It is put back: check its place.",
    REORDERED: "The unnamed placeholders of {} are put back in their order: check the sense.",
    UNKNOWN_IN_SOURCE: "The text of {} has characters that the model's vocabulary lacks, and so cannot read.",
    UNKNOWN_IN_TRANSLATION: "The translation of {} lacks something that the model's vocabulary cannot spell.",
}
NAMED_LINES = 10

# The first group that matched is the part that is said once. The rest repeats it.
REPEATS = re.compile(
    r"(?<!\w)([^\W\d].{0,60}?)(?:\W{1,4}(?:\w{1,4} )?\1(?!\w)){2,}"
    r"|(?<!\w)(\w.{17,150}?)(?:[ ,;]{1,3}(?:\w{1,4} )?\2(?!\w))+"
    r"|([\u3040-\u9fff]{1,20}?)(?:[、，]?\3){2,}|([^\W\d]{1,12}?)\4{3,}|(\d{1,8}?)\5{12,}|([^\w\s].{0,3}?)\6{5,}",
    re.I,
)
SAID_TWICE = re.compile(r"(?<!\w)([^\W\d].{2,40}?)(?:[ ,-]{1,2}\1(?!\w))+", re.I)
SAID_AGAIN = re.compile(r"(?<!\w)([^\W\d]{4,})(?!\w).*(?<!\w)\1(?!\w)(?:.*\w)?")
REPEATED_WORD = re.compile(r"(?<!\w)(\w{2,})(?!\w).*(?<!\w)\1(?!\w)", re.I)
SHORT_SOURCE = 25  # characters


def find_loop(output: str, source: str) -> tuple[int, int] | None:
    """Where the output says again and again what the source says once."""
    is_short = len(source) <= SHORT_SOURCE and not REPEATED_WORD.search(source)
    if is_short and is_a_word_or_two(source) and (found := SAID_AGAIN.search(output)):
        return found.end(1), found.end()
    found = REPEATS.search(output)
    if not found and is_short:
        found = SAID_TWICE.search(output)
    if not found:
        return None
    # A source with some repeats of its own, as in "no, no, no", explains as many.
    own = sum(
        len(repeats[0]) for repeats in (SAID_TWICE if found.lastindex == 2 else REPEATS).finditer(source)
    )
    return None if 3 * own >= len(found[0]) else (found.end(found.lastindex or 0), found.end())


def is_a_word_or_two(source: str) -> bool:
    """Of which a model that knows only sentences makes a sentence, mostly by saying them again."""
    return (
        len(source.split()) <= 2 and len(source.encode()) <= SHORT_SOURCE and not CJK_CHARACTER.search(source)
    )


def may_loop(tokens: list[int], source: str) -> bool:
    """A quick test that most translations fail."""
    if len(source) <= SHORT_SOURCE:
        return len(set(tokens)) < len(tokens)
    pairs = list(zip(tokens, tokens[1:], strict=False))
    if len(set(pairs)) == len(pairs):
        return False
    # Plain prose often has two tokens twice, but seldom close together, and seldom three.
    is_close = any(pair in pairs[place + 1 : place + 5] for place, pair in enumerate(pairs))
    return is_close or len(set(zip(pairs, tokens[2:], strict=False))) < len(tokens) - 2


class Doubts:
    """Those of one call, gathered by cause and logged once."""

    def __init__(self, unit: str = "line") -> None:
        self.unit = unit
        self.lines: dict[str, tuple[list[int], int]] = {}  # by cause: the first few, and how many

    def note(self, causes: set[str], line: int) -> None:
        for cause in causes:
            named, count = self.lines.get(cause, ([], 0))
            self.lines[cause] = [*named, line][:NAMED_LINES], count + 1

    def report(self) -> None:
        for cause, message in MESSAGES.items():
            if cause in self.lines:
                named, count = self.lines[cause]
                lines = f"{self.unit}{'s' * (count > 1)} {', '.join(map(str, named))}"
                rest = f" and {count - len(named):,} more (--report lists all)" * (count > len(named))
                logger.warning(message.format(lines + rest))
