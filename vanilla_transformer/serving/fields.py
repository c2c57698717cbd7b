"""A request's parameters, from JSON, a form or the address, checked as LibreTranslate checks them."""

import json
import secrets
from typing import Any, NamedTuple, Self
from urllib.parse import parse_qsl

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from vanilla_transformer.errors import UserError
from vanilla_transformer.serving.gate import MAX_UPLOAD_BYTES

MAX_ALTERNATIVES, MAX_FIELDS, LONGEST_NAME = 10, 100, 64


class Upload(NamedTuple):
    name: str
    data: bytes


class InMemoryParser(MultiPartParser):
    spool_max_size = MAX_UPLOAD_BYTES  # or a larger upload would go to the disk


class Fields:
    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    @classmethod
    async def of(cls, request: Request) -> Self:
        kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        try:
            if kind.endswith(("/json", "+json")):
                values = json.loads(await request.body())
            elif kind == "multipart/form-data":
                values = await _multipart(request)
            else:
                values = _form(await request.body())
            return cls(_form(request.scope["query_string"]) | values)
        except (ValueError, TypeError, LookupError, RecursionError, MultiPartException) as error:
            raise UserError("Invalid request: send a JSON object or a form, in UTF-8") from error

    def check_key(self, key: str | None) -> None:
        given = self.values.get("api_key")
        if key and not given:
            raise UserError("Please contact the server operator to get an API key")
        if key and not secrets.compare_digest(str(given).encode(errors="replace"), key.encode()):
            raise HTTPException(403, "Invalid API key")

    def texts(self) -> list[str]:
        given = self._required("q")
        texts = given if isinstance(given, list) else [given]
        if not all(isinstance(text, str) for text in texts):
            raise UserError("Invalid request: q must be a text or a list of texts")
        try:
            "".join(texts).encode()
        except UnicodeEncodeError as error:
            raise UserError("Invalid request: q is not valid Unicode") from error
        return texts

    @property
    def is_a_list(self) -> bool:
        return isinstance(self.values.get("q"), list)

    def language(self, name: str) -> str:
        code = self._required(name)
        if not isinstance(code, str) or len(code) > LONGEST_NAME or not code.isprintable():
            raise UserError(f"Invalid request: {name} must be a language code")
        return code

    def is_html(self) -> bool:
        format = self.values.get("format") or "text"
        if format not in ("text", "html"):
            raise UserError(f"{str(format)[:LONGEST_NAME]} format is not supported")
        return format == "html"

    def alternatives(self) -> int:
        try:
            count = max(0, int(self.values.get("alternatives") or 0))
        except (ValueError, TypeError, OverflowError) as error:
            raise UserError("Invalid request: alternatives parameter is not a number") from error
        if count > MAX_ALTERNATIVES:
            raise UserError(f"Invalid request: alternatives parameter must be <= {MAX_ALTERNATIVES}")
        return count

    def upload(self) -> Upload:
        if not isinstance(upload := self._required("file"), Upload) or not upload.name:
            raise UserError("Invalid request: file must be an uploaded file with a name")
        return upload

    def _required(self, name: str) -> Any:
        if not self.values.get(name):
            raise UserError(f"Invalid request: missing {name} parameter")
        return self.values[name]


def _form(data: bytes) -> dict[str, Any]:
    """Browsers send a form's line ends as CR LF."""
    fields = parse_qsl(data.decode(), errors="strict", max_num_fields=MAX_FIELDS)
    return {name: value.replace("\r\n", "\n") for name, value in fields}


async def _multipart(request: Request) -> dict[str, Any]:
    parser = InMemoryParser(request.headers, request.stream(), max_files=1, max_fields=MAX_FIELDS)
    values: dict[str, Any] = {}
    for name, value in (await parser.parse()).items():
        if isinstance(value, UploadFile):
            own_name = (value.filename or "").replace("\\", "/").rpartition("/")[2]
            values[name] = Upload("".join(filter(str.isprintable, own_name))[-200:], await value.read())
            await value.close()
        else:
            values[name] = value.replace("\r\n", "\n")
    return values
