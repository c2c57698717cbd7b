"""From the options to a running server."""

import ipaddress
import logging
import os
import socket
import sys
from collections.abc import Sequence
from typing import Any

from vanilla_transformer.errors import UserError
from vanilla_transformer.serving.language_pairs import Pairs
from vanilla_transformer.translation import doubts

KEY_VARIABLE = "VANILLA_TRANSFORMER_API_KEY"


def serve(
    checkpoints: Sequence[str | os.PathLike[str]] | str | os.PathLike[str],
    host: str = "127.0.0.1",
    port: int = 5000,
    api_key: str | None = None,
    no_api_key: bool = False,
    allow_origin: Sequence[str] = (),
    allow_host: Sequence[str] = (),
    precision: str | None = None,
    device: Any = None,
    **options: Any,
) -> None:
    """Answer requests until SIGTERM or Ctrl+C. `options` are `Translator.translate`'s."""
    try:
        from vanilla_transformer.serving.api import Api
        from vanilla_transformer.serving.server import Server
    except ModuleNotFoundError as error:
        raise UserError(
            f"Serving needs {error.name}: run `pip install 'vanilla-transformer[serve]'`."
        ) from error
    api_key = os.environ.get(KEY_VARIABLE) if api_key is None else api_key
    if api_key is not None and not api_key.strip():
        raise UserError("The API key is empty: give a long random text.")
    with _bound(host, port, is_guarded=bool(api_key or no_api_key)) as listener:
        checkpoints = [checkpoints] if isinstance(checkpoints, str | os.PathLike) else checkpoints
        pairs = Pairs(checkpoints, {"precision": precision, "device": device}, **options)
        api = Api(pairs, api_key, [origin.rstrip("/") for origin in allow_origin], allow_host)
        doubts.logger.setLevel(logging.ERROR)  # they are about clients' texts
        listener.listen(2048)
        address, port = listener.getsockname()[:2]
        offered = ", ".join(" to ".join(codes) for codes in pairs.by_languages)
        url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        print(f"Serving {offered} at {url}", file=sys.stderr, flush=True)
        Server(api).run([listener])


def _bound(host: str, port: int, is_guarded: bool) -> socket.socket:
    """Before any model is loaded, so that a mistake shows at once."""
    if not 0 <= port < 2**16:
        raise UserError(f"There is no port {port}: give one from 0 to 65535.")
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        if not (is_guarded or ipaddress.ip_address(address[0]).is_loopback):
            raise UserError(
                f"Other machines can reach {address[0]}: add --api-key KEY, or --no-api-key to let anyone in."
            )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"Cannot listen on {host}:{port} ({error}): give another --host or --port."
        ) from error
    return listener
