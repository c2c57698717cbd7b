"""What every request passes first: who may ask, how much, and whether its client is still there."""

import asyncio
import ipaddress
import logging
import socket
import threading
import traceback
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vanilla_transformer.serving.lanes import Abandoned, has_left

logger = logging.getLogger(__name__)

MB = 1_000_000
MAX_BODY_BYTES, MAX_UPLOAD_BYTES = 1 * MB, 10 * MB
MAX_REQUESTS = 256  # under way at once
MAX_HELD_BYTES, SMALL_BODY_BYTES = 40 * MB, 20_000  # a small body is let in however many large ones are held
BODY_SECONDS = 60


def refusal(status: int, message: str) -> JSONResponse:
    message = message.encode(errors="replace").decode()  # it may quote a request
    return JSONResponse({"error": message}, status, {"Retry-After": "1"} if status in (429, 503) else None)


class Load:
    """The work that has been accepted."""

    def __init__(self) -> None:
        self.requests = self.held_bytes = 0
        self.is_closing = False


class Gate:
    def __init__(
        self, app: ASGIApp, load: Load, origins: Collection[str], hosts: Collection[str], has_key: bool
    ) -> None:
        self.app, self.load, self.origins, self.has_key = app, load, origins, has_key
        self.public_hosts = {host.lower() for host in hosts}
        self.own_hosts = {"localhost", socket.gethostname().lower(), *self.public_hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            headers = Headers(scope=scope)
            self._check_site(headers)
            if self.load.is_closing and not scope["path"].startswith("/download_file/"):
                raise HTTPException(503, "The server is shutting down.")
            if scope["method"] == "POST":
                await self._admit(scope, headers, receive, send)
            else:
                await self.app(scope, receive, send)
        except HTTPException as error:
            await refusal(error.status_code, error.detail)(scope, receive, send)
        except Abandoned:
            await refusal(400, "The client has left.")(scope, receive, send)
        except Exception as error:  # its message may hold a user's text, so only the place is logged
            logger.error(f"{''.join(traceback.format_tb(error.__traceback__))}{type(error).__name__}")
            await refusal(500, "The server failed on this request.")(scope, receive, send)

    def _check_site(self, headers: Headers) -> None:
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
        # Another site can point its own name at this address, and so pass for this server's page.
        name = _host_name("//" + host)
        if not (self.has_key or name in self.own_hosts or _is_an_address(name)):
            raise HTTPException(403, f"This server is not called {name}: start it with --allow-host.")
        if origin is None or origin in self.origins or "*" in self.origins:
            return
        if origin.partition("://")[2] != host and _host_name(origin) not in self.public_hosts:
            raise HTTPException(403, f"Pages of {origin} may not use this server: see --allow-origin.")

    async def _admit(self, scope: Scope, headers: Headers, receive: Receive, send: Send) -> None:
        load, limit = self.load, MAX_UPLOAD_BYTES if scope["path"] == "/translate_file" else MAX_BODY_BYTES
        if load.requests >= MAX_REQUESTS:
            raise HTTPException(429, f"Slowdown: {MAX_REQUESTS} requests are under way, which is the limit.")
        body = bytearray()
        load.requests += 1
        try:
            self._check_size(int(headers.get("content-length", 0)), 0, limit)
            await self._read(receive, body, limit)
            await self._pass_on(scope, bytes(body), receive, send)
        finally:
            load.requests -= 1
            load.held_bytes -= len(body)

    def _check_size(self, size: int, held: int, limit: int) -> None:
        if size > limit:
            raise HTTPException(413, f"The request is over the limit of {limit // MB} MB: divide it.")
        if size > SMALL_BODY_BYTES and self.load.held_bytes - held + size > MAX_HELD_BYTES:
            raise HTTPException(429, f"Slowdown: the requests under way may hold {MAX_HELD_BYTES // MB} MB.")

    async def _read(self, receive: Receive, body: bytearray, limit: int) -> None:
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while (message := await receive())["type"] == "http.request":
                    body += message.get("body", b"")
                    self.load.held_bytes += len(message.get("body", b""))
                    self._check_size(len(body), len(body), limit)
                    if not message.get("more_body"):
                        return
        except TimeoutError:
            raise HTTPException(408, f"The request did not arrive within {BODY_SECONDS} seconds.") from None
        raise Abandoned

    async def _pass_on(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        async def again() -> Message:
            return {"type": "http.request", "body": body}

        async def watch() -> None:
            await receive()  # after the body, only the client's leaving can come
            event.set()

        has_left.set(event := threading.Event())
        watching = asyncio.create_task(watch())
        try:
            await self.app(scope, again, send)
        finally:
            watching.cancel()


def _host_name(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_an_address(name: str) -> bool:
    try:
        return bool(ipaddress.ip_address(name))
    except ValueError:
        return False
