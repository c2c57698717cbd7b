"""JSON: its string values are translated in place, so keys, numbers and layout stay to the byte."""

import json
import re
from collections.abc import Iterator

from vanilla_transformer.translation.documents.document import Document, edited

TOKEN = re.compile(r'("(?:[^"\\]|\\.)*+")(\s*:)?|[{}\[\]]')
# Values that a program reads: a key, a colour, a file's name, a language's tag.
IDENTIFIER = re.compile(
    r"#?[\w-]*(?:[a-z\d][_./][a-zA-Z\d]|[A-Z]_[A-Z]|^[a-z]+[A-Z])[\w./-]*|#[\da-fA-F]{3,8}|[a-z]{2}-[A-Z]{2}|true|false|null"
)


def translated(document: Document) -> bytes:
    text = document.text()
    try:
        json.loads(text, parse_int=str, parse_float=str)
    except (ValueError, RecursionError) as error:
        raise document.invalid("JSON", error) from error
    values = {place: value for place, value in _values(text) if _is_prose(value)}
    translations = document.translate(list(values.values()))
    edits = [
        (*place, json.dumps(translation, ensure_ascii=False))
        for (place, value), translation in zip(values.items(), translations, strict=True)
        if translation != value
    ]
    return document.as_bytes(edited(text, edits))


def _is_prose(value: str) -> bool:
    return len(value) > 200 or not IDENTIFIER.fullmatch(value)


def _values(text: str) -> Iterator[tuple[tuple[int, int], str]]:
    """Not those under a key that starts with @ or $, where ARB and JSON Schema keep their own data."""
    keys = [""]  # the present one at each depth
    for token in TOKEN.finditer(text):
        if token[2]:
            keys[-1] = token[1][1:-1]
        elif not token[1]:
            keys = [*keys, ""] if token[0] in "{[" else keys[:-1]
        elif not any(key.startswith(("@", "$")) for key in keys):
            yield token.span(1), json.loads(token[1])
