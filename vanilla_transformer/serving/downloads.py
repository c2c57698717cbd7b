"""Translated files, held in memory until they are fetched."""

import asyncio
import secrets
import time

from starlette.exceptions import HTTPException

from vanilla_transformer.serving.fields import Upload
from vanilla_transformer.serving.gate import MB

KEPT_SECONDS, MAX_KEPT_BYTES, MAX_KEPT_FILES = 600, 200 * MB, 1000
AWAITED_SECONDS = 5  # by a server that is shutting down


class Downloads:
    def __init__(self) -> None:
        self._files: dict[str, tuple[Upload, asyncio.TimerHandle]] = {}
        self._latest = 0.0

    def check_room(self) -> None:
        size = sum(len(file.data) for file, _ in self._files.values())
        if size >= MAX_KEPT_BYTES or len(self._files) >= MAX_KEPT_FILES:
            raise HTTPException(429, "Slowdown: too many translated files wait to be downloaded.")

    def add(self, file: Upload) -> str:
        """Gives a name that cannot be guessed, and so needs no API key."""
        token, self._latest = secrets.token_urlsafe(24), time.monotonic()
        self._files[token] = file, asyncio.get_running_loop().call_later(KEPT_SECONDS, self.take, token)
        return token

    def take(self, token: str) -> Upload:
        if token not in self._files:
            minutes = KEPT_SECONDS // 60
            raise HTTPException(
                404, f"There is no such file: each is kept for one download, or {minutes} minutes."
            )
        file, expiry = self._files.pop(token)
        expiry.cancel()
        return file

    @property
    def are_awaited(self) -> bool:
        return bool(self._files) and time.monotonic() < self._latest + AWAITED_SECONDS
