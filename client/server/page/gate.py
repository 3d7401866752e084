"""Parts the page's requests from the APIs', and lets only the owner at the conversations."""

import hmac
from collections.abc import Sequence
from pathlib import Path

from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deltafin.client.conversations.history import ConflictError, UnknownConversationError
from deltafin.client.server.dialect import bearer_of
from deltafin.client.server.errors import ApiError, api_error
from deltafin.tiers.errors import DeltafinError

STATIC = Path(__file__).parent / "static"
PREFIX, API, FILES = "/page/", "/page/api", "/page/static"
# An <img> cannot send the token, so a script fetches an attached image and shows it as a blob.
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class PageGate:
    """It lies outside the APIs' middleware, whose CORS headers invite every origin."""

    def __init__(self, routes: Sequence[Route], keys: Sequence[str | None], apis: ASGIApp) -> None:
        self._keys, self._apis = [key.encode() for key in keys if key], apis
        failures = ApiError, DeltafinError, HTTPException, ClientDisconnect, Exception
        self._page = Starlette(
            routes=[
                Route("/", _index),
                Mount(FILES, StaticFiles(directory=STATIC)),
                Mount(API, routes=routes),
            ],
            exception_handlers=dict.fromkeys(failures, _refuse),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "")
        is_index = path == "/" and scope["method"] in ("GET", "HEAD")
        if not (is_index or path.startswith(PREFIX)):
            await self._apis(scope, receive, send)
            return
        is_public = is_index or path.startswith(f"{FILES}/")

        async def sending(message: Message) -> None:
            if message["type"] == "http.response.start":
                # No conversation may stay in a browser's cache, where `forget` cannot reach it.
                caching = {"Cache-Control": "no-cache" if is_public else "no-store"}
                MutableHeaders(scope=message).update(HEADERS | caching)
            await send(message)

        error = None if is_public else self._refusal(Headers(scope=scope))
        await (_error_response(error) if error else self._page)(scope, receive, sending)

    def _refusal(self, headers: Headers) -> ApiError | None:
        if _is_from_elsewhere(headers):
            message = "Only the server's own page may use its conversations: open that."
            return ApiError(message, code="bad_origin", status=403)
        shown = bearer_of(headers).encode()
        if any(hmac.compare_digest(shown, key) for key in self._keys):
            return None
        message = (
            "The token is missing or wrong: open the address that `deltafin serve` prints, or "
            "give the API key."
        )
        return ApiError(message, None, "invalid_token", 401, {"WWW-Authenticate": "Bearer"})


def _is_from_elsewhere(headers: Headers) -> bool:
    """Browsers say so themselves, except over plain HTTP to another machine."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2] != headers.get("host")


async def _index(_: Request) -> Response:
    return FileResponse(STATIC / "index.html")


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"There is no {request.method} {request.url.path:.100} here: reload the page."
        error = ApiError(message, None, "unknown_url", error.status_code, error.headers)
    elif isinstance(error, UnknownConversationError):
        error = ApiError("This conversation has been deleted.", code="not_found", status=404)
    elif isinstance(error, ConflictError):
        error = ApiError(str(error), code="conflict", status=409)
    elif isinstance(error, ClientDisconnect):
        error = ApiError("The body broke off: send it again.")
    return _error_response(api_error(error))


def _error_response(error: ApiError) -> Response:
    body = {"error": {"message": str(error), "code": error.code or "invalid_value"}}
    return JSONResponse(body, error.status, error.headers)
