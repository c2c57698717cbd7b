"""uvicorn, set to log no text and to finish its work before it stops."""

import signal
import socket
import threading

import uvicorn

from vanilla_transformer.serving.api import Api

LAST_ANSWERS_SECONDS = 30  # for clients to read them, once all work is done


class Server(uvicorn.Server):
    """When told to stop, it refuses new work, but listens on until accepted files have been fetched."""

    def __init__(self, api: Api) -> None:
        # The access log would show the text of a request that has it in the address.
        config = uvicorn.Config(
            api.app,
            access_log=False,
            log_level="error",
            lifespan="off",
            ws="none",
            server_header=False,
            timeout_graceful_shutdown=LAST_ANSWERS_SECONDS,
        )
        super().__init__(config)
        self.api = api

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        if threading.current_thread() is not threading.main_thread():
            return super().run(sockets)
        before = signal.signal(signal.SIGTERM, self.handle_exit)  # uvicorn raises it again when it is done
        try:
            return super().run(sockets)
        finally:
            signal.signal(signal.SIGTERM, before)

    async def on_tick(self, counter: int) -> bool:
        load = self.api.load
        load.is_closing = await super().on_tick(counter)
        if self.force_exit:  # a second Ctrl+C: each request's work ends as if its client had left
            for connection in list(self.server_state.connections):
                connection.transport.abort()
        return (
            load.is_closing and not load.requests and (self.force_exit or not self.api.downloads.are_awaited)
        )
