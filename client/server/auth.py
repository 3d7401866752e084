"""Who may come in. Without a key, only this machine's programs, and no page from the web."""

import hmac
import re
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from deltafin.client.control.lan import is_loopback
from deltafin.client.server.dialect import Dialect
from deltafin.client.server.errors import ApiError
from deltafin.client.server.reports import OUTCOME

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::[0-9]*)?", re.ASCII)
_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://(.*)")


def refusal(headers: Headers, path: str, key: str | None, dialect: Dialect) -> ApiError | None:
    if key is not None:
        is_right = hmac.compare_digest(dialect.key_of(headers).encode(), key.encode())
        return None if path == "/health" or is_right else dialect.wrong_key()
    remedy = "use localhost, or give the server an API key."
    # A page can point its own name at 127.0.0.1, or simply post to it.
    if not _names_loopback(headers.get("host", "")):
        return ApiError(f"The Host header names another machine: {remedy}", None, "bad_host", 403)
    if (origin := headers.get("origin")) is not None and not _is_local(origin):
        return ApiError(f"The request comes from a web page: {remedy}", None, "bad_origin", 403)
    return None


class Authorizer:
    def __init__(
        self, app: ASGIApp, key: str | None, dialect_of: Callable[[Scope], Dialect]
    ) -> None:
        self._app, self._key, self._dialect_of = app, key, dialect_of

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            dialect = self._dialect_of(scope)
            if error := refusal(Headers(scope=scope), scope["path"], self._key, dialect):
                scope[OUTCOME] = str(error)
                app = dialect.error_response(error)
        await app(scope, receive, send)


def _names_loopback(host: str) -> bool:
    found = _HOST.fullmatch(host.lower())
    return bool(found and is_loopback(found[1] or found[2]))


def _is_local(origin: str) -> bool:
    """Desktop programs and extensions have schemes of their own."""
    found = _ORIGIN.fullmatch(origin.lower())
    return bool(found and (found[1] not in ("http", "https") or _names_loopback(found[2])))
