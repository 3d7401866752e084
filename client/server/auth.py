"""Who may come in. Without a key, only this machine's programs, and no page from the web."""

import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from deltafin.client.server.errors import ApiError
from deltafin.client.server.streaming import error_response

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::[0-9]*)?", re.ASCII)
_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://(.*)")


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return f".{name}".lower().removesuffix(".").endswith(".localhost")


def refusal(headers: Headers, path: str, key: str | None) -> ApiError | None:
    if key is not None:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(given.strip().encode(), key.encode())
        if path == "/health" or (is_right and scheme.lower() == "bearer"):
            return None
        message = "The API key is missing or wrong: send the server's as a Bearer token."
        return ApiError(message, None, "invalid_api_key", 401, {"WWW-Authenticate": "Bearer"})
    remedy = "use localhost, or give the server an API key."
    # A page can point its own name at 127.0.0.1, or simply post to it.
    if not _names_loopback(headers.get("host", "")):
        return ApiError(f"The Host header names another machine: {remedy}", None, "bad_host", 403)
    if (origin := headers.get("origin")) is not None and not _is_local(origin):
        return ApiError(f"The request comes from a web page: {remedy}", None, "bad_origin", 403)
    return None


class Authorizer:
    def __init__(self, app: ASGIApp, key: str | None) -> None:
        self._app = app
        self._key = key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = scope["type"] == "http" and refusal(Headers(scope=scope), scope["path"], self._key)
        await (error_response(error) if error else self._app)(scope, receive, send)


def _names_loopback(host: str) -> bool:
    found = _HOST.fullmatch(host.lower())
    return bool(found and is_loopback(found[1] or found[2]))


def _is_local(origin: str) -> bool:
    """Desktop programs and extensions have schemes of their own."""
    found = _ORIGIN.fullmatch(origin.lower())
    return bool(found and (found[1] not in ("http", "https") or _names_loopback(found[2])))
