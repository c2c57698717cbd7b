"""gettext catalogues. Only the lines of untranslated entries change, so all else stays to the byte."""

import gettext
import re
from dataclasses import dataclass, field
from itertools import takewhile

from babel.core import UnknownLocaleError
from babel.messages.plurals import get_plural

from vanilla_transformer.data.readers.catalogues import CHARSET, MAX_PLURAL_FORMS
from vanilla_transformer.text.protected import Role, find_protected
from vanilla_transformer.translation.documents.document import Document
from vanilla_transformer.translation.documents.segment import Piece, Segment, written

LINE = re.compile(r'\s*(?:(msgctxt|msgid|msgid_plural|msgstr(?:\[\d+\])?)\s*)?"((?:[^"\\]|\\.)*+)"\s*')
ESCAPE = re.compile(r"(\\(?:[0-7]{1,3}|x[\da-fA-F]+|.))")
ESCAPES = {"\\": r"\\", '"': r"\"", "\n": r"\n", "\t": r"\t", "\r": r"\r"}
UNESCAPED = {escape: character for character, escape in ESCAPES.items()}
STRING_LINE = re.compile(r"(?:[^\\]|\\[^n])*+\\n|.+")  # of a string that is still escaped
PLURAL_FORMS = re.compile(r"nplurals\s*=\s*(\d+)\s*;\s*plural\s*=([^;]+)")
NEW_HEADER = {
    "MIME-Version": "1.0",
    "Content-Type": "text/plain; charset=UTF-8",
    "Content-Transfer-Encoding": "8bit",
}


@dataclass
class Entry:
    before: list[str] = field(default_factory=list)  # its lines up to the first msgstr
    answer: list[str] = field(default_factory=list)  # and from there on
    strings: dict[str, str] = field(default_factory=dict)  # by keyword, still escaped

    @property
    def flags(self) -> list[str]:
        return [
            flag.strip() for line in self._comments() if line.startswith("#,") for flag in line[2:].split(",")
        ]

    def set_answers(self, answers: dict[str, str]) -> None:
        self.answer = []
        for keyword, text in answers.items():
            lines = STRING_LINE.findall(text)
            self.answer += (
                [f'{keyword} ""', *(f'"{line}"' for line in lines)] if lines[1:] else [f'{keyword} "{text}"']
            )

    def mark_fuzzy(self) -> None:
        if "fuzzy" in self.flags:
            return
        comments = self._comments()
        place = len(self.before) - len(comments)
        place += len(list(takewhile(lambda line: not re.match(r'#[,|]|\s*(msg|")', line), comments)))
        has_flags = self.before[place].startswith("#,")
        self.before[place : place + has_flags] = [
            "#, fuzzy" + (", " + self.before[place][2:].strip()) * has_flags
        ]

    def _comments(self) -> list[str]:
        """Its own lines: obsolete entries may lie above them."""
        return list(takewhile(lambda line: not line.startswith("#~"), reversed(self.before)))[::-1]


def translated(document: Document) -> bytes:
    entries = _parse(document.text(CHARSET), document)
    header = next(
        (entry for entry in entries if entry.strings.get("msgid") == "" and "msgctxt" not in entry.strings),
        None,
    )
    fields = _fields(header) if header else {}
    has_plurals = any("msgid_plural" in entry.strings for entry in entries)
    new_fields = fields | NEW_HEADER | fields | _language_fields(fields, has_plurals, document)
    forms = _plural_forms(new_fields["Plural-Forms"], document) if has_plurals else []

    wanted = [(entry, _originals(entry, forms)) for entry in entries if entry.strings.get("msgid")]
    gaps = [
        (entry, keyword, text)
        for entry, texts in wanted
        for keyword, text in texts.items()
        if not entry.strings.get(keyword)
    ]
    originals = list(dict.fromkeys(text for _, _, text in gaps))
    translations = dict(zip(originals, document.translations(list(map(_segment, originals))), strict=True))
    for entry, texts in wanted:
        if not all(entry.strings.get(keyword) for keyword in texts):
            entry.set_answers(
                {
                    keyword: entry.strings.get(keyword) or _escaped(text, translations[text], entry)
                    for keyword, text in texts.items()
                }
            )
            entry.mark_fuzzy()
    if gaps and (new_fields != fields or not header):
        if not header:
            entries[0].before.insert(0, "")
            entries.insert(0, header := Entry(['msgid ""']))
        header.set_answers({"msgstr": "".join(f"{name}: {value}\\n" for name, value in new_fields.items())})
    lines = (line for entry in entries for line in entry.before + entry.answer)
    return document.as_bytes("\n".join(lines), with_mark=False)  # gettext refuses one


def _parse(text: str, document: Document) -> list[Entry]:
    entries, keyword = [Entry()], ""
    for number, line in enumerate(text.split("\n"), start=1):
        is_comment, found = line.lstrip()[:1] in ("", "#"), LINE.fullmatch(line)
        if not is_comment and not (found and (found[1] or keyword)):
            raise document.invalid("PO", f"line {number} is neither a comment nor a quoted string")
        keyword = found and found[1] or keyword
        if entries[-1].answer and (is_comment or not keyword.startswith("msgstr")):
            entries.append(Entry())
        entry = entries[-1]
        if found:
            if (found[1] and keyword in entry.strings) or (
                keyword.startswith("msgstr") and "msgid" not in entry.strings
            ):
                raise document.invalid("PO", f"line {number} has a {keyword} out of place")
            entry.strings[keyword] = entry.strings.get(keyword, "") + found[2]
        (entry.answer if found and keyword.startswith("msgstr") else entry.before).append(line)
    if entries[-1].strings and not entries[-1].answer:
        raise document.invalid("PO", "its last message has no msgstr")
    return entries


def _fields(header: Entry) -> dict[str, str]:
    lines = (
        line.removesuffix("\\n").partition(":") for line in STRING_LINE.findall(header.strings["msgstr"])
    )
    return {name.strip(): value.strip() for name, _, value in lines if name.strip()}


def _language_fields(fields: dict[str, str], has_plurals: bool, document: Document) -> dict[str, str]:
    """A catalogue that is for the target language already keeps its own plural forms."""
    is_set = document.check_target(fields.get("Language"))
    changes = {"Language": document.target.replace("-", "_")} if document.target and not is_set else {}
    stated = fields.get("Plural-Forms", "")
    if (has_plurals or stated) and (changes or not PLURAL_FORMS.search(stated)):
        try:
            rule = get_plural(changes.get("Language") or fields.get("Language") or "en").plural_forms
        except ValueError, UnknownLocaleError:
            rule = get_plural("en").plural_forms
        changes["Plural-Forms"] = rule
    return changes


def _plural_forms(rule: str, document: Document) -> list[list[int]]:
    """The numbers that each form is for, as far as 200."""
    count, expression = PLURAL_FORMS.search(rule).groups()  # type: ignore[union-attr]
    try:
        if not 0 < int(count) <= MAX_PLURAL_FORMS:
            raise ValueError(f"it asks for {count} plural forms")
        form_for = gettext.c2py(expression.strip())
        return [[number for number in range(200) if form_for(number) == form] for form in range(int(count))]
    except (ValueError, ZeroDivisionError) as error:
        raise document.invalid("PO", error) from error


def _originals(entry: Entry, forms: list[list[int]]) -> dict[str, str]:
    """What each msgstr translates. In Russian, "One file" cannot serve the form that is also for 21."""
    one, several = entry.strings["msgid"], entry.strings.get("msgid_plural")
    if several is None:
        return {"msgstr": one}
    shows_its_count = len(find_protected(one)) >= len(find_protected(several))
    return {
        f"msgstr[{form}]": one
        if numbers == [1] or (1 in numbers and 2 not in numbers and shows_its_count)
        else several
        for form, numbers in enumerate(forms)
    }


def _segment(escaped: str) -> Segment:
    segment, text = Segment(), ""
    for place, part in enumerate(ESCAPE.split(escaped)):
        if place % 2 and part not in UNESCAPED:
            segment.add_text(text)
            segment.add(Role.POINT, part)
            text = ""
        else:
            text += UNESCAPED[part] if place % 2 else part
    segment.add_text(text)
    return segment


def _escaped(original: str, pieces: list[Piece] | None, entry: Entry) -> str:
    if pieces is None:
        return original
    text = written(pieces, lambda text: text.translate(str.maketrans(ESCAPES)))
    if any(re.fullmatch("(c|objc|php|python|perl)-format", flag) for flag in entry.flags):
        # The model may have written "50%", which printf would take for a placeholder.
        kept = [range(span.start, span.end) for span in find_protected(text)]
        if text.count("%") > original.count("%"):
            text = re.sub("%", lambda sign: "%" * (2 - any(sign.start() in own for own in kept)), text)
    return text
