"""Which adapter a file needs. Adapters are imported on use."""

from importlib import import_module
from pathlib import PurePath
from typing import IO

from vanilla_transformer.errors import UserError
from vanilla_transformer.translation.documents.document import Document, Translate

MAX_DOCUMENT_BYTES = 100_000_000
ADAPTERS = {  # by format: its module, and its endings
    "po": ("gettext_po", ".po .pot"),
    "xliff": ("xliff", ".xliff .xlf .sdlxliff .mqxliff .mxliff"),
    "srt": ("subtitles", ".srt"),
    "vtt": ("subtitles", ".vtt"),
    "html": ("html_pages", ".html .htm .xhtml"),
    "markdown": ("markdown_pages", ".md .markdown"),
    "json": ("json_strings", ".json .arb"),
    "android": ("android", ".xml"),
    "docx": ("word", ".docx"),
}
ENDINGS = {ending: name for name, (_, endings) in ADAPTERS.items() for ending in endings.split()}
# Line by line, their syntax would be translated as prose.
LACKING = set(
    ".adoc .ass .csv .doc .docm .epub .ftl .gz .idml .ini .ipynb .json5 .jsonl .mdx .mo .ndjson .odp "
    ".ods .odt .pages .parquet .pdf .plist .ppt .pptx .properties .resw .resx .rst .rtf .sbv .ssa "
    ".strings .stringsdict .sub .svg .tbx .tex .tmx .toml .ts .ttml .xcstrings .xls .xlsx .xz .yaml "
    ".yml .zip".split()
)


def choose(name: str, format: str | None) -> str | None:
    """None for plain text."""
    ending = PurePath(name).suffix.lower() if format is None else "." + format.lower().lstrip(".")
    if found := ENDINGS.get(ending) or (ending[1:] if format and ending[1:] in ADAPTERS else None):
        return found
    known = ", ".join(ADAPTERS)
    if format is None and ending in LACKING:
        raise UserError(
            f"{name} is a {ending[1:].upper()} file, which cannot be translated: convert it to one of "
            f"{known}, or add --format text to take each line as prose."
        )
    if format is not None and ending not in (".text", ".txt"):
        raise UserError(f"There is no format {format!r}: choose one of text, {known}.")
    return None


def translate_document(
    format: str,
    stream: IO[bytes],
    name: str,
    encoding: str | None,
    languages: tuple[str | None, str | None],
    translate: Translate,
) -> bytes:
    data = stream.read(MAX_DOCUMENT_BYTES + 1)
    if len(data) > MAX_DOCUMENT_BYTES:
        raise UserError(
            f"{name} is over the limit of {MAX_DOCUMENT_BYTES // 10**6} MB for a document: divide it."
        )
    try:
        adapter = import_module(f".{ADAPTERS[format][0]}", __package__)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This format needs {error.name}: run `pip install 'vanilla-transformer[documents]'`."
        ) from error
    return adapter.translated(Document(data, name, encoding, *languages, translate))
