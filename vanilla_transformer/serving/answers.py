"""What each request is answered with. These run in the request's own thread."""

import functools
import io
import os
import threading
import zipfile
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from starlette.exceptions import HTTPException

from vanilla_transformer.errors import UserError
from vanilla_transformer.serving.fields import Fields, Upload
from vanilla_transformer.serving.gate import MB
from vanilla_transformer.serving.lanes import Abandoned, has_left
from vanilla_transformer.serving.language_pairs import AUTO, LONGEST_READ, Detected, Pair, Pairs
from vanilla_transformer.translation.documents import formats

MAX_UNPACKED_BYTES = 50 * MB
FILE_ENDINGS = [".txt", *formats.ENDINGS]
LONGEST_WITH_ALTERNATIVES = 300  # characters, on the page

_inspecting = threading.Lock()


def translate(pairs: Pairs, fields: Fields) -> dict[str, Any]:
    texts, is_html, count = fields.texts(), fields.is_html(), fields.alternatives()
    is_markup_to_detect = is_html and fields.language("source") == AUTO
    words = _beginning("q", "\n".join(texts).encode(), "html", "utf-8") if is_markup_to_detect else texts
    pair, detected = _pair(pairs, fields, words)
    if pair is None:
        translations = texts
    elif is_html:
        translations = [
            _file(pair, text.encode(), name="q", format="html", encoding="utf-8").decode() for text in texts
        ]
    else:
        translations = pair.translator.translate(texts, report_cut=False, **pair.options)
    answer: dict[str, list] = {"translatedText": translations}
    if detected:
        answer["detectedLanguage"] = [detected._asdict()] * len(texts)
    if count:
        answer["alternatives"] = (
            _alternatives(pair, texts, translations, count) if pair and not is_html else [[] for _ in texts]
        )
    return answer if fields.is_a_list else {name: values[0] for name, values in answer.items()}


def detect(pairs: Pairs, fields: Fields) -> list[dict[str, Any]]:
    return [found._asdict() for found in pairs.detect(" ".join(fields.texts()))]


def review(pairs: Pairs, fields: Fields) -> dict[str, Any]:
    """For the page: one text's `Review`, and alternatives if it is short."""
    text, count = "\n".join(fields.texts()), fields.alternatives()
    pair = _model_for(pairs, fields, text)
    (found,) = pair.translator.review([text], **pair.options)
    is_short = count and len(text) <= LONGEST_WITH_ALTERNATIVES
    others = _alternatives(pair, [text], [found.translation], count)[0] if is_short else []
    return found._asdict() | {"alternatives": others}


def inspect(pairs: Pairs, fields: Fields) -> str:
    """One at a time, on a copy of the model, so that translations are not disturbed."""
    from vanilla_transformer.plots.report import build_report

    sentence = " ".join(fields.texts())
    pair = _model_for(pairs, fields, sentence)
    tag = pair.translator._translating(pair.options).reading.language_tag
    with _inspecting:
        if has_left.get().is_set():  # while it waited for its turn
            raise Abandoned
        return build_report(
            *_plain_model(os.fspath(pair.checkpoint)), f"{tag} {sentence}" if tag else sentence
        ).html


def translate_file(pairs: Pairs, fields: Fields) -> Upload:
    name, data = fields.upload()
    if (ending := PurePath(name).suffix.lower()) not in FILE_ENDINGS:
        raise UserError(f"Invalid request: file format not supported. Use {', '.join(FILE_ENDINGS)}.")
    format = formats.ENDINGS.get(ending, "text")
    if format == "docx":
        _check_unpacked_size(data)
    pair, _ = _pair(
        pairs, fields, _beginning(name, data, format) if fields.language("source") == AUTO else []
    )
    if pair is None:
        return Upload(name, data)
    return Upload(f"{PurePath(name).stem}.{pair.target}{ending}", _file(pair, data, name=name))


def _pair(pairs: Pairs, fields: Fields, texts: list[str]) -> tuple[Pair | None, Detected | None]:
    source, target = fields.language("source"), fields.language("target")
    detected = pairs.source_of(" ".join(texts)[:LONGEST_READ], target) if source == AUTO else None
    return pairs.find(detected.language if detected else source, target), detected


def _model_for(pairs: Pairs, fields: Fields, text: str) -> Pair:
    if (pair := _pair(pairs, fields, [text])[0]) is None:
        raise UserError("The text is in the target language already.")
    return pair


def _alternatives(pair: Pair, texts: list[str], translations: list[str], count: int) -> list[list[str]]:
    """From a search of their own, as a wider beam could change the translation."""
    beams = pair.options.get("num_beams") or pair.translator.engine.settings["num_beams"] or 1
    options: dict[str, Any] = pair.options | {"num_beams": max(beams, count + 1), "split_sentences": True}
    lists = pair.translator.n_best(texts, options["num_beams"], log_probs=False, **options)
    return [
        list(dict.fromkeys(other.text for other in others if other.text != best))[:count]
        for best, others in zip(translations, lists, strict=True)
    ]


def _file(pair: Pair, data: bytes, **reading: str) -> bytes:
    output = io.BytesIO()
    options: dict[str, Any] = pair.options | reading | {"progress": False}
    pair.translator.translate_file(io.BytesIO(data), output, **options)
    return output.getvalue()


def _beginning(name: str, data: bytes, format: str, encoding: str | None = None) -> list[str]:
    """A file's first texts, without its markup."""
    from vanilla_transformer.translation.documents.document import Document

    seen: list[str] = []

    def note(segments: list[str]) -> list[str]:
        seen.extend(
            text.encode(errors="replace").decode() for text in segments
        )  # JSON may hold half an emoji
        return segments

    if format == "text":
        return [Document(data, name, encoding, None, None, note).text()[:LONGEST_READ]]
    formats.translate_document(format, io.BytesIO(data), name, encoding, (None, None), note)
    return seen[:LONGEST_READ]


def _check_unpacked_size(data: bytes) -> None:
    with suppress(zipfile.BadZipFile, ValueError, NotImplementedError):  # the reader names what is wrong
        if sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist()) > MAX_UNPACKED_BYTES:
            raise HTTPException(413, f"The file unpacks to over the limit of {MAX_UNPACKED_BYTES // MB} MB.")


@functools.lru_cache(maxsize=1)
def _plain_model(checkpoint: str) -> tuple[Any, Any]:
    from vanilla_transformer.checkpoints.loading import load_checkpoint

    return load_checkpoint(checkpoint)
