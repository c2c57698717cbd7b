"""SRT and WebVTT. Only the text of each cue changes, so numbers, times, settings and notes stay."""

import re

from vanilla_transformer.text.protected import Role
from vanilla_transformer.translation.documents.document import Document, edited
from vanilla_transformer.translation.documents.segment import Segment, written

TIME = r"(?:\d+:)?\d\d?:\d\d?[.,:]\d{1,3}"
TIMES = rf"[ \t]*{TIME}[ \t]*-->[ \t]*{TIME}"
# A cue ends at a blank line, or at the next cue if that line is missing.
CUE = re.compile(rf"^{TIMES}.*\n((?:(?!(?:\d+[ \t]*\n)?{TIMES})[ \t]*\S.*(?:\n|\Z))*)", re.M)
NEW_SPEAKER = re.compile(r"(?:<[^<>]*>|\{[^{}]*\})*\s*(?:[-–—♪]|>>|[A-Z]{2,}:)|<v[ .]")


def translated(document: Document) -> bytes:
    text = document.text()
    cues = list(CUE.finditer(text))
    if not cues and text.strip() and not text.startswith("WEBVTT"):
        raise document.invalid("SRT or WebVTT", "it has no line of times")
    edits = [
        (cue.start(1), cue.start(1) + len(cue[1].rstrip("\n")), _without_blank_lines(written(pieces)))
        for cue, pieces in zip(cues, document.translations([_segment(cue[1]) for cue in cues]), strict=True)
        if pieces
    ]
    return document.as_bytes(edited(text, edits))


def _segment(cue: str) -> Segment:
    """A cue's lines are translated together, unless each is a speaker's."""
    first, *others = cue.rstrip("\n").split("\n")
    segment = Segment(first)
    for line in others:
        if NEW_SPEAKER.match(line):
            segment.add_text("\n")
        else:
            segment.add(Role.BREAK, "\n")
        segment.add_text(line)
    return segment


def _without_blank_lines(text: str) -> str:
    """One would end the cue, and an arrow would begin another."""
    return "\n".join(filter(None, map(str.strip, text.replace("-->", "->").split("\n"))))
