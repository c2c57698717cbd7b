"""The addresses that the server answers at."""

import asyncio
import contextvars
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from typing import Any
from urllib.parse import quote

from fastapi import FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse, JSONResponse, Response
from starlette.exceptions import HTTPException

from vanilla_transformer.errors import UserError
from vanilla_transformer.serving import answers
from vanilla_transformer.serving.downloads import Downloads
from vanilla_transformer.serving.fields import Fields
from vanilla_transformer.serving.gate import MAX_REQUESTS, Gate, Load, refusal
from vanilla_transformer.serving.language_pairs import Pairs

PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
PRIVATE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
PAGE_POLICY = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
REPORT_POLICY = (
    "sandbox allow-scripts; default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "img-src data:"
)


class Api:
    def __init__(
        self, pairs: Pairs, api_key: str | None = None, origins: Sequence[str] = (), hosts: Sequence[str] = ()
    ) -> None:
        self.pairs, self.api_key, self.load, self.downloads = pairs, api_key, Load(), Downloads()
        self._threads = ThreadPoolExecutor(MAX_REQUESTS, "request")
        # The generated docs load scripts from the network, and telemetry could record a request's address.
        telemetry: Any = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)
        self.app = app = FastAPI(openapi_url=None, telemetry=telemetry)
        for endpoint in (self.translate, self.detect, self.translate_file, self.review, self.inspect):
            app.add_route(f"/{endpoint.__name__}", endpoint, ["POST"])
        app.add_route("/languages", self.languages, ["GET", "POST"])
        app.add_route("/health", self.health)
        app.add_route("/frontend/settings", self.settings)
        app.add_route("/download_file/{token}", self.download_file)
        for path in PAGE_FILES:
            app.add_route(path, self.page)
        for kind in (UserError, HTTPException):
            app.add_exception_handler(kind, _refused)
        app.add_middleware(Gate, self.load, origins, hosts, bool(api_key))
        if origins:
            app.add_middleware(CORSMiddleware, origins, ["GET", "POST"])

    async def translate(self, request: Request) -> Response:
        return JSONResponse(await self._answer(answers.translate, request))

    async def detect(self, request: Request) -> Response:
        return JSONResponse(await self._answer(answers.detect, request))

    async def review(self, request: Request) -> Response:
        return JSONResponse(await self._answer(answers.review, request))

    async def inspect(self, request: Request) -> Response:
        page = await self._answer(answers.inspect, request)
        return HTMLResponse(page, headers=PRIVATE | {"Content-Security-Policy": REPORT_POLICY})

    async def translate_file(self, request: Request) -> Response:
        self.downloads.check_room()
        token = self.downloads.add(await self._answer(answers.translate_file, request))
        return JSONResponse({"translatedFileUrl": str(request.url_for("download_file", token=token))})

    async def download_file(self, request: Request) -> Response:
        if request.method == "HEAD":  # it would use up the one download
            raise HTTPException(405)
        name, data = self.downloads.take(request.path_params["token"])
        headers = PRIVATE | {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}"}
        return Response(data, headers=headers, media_type="application/octet-stream")

    async def languages(self, request: Request) -> Response:
        return JSONResponse(self.pairs.described())

    async def health(self, request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def settings(self, request: Request) -> Response:
        named = {one["code"]: {"code": one["code"], "name": one["name"]} for one in self.pairs.described()}
        source, target = next(iter(self.pairs.by_languages))
        return JSONResponse(
            {
                "charLimit": -1,
                "frontendTimeout": 150,
                "apiKeys": bool(self.api_key),
                "keyRequired": bool(self.api_key),
                "suggestions": False,
                "filesTranslation": True,
                "supportedFilesFormat": answers.FILE_ENDINGS,
                "language": {"source": named[source], "target": named[target]},
            }
        )

    async def page(self, request: Request) -> Response:
        name, kind = PAGE_FILES[request.scope["path"]]
        content = (files(__package__) / "page" / name).read_bytes()
        return Response(content, headers=PRIVATE | {"Content-Security-Policy": PAGE_POLICY}, media_type=kind)

    async def _answer(self, answer: Callable[[Pairs, Fields], Any], request: Request) -> Any:
        fields = await Fields.of(request)
        fields.check_key(self.api_key)
        run = contextvars.copy_context().run
        return await asyncio.get_running_loop().run_in_executor(
            self._threads, run, answer, self.pairs, fields
        )


async def _refused(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return refusal(error.status_code, error.detail)
    # A client cannot give the command's options.
    message = re.sub(r", or (give|add) (the right )?--.*", ".", str(error))
    return refusal(400, message.replace("give --encoding", "save it as UTF-8"))
