"""The routes."""

import contextlib
import time
from collections.abc import Callable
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
from starlette.types import Receive, Scope, Send

from deltafin.client.server.anthropic.dialect import ANTHROPIC
from deltafin.client.server.auth import Authorizer
from deltafin.client.server.bodies import Body, Query, read_body
from deltafin.client.server.dialect import Dialect, OutputOf, ResultOf
from deltafin.client.server.errors import ApiError, api_error
from deltafin.client.server.intake import Intake
from deltafin.client.server.listing import UPSTREAM_NAME, ListedModel, is_place, not_found
from deltafin.client.server.models import LoadedModel, ServedModels
from deltafin.client.server.openai.dialect import OPENAI
from deltafin.client.server.output import Json, to_json
from deltafin.client.server.reports import OUTCOME, Metrics, RequestLog
from deltafin.client.server.streaming import ReplyResponse, while_connected
from deltafin.daemon.settings import Settings
from deltafin.tiers.errors import InputError

DIALECTS = (OPENAI, ANTHROPIC)
"""The first also answers for the other paths, unless a header names another."""
_SCHEMAS = "#/components/schemas/"


def make_app(models: ServedModels, key: str | None, intake: Intake) -> FastAPI:
    # FastAPI's own pages would load scripts from the web.
    app = FastAPI(title="Deltafin", version=version("deltafin"), docs_url=None, redoc_url=None)
    metrics, started = Metrics(models), time.time()

    def generate(dialect: Dialect, output: OutputOf, body: Body, loaded: LoadedModel) -> Response:
        served, body = loaded.served, _with_defaults(body, models.settings)
        specs = body.specs()
        prepared = served.prepare(body, specs)
        for field in body.without_effect():
            served.warn(f"A request has {field!r:.60}, which has no effect here.")
        written = output(body, specs, served)
        return ReplyResponse(prepared, dialect, written, body.stream, loaded.tracker)

    def look_up(result: ResultOf, body: Query, loaded: LoadedModel) -> Response:
        return Response(to_json(result(body, loaded.served)), media_type="application/json")

    async def plain(name: str | None) -> str | None:
        if is_place(name):
            raise not_found(name, await models.listed())
        return name

    def route(
        path: str, kind: type[Query], respond: Callable[[Any, LoadedModel], Response]
    ) -> None:
        def prepare(body: Query, loaded: LoadedModel) -> Response:
            served = loaded.served
            if body.model == UPSTREAM_NAME and served.model.info.family != "kimi_k3":
                served.warn(f"A request names {UPSTREAM_NAME}, and is answered by {served.name}.")
            response = respond(body, loaded)
            for note in body.notes:
                served.warn(note)
            return response

        async def answer(request: Request) -> Response:
            async with intake.taking(request) as data, contextlib.AsyncExitStack() as use:
                body = await intake.run(partial(read_body, data, kind))
                loading = use.enter_async_context(models.using(await plain(body.model)))
                # Or a client that gives up on a long load, and tries again, would fill the queue.
                if not (loaded := await while_connected(request.receive, loading)):
                    raise ApiError("The client left before its model was ready.")
                response = await intake.run(partial(prepare, body, loaded), body.has_images)
                return _Holding(response, use.pop_all())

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
    async def cards() -> Json:
        data = [_card(each, started) for each in await models.listed()]
        return {"object": "list", "data": data, "has_more": False}

    @app.get("/v1/models/{name:path}")
    async def card(name: str) -> Json:
        return _card(await models.find(await plain(name)), started) if name else await cards()

    @app.get("/tokenizer_info")
    async def tokenizer_info(model: str | None = None) -> Json:
        async with models.using(await plain(model)) as loaded:
            return dict(loaded.served.model.info.special_tokens)

    @app.get("/metrics")
    async def figures() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Json:
        if problem := await models.problem():
            raise problem
        return {"status": "ok", **models.figures()}

    for failure in (ApiError, InputError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(failure, _refuse)
    app.add_middleware(Authorizer, key=key, dialect_of=_dialect_of)
    # Outside the authorizer, since a browser's preflight request carries no key.
    everything = ["*"]
    app.add_middleware(
        CORSMiddleware, allow_origins=everything, allow_methods=everything, allow_headers=everything
    )
    paths = [path for dialect in DIALECTS for path in dialect.paths]
    app.add_middleware(RequestLog, observer=models.observer, metrics=metrics, routes=paths)
    _, schemas = models_json_schema(list(dict.fromkeys(kinds)), ref_template=_SCHEMAS + "{model}")
    described = app.openapi()
    described.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return app


def _with_defaults(body: Body, settings: Settings) -> Body:
    """The settings' sampling defaults, for the fields that its route has and it leaves out."""
    given = {name: getattr(body, name) for name in body.model_fields_set & {*settings.sampling}}
    given |= body.model_dump(include={"temperature", "repeat_penalty"}, exclude_unset=True)
    values, fields = settings.with_sampling(given), type(body).model_fields
    return body.model_copy(update={name: values[name] for name in values if name in fields})


def _card(model: ListedModel, now: float) -> Json:
    """With the keys that each dialect's clients read."""
    name, context = model.name, model.context
    card = {"id": name, "object": "model", "created": int(now), "owned_by": "deltafin"}
    card |= {"max_model_len": context, "type": "model", "display_name": name}
    card |= {"loaded": model.is_loaded}
    created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(now))
    return card | {"created_at": created, "max_input_tokens": context, "lifecycle": "active"}


class _Holding(Response):
    """Keeps its model loaded until it is sent."""

    def __init__(self, response: Response, use: contextlib.AsyncExitStack) -> None:
        super().__init__()
        self._response, self._use = response, use

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._use:
            await self._response(scope, receive, send)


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
