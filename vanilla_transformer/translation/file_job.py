"""Translating a file: a document in its format, and anything else line by line as it arrives."""

import io
import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

from vanilla_transformer.errors import UserError
from vanilla_transformer.text.layout import paragraphs
from vanilla_transformer.translation import doubts, streams
from vanilla_transformer.translation.documents import formats
from vanilla_transformer.translation.reviewing import alternatives, reviews

LONGEST_PARAGRAPH = 10_000  # lines that are held back to be joined


class FileJob:
    def __init__(
        self,
        translator: Any,
        file: streams.File,
        name: str | None,
        encoding: str | None,
        format: str | None,
        n_best: int | None,
        options: dict[str, Any],
    ) -> None:
        self.file, self.encoding, self.n_best = file, encoding, n_best
        self.name = os.fspath(file) if isinstance(file, str | os.PathLike) else name or "the input"
        self.format = formats.choose(self.name, format or ("text" if options.get("raw") else None))
        if self.format and (n_best or options.get("raw")):
            raise UserError(
                f"--{'n-best' if n_best else 'raw'} is for lines of text: leave it out, or add --format text."
            )
        self.translating = translator._translating(options, n_best)
        # Lines are joined here, as each is a text of its own.
        self.joins_lines = self.translating.reading.join_lines
        self.translating.reading = replace(self.translating.reading, join_lines=False)
        self.found = doubts.Doubts("segment" if self.format else "line")
        self.report: IO[str] | None = None
        self.done = 0  # lines, or a document's segments

    def run(
        self, output: streams.File | None, report: streams.File | None, overwrite: bool, progress: bool | None
    ) -> None:
        paths = [
            Path(file).expanduser().resolve()
            for file in (output, report)
            if isinstance(file, str | os.PathLike)
        ]
        if len(set(paths)) < len(paths):
            raise UserError(f"The translation and the report would both go to {report}: name two files.")
        with ExitStack() as stack:
            source = stack.enter_context(streams.open_input(self.file))
            sink = stack.enter_context(streams.open_output(output, source, overwrite))
            self.report = report and stack.enter_context(streams.open_output(report, source, overwrite))  # type: ignore[assignment]
            if progress is None and (source.isatty() or sink.isatty()):
                progress = False  # a bar would cut through the text
            if self.format:
                show = stack.enter_context(streams.progress_bar(progress, None, " segments"))
                self._document(source, sink, show)
            else:
                status = streams.file_status(source)
                total = status and status.st_size or None
                self._lines(source, sink, stack.enter_context(streams.progress_bar(progress, total, "B")))
        self.found.report()

    def _document(self, source: IO[bytes], sink: Any, show: Callable[[int], Any]) -> None:
        def translate(segments: list[str]) -> list[str]:
            translations = []
            for chunk in streams.in_chunks(segments):
                translations += self._translate(chunk, [1] * len(chunk))
                show(self.done)
            return translations

        assert self.format
        facts, tag = self.translating.engine.facts, self.translating.reading.language_tag
        languages = facts.source_language, tag.strip("<> ") if tag else facts.target_language
        data = formats.translate_document(self.format, source, self.name, self.encoding, languages, translate)
        streams.write_bytes(sink, data, is_text=self.format != "docx")

    def _lines(self, source: Any, sink: IO[str], show: Callable[[int], Any]) -> None:
        for texts, line_counts, bytes_read in self._arriving(source):
            _write(sink, self._translate(texts, line_counts))
            sink.flush()
            show(bytes_read)

    def _arriving(self, source: Any) -> Iterator[tuple[list[str], list[int], int]]:
        """Texts, the lines that each has taken, and the bytes read so far."""
        held: list[str] = []  # the last paragraph may go on in the next block
        for lines, bytes_read in streams.checked_lines(source, self.encoding):
            if not self.joins_lines:
                yield lines, [1] * len(lines), bytes_read
                continue
            lines = held + lines
            found = list(paragraphs(lines))
            last, line_count = found[-1]
            held = lines[-found.pop()[1] :] if last.strip() and line_count < LONGEST_PARAGRAPH else []
            yield [text for text, _ in found], [count for _, count in found], bytes_read
        for text, count in paragraphs(held):
            yield [text], [count], bytes_read

    def _translate(self, sources: list[str], line_counts: list[int]) -> list[str]:
        engine, unit = self.translating.engine, self.found.unit
        *numbers, following = accumulate(line_counts, initial=self.done + 1)
        texts, self.done = self.translating.texts(sources, self.done + 1), following - 1
        for number, text in zip(numbers, texts, strict=True):
            self.found.note(text.flags, number)
        if self.report:
            found = zip(numbers, reviews(engine, self.translating.codec, sources, texts), strict=True)
            _write(self.report, [_json_line({unit: number, **review._asdict()}) for number, review in found])
        if not self.n_best:
            return [text.translation() for text in texts]
        lists = (
            [{"text": one.text, "score": one.score} for one in own]
            for own in alternatives(engine, texts, True)
        )
        return [
            _json_line({unit: number, "source": source, "translations": translations})
            for number, source, translations in zip(numbers, sources, lists, strict=True)
        ]


def _write(sink: Any, lines: list[str]) -> None:
    text = "".join(line + "\n" for line in lines)
    sink.write(text.encode() if isinstance(sink, io.BufferedIOBase | io.RawIOBase) else text)


def _json_line(record: dict[str, Any]) -> str:
    """Some readers end a line at these three characters, which JSON allows as they are."""
    text = json.dumps(record, ensure_ascii=False)
    return text.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)})
