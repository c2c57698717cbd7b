"""SRT and WebVTT. Only the text of each cue changes, so numbers, times, settings and notes stay."""

import re

from vanilla_transformer.text.protected import Role
from vanilla_transformer.translation.documents.document import Document, edited
from vanilla_transformer.translation.documents.segment import Segment, written

TIME = r"(?:\d+:)?\d\d?:\d\d?(?:[.,:]\d{1,3})?"
TIMES = rf"[ \t]*{TIME}[ \t]*-->[ \t]*{TIME}"
NEXT_CUE = rf"(?:[ \t]*\d+[ \t]*\n)?{TIMES}"
# Players show all that comes before the next cue of an SRT file.
SRT_CUE = re.compile(rf"^{TIMES}.*\n((?:(?!{NEXT_CUE}).*(?:\n|\Z))*)", re.M)
# One of WebVTT ends at an empty line. A line of spaces ends it only before a note or a cue's name.
VTT_CUE = re.compile(rf"^{TIMES}.*\n((?:(?!{NEXT_CUE}|[ \t]+\n(?:NOTE\s|.+\n{TIMES})).+(?:\n|\Z))*)", re.M)
LINES = re.compile(r"^[^\S\n]*\S.*(?:\n[^\S\n]*\S.*)*", re.M)
VOICE = re.compile(r"(<v[ .][^<>]*>|</v>)")  # a speaker's name is no attribute, and may hold anything
LINE_BREAK = re.compile(r"(\n|\\N)")
NEW_SPEAKER = re.compile(r"(?:<[^<>]*>|\{[^{}]*\})*\s*(?:[-–—♪]|>>|[A-Z]{2,}:)|<v[ .]")


def translated(document: Document) -> bytes:
    text = document.text()
    is_vtt = text.lstrip().startswith("WEBVTT")
    cues = list((VTT_CUE if is_vtt else SRT_CUE).finditer(text))
    if not cues and text.strip() and not is_vtt:
        raise document.invalid("SRT or WebVTT", "it has no line of times")
    found = [lines for cue in cues for lines in LINES.finditer(text, *cue.span(1))]
    translations = document.translations([_segment(lines[0]) for lines in found])
    edits = [
        (*lines.span(), _without_blank_lines(written(pieces)))
        for lines, pieces in zip(found, translations, strict=True)
        if pieces
    ]
    return document.as_bytes(edited(text, edits))


def _segment(cue: str) -> Segment:
    """A cue's lines are translated together, unless each is a speaker's."""
    segment = Segment()
    for place, part in enumerate(parts := LINE_BREAK.split(cue)):
        if place % 2 == 0:
            segment.add_parted(part, VOICE, Role.POINT)
        elif part == "\n" and NEW_SPEAKER.match(parts[place + 1]):
            segment.add_text(part)
        else:
            segment.add(Role.BREAK, part)
    return segment


def _without_blank_lines(text: str) -> str:
    """One would end the cue, and an arrow would begin another."""
    return "\n".join(filter(None, map(str.strip, text.replace("-->", "->").split("\n"))))
