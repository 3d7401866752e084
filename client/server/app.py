"""The routes."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic.json_schema import JsonSchemaMode, models_json_schema
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from deltafin.client.server.anthropic.dialect import ANTHROPIC
from deltafin.client.server.auth import Authorizer
from deltafin.client.server.bodies import Body, Query, read_body
from deltafin.client.server.dialect import Dialect, OutputOf, ResultOf
from deltafin.client.server.errors import ApiError, api_error
from deltafin.client.server.limits import LONGEST_UPLOAD_S, MOST_BODY, MOST_UNREAD
from deltafin.client.server.openai.dialect import OPENAI
from deltafin.client.server.output import Json, to_json
from deltafin.client.server.reports import OUTCOME, Metrics, RequestLog
from deltafin.client.server.served_model import ServedModel
from deltafin.client.server.streaming import ReplyResponse
from deltafin.client.server.tracker import RequestTracker
from deltafin.tiers.errors import InputError
from deltafin.tiers.sizes import format_size

DIALECTS = (OPENAI, ANTHROPIC)
"""The first also answers for the other paths, unless a header names another."""
_SCHEMAS = "#/components/schemas/"


def make_app(served: ServedModel, tracker: RequestTracker, key: str | None) -> FastAPI:
    # FastAPI's own pages would load scripts from the web.
    app = FastAPI(title="Deltafin", version=version("deltafin"), docs_url=None, redoc_url=None)
    intake = _Intake()
    card, metrics = _card(served), Metrics(tracker)

    def generate(dialect: Dialect, output: OutputOf, body: Body) -> Response:
        specs = body.specs()
        prepared = served.prepare(body, specs)
        for field in body.without_effect():
            served.warn(f"A request has {field!r:.60}, which has no effect here.")
        return ReplyResponse(prepared, dialect, output(body, specs, served), body.stream, tracker)

    def look_up(result: ResultOf, body: Query) -> Response:
        return Response(to_json(result(body, served)), media_type="application/json")

    def route(path: str, kind: type[Query], respond: Callable[[Any], Response]) -> None:
        def prepare(data: bytes) -> Response:
            body = read_body(data, kind)
            served.check_name(body.model)
            response = respond(body)
            for note in body.notes:
                served.warn(note)
            return response

        async def answer(request: Request) -> Response:
            return await intake.take(request, prepare)

        kinds.append((kind, "validation"))
        content = {"application/json": {"schema": {"$ref": _SCHEMAS + kind.__name__}}}
        extra = {"requestBody": {"required": True, "content": content}}
        app.post(path, name=path.removeprefix("/v1/"), openapi_extra=extra)(answer)

    kinds: list[tuple[type[Query], JsonSchemaMode]] = []
    for dialect in DIALECTS:
        for path, (kind, output) in dialect.routes.items():
            route(path, kind, partial(generate, dialect, output))
        for path, (query, result) in dialect.queries.items():
            route(path, query, partial(look_up, result))

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card], "has_more": False}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        served.check_name(name)
        return card if name else await models()

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Json:
        return dict(served.model.info.special_tokens)

    @app.get("/metrics")
    async def figures() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Json:
        figures = tracker.figures()
        is_busy = bool(figures["running"] or figures["queued"])
        if problem := tracker.problem or await tracker.health.problem(is_busy):
            raise problem
        return {"status": "ok", **figures}

    for failure in (ApiError, InputError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(failure, _refuse)
    app.add_middleware(Authorizer, key=key, dialect_of=_dialect_of)
    # Outside the authorizer, since a browser's preflight request carries no key.
    everything = ["*"]
    app.add_middleware(
        CORSMiddleware, allow_origins=everything, allow_methods=everything, allow_headers=everything
    )
    paths = [path for dialect in DIALECTS for path in dialect.paths]
    app.add_middleware(RequestLog, observer=tracker.observer, metrics=metrics, routes=paths)
    _, schemas = models_json_schema(list(dict.fromkeys(kinds)), ref_template=_SCHEMAS + "{model}")
    described = app.openapi()
    described.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return app


def _card(served: ServedModel) -> Json:
    """With the keys that each dialect's clients read."""
    name, context, now = served.name, served.model.info.context, time.time()
    card = {"id": name, "object": "model", "created": int(now), "owned_by": "deltafin"}
    card |= {"max_model_len": context, "type": "model", "display_name": name}
    created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(now))
    return card | {"created_at": created, "max_input_tokens": context, "lifecycle": "active"}


class _Intake:
    """Bodies are parsed and tokenized off the event loop, which has keep-alives to send."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(2, "deltafin-intake")
        self._unread = 0

    async def take(self, request: Request, prepare: Callable[[bytes], Response]) -> Response:
        if request.headers.get("content-encoding", "identity").lower() != "identity":
            raise ApiError("The body is compressed: send it as it is.", status=415)
        _check_size(int(request.headers.get("content-length", 0)))
        data = bytearray()
        try:
            await self._receive(request, data)
            return await asyncio.wrap_future(self._threads.submit(prepare, bytes(data)))
        finally:
            self._unread -= len(data)

    async def _receive(self, request: Request, data: bytearray) -> None:
        try:
            async with asyncio.timeout(LONGEST_UPLOAD_S):
                async for chunk in request.stream():
                    data += chunk
                    self._unread += len(chunk)
                    _check_size(len(data))
                    if self._unread > MOST_UNREAD:
                        message = "Too many large requests are arriving at once: try again later."
                        raise ApiError(message, code="rate_limit_exceeded", status=429)
        except TimeoutError:
            message = f"The body did not arrive within {LONGEST_UPLOAD_S:g} s: send it again."
            raise ApiError(message, code="request_timeout", status=408) from None


def _check_size(size: int) -> None:
    if size > MOST_BODY:
        message = f"The body is larger than {format_size(MOST_BODY)}: shorten the conversation."
        raise ApiError(message, code="request_too_large", status=413)


def _dialect_of(scope: Scope) -> Dialect:
    owners = [each for each in DIALECTS if scope["path"] in each.paths]
    callers = [each for each in DIALECTS if each.header and each.header in Headers(scope=scope)]
    return (owners or callers or DIALECTS)[0]


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        paths = ", ".join(path for dialect in DIALECTS for path in dialect.routes)
        message = f"There is no {request.method} {request.url.path:.100} here: POST to {paths}."
        error = ApiError(message, None, "unknown_url", error.status_code, error.headers)
    elif isinstance(error, ClientDisconnect):
        error = ApiError("The body broke off: send it again.")
    error = api_error(error)
    request.scope[OUTCOME] = str(error)
    return _dialect_of(request.scope).error_response(error)
