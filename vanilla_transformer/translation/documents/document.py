"""What every adapter is given: a file's content, the languages, and a way to translate its segments."""

import codecs
import io
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from vanilla_transformer.errors import UserError
from vanilla_transformer.text.languages import parse_language
from vanilla_transformer.text.lines import BLOCK_BYTES, arriving_text
from vanilla_transformer.translation.documents.segment import Piece, Segment

Translate = Callable[[list[str]], list[str]]
Edit = tuple[int, int, str]  # a stretch of a text, and what takes its place


@dataclass
class Document:
    data: bytes
    name: str
    encoding: str | None
    source: str | None
    target: str | None
    translate: Translate

    def __post_init__(self) -> None:
        """A model's languages may be only the names of columns."""
        parsed = [name and parse_language(name) for name in (self.source, self.target)]
        self.source, self.target = (
            "-".join(filter(None, found[:3])) if found and found[0] != "mul" else None for found in parsed
        )
        self._line_ending, self._mark = "\n", ""

    def text(self, declaration: re.Pattern[bytes] | None = None) -> str:
        """With line feeds. If the file names its encoding in the `declaration`, that becomes UTF-8."""
        from vanilla_transformer.data.readers.containers import declared_in

        declared = declaration and declared_in(self.data[:BLOCK_BYTES], declaration)
        blocks = arriving_text(io.BytesIO(self.data), self.encoding, self.name, declared)
        text = "".join(block for block, _ in blocks)
        if self.data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            self._mark, text = "\ufeff", text.removeprefix("\ufeff")
        endings = {
            "\r\n": text.count("\r\n"),
            "\n": text.count("\n") - text.count("\r\n"),
            "\r": "\n" not in text and "\r" in text,
        }
        self._line_ending = max(endings, key=lambda ending: (endings[ending], ending == "\n"))
        text = text.replace("\r\n", "\n").replace(self._line_ending, "\n")
        found = declaration and re.search(declaration.pattern.decode(), text[:BLOCK_BYTES], declaration.flags)
        if found and found[1].lower().replace("-", "") != "utf8":
            return edited(text, [(found.start(1), found.end(1), "UTF-8")])
        return text

    def as_bytes(self, text: str, with_mark: bool = True) -> bytes:
        """With the line endings and the byte-order mark that the file had."""
        return (self._mark * with_mark + text.replace("\n", self._line_ending)).encode()

    def translations(self, segments: Sequence[Segment]) -> list[list[Piece] | None]:
        """None for a segment that stays as it is."""
        sources = [segment.source() for segment in segments]
        return [
            None if translation == source else segment.pieces_of(translation)
            for segment, source, translation in zip(segments, sources, self.translate(sources), strict=True)
        ]

    def check_target(self, stated: str | None) -> bool:
        """Whether the file is for the model's language already. It may still name that of its source."""
        language = stated and parse_language(stated)
        if not language or not self.target:
            return bool(language)
        code = {"no": "nb"}.get(language.code, language.code)
        source, target = (
            {"no": "nb"}.get(own := name.partition("-")[0], own) for name in (self.source or "", self.target)
        )
        if code not in (source, target):
            raise UserError(
                f"{self.name} is to be in {stated}, and this model translates into {self.target}: "
                "use another model, or change the language in the file."
            )
        return code == target

    def invalid(self, kind: str, cause: Any) -> UserError:
        return UserError(f"{self.name} is not valid {kind} ({cause}): repair it, or add --format text.")


def edited(text: str, edits: Iterable[Edit]) -> str:
    pieces: list[str] = []
    done = 0
    for start, end, replacement in sorted(edits):
        pieces += text[done:start], replacement
        done = end
    return "".join(pieces) + text[done:]
