"""The routes that the page calls. They are its own, and no public API."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import cached_property, partial
from importlib.metadata import version
from typing import Any

import msgspec
import xxhash
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from deltafin.client.conversations.answering import Answering
from deltafin.client.conversations.attachments import (
    MOST_BYTES,
    MOST_FILES,
    MOST_IMAGE_BYTES,
    attached,
)
from deltafin.client.conversations.history import (
    ConflictError,
    UnknownConversationError,
    history_for,
)
from deltafin.client.conversations.image_costs import rows_before_loading
from deltafin.client.conversations.progress import activity_of
from deltafin.client.conversations.records import Attachment, Conversation, Turn
from deltafin.client.conversations.transcript import markdown_of
from deltafin.client.images import files as image_files
from deltafin.client.server.bodies import Kind, read_body
from deltafin.client.server.errors import ApiError
from deltafin.client.server.intake import Intake
from deltafin.client.server.listing import ListedModel
from deltafin.client.server.models import ServedModels
from deltafin.client.server.output import Json
from deltafin.client.server.page.answers import PageAnswers
from deltafin.client.server.page.bodies import AskBody, CheckBody, RenameBody, RowsBody
from deltafin.client.server.page.markdown import html_of
from deltafin.client.server.page.store import StoreView

LAST_TURNS, MOST_TURNS = 30, 100
STOP_S = 5.0
_SHOWN = (
    *("asked_at", "question", "text", "reasoning", "state", "error", "tokens", "seconds"),
    *("notes", "is_damaged"),
)
_LIMITS = {
    "files": MOST_FILES,
    "file_bytes": MOST_BYTES,
    "image_bytes": MOST_IMAGE_BYTES,
    "one_image_bytes": image_files.MOST_BYTES,
}

Names = dict[str, str]
"""The models' names in the list, by their sources."""


class PageRoutes:
    def __init__(self, models: ServedModels, intake: Intake) -> None:
        self._models, self._intake, self._settings = models, intake, models.settings
        self.history = history_for(models.settings, models.observer.warn)
        self.answers = PageAnswers(models, self.history)
        self._known_names: Names = {}

    def routes(self) -> list[Route]:
        table: list[tuple[str, str, Callable[[Request], Awaitable[Json]]]] = [
            ("GET", "/info", self._info),
            ("GET", "/store", self._store),
            ("GET", "/chats", self._list),
            ("POST", "/chats", self._create),
            ("GET", "/chats/{id}", self._show),
            ("PATCH", "/chats/{id}", self._rename),
            ("DELETE", "/chats/{id}", self._delete),
            ("GET", "/chats/{id}/export", self._export),
            ("POST", "/chats/{id}/turns", self._add),
            ("POST", "/chats/{id}/stop", self._stop),
            ("POST", "/chats/{id}/continue", self._resume),
            ("POST", "/files/check", self._check),
            ("POST", "/files/rows", self._rows),
        ]
        routes = [Route(path, partial(_respond, work), methods=[how]) for how, path, work in table]
        return [*routes, Route("/chats/{id}/images/{digest}", self._image)]

    async def _info(self, _: Request) -> Json:
        settings, listed = self._settings, await self._listed()
        defaults = {"system": settings.system, "effort": settings.effort}
        return {
            "version": version("deltafin"),
            "is_kept": self.history.is_kept,
            "models": [
                {"name": each.name, "is_loaded": each.is_loaded, "thinks": each.thinks}
                for each in listed
            ],
            "defaults": defaults | {"options": settings.with_sampling({})},
            "limits": _LIMITS,
        }

    @cached_property
    def _store_view(self) -> StoreView:
        return StoreView(self._settings.home)

    async def _store(self, _: Request) -> Json:
        return await asyncio.to_thread(lambda: self._store_view.look())

    async def _list(self, _: Request) -> Json:
        found, names = await asyncio.to_thread(self.history.listed), await self._names()
        return {"chats": [_summary(each, names) for each in found]}

    async def _create(self, request: Request) -> Json:
        return await self._ask(Conversation(), await self._body(request, AskBody))

    async def _add(self, request: Request) -> Json:
        body = await self._body(request, AskBody)
        return await self._ask(await self._found(request), body)

    async def _show(self, request: Request) -> Json:
        start, end = (_position(request, name) for name in ("start", "end"))
        if start is None:
            part = slice(-LAST_TURNS, None) if end is None else slice(max(0, end - LAST_TURNS), end)
        else:
            part = slice(start, min(start + MOST_TURNS, start + MOST_TURNS if end is None else end))
        return await self._view(request.path_params["id"], part)

    async def _rename(self, request: Request) -> Json:
        body, id_ = await self._body(request, RenameBody), (await self._found(request)).id
        await asyncio.to_thread(self.history.rename, id_, body.name)
        return await self._view(id_)

    async def _delete(self, request: Request) -> Json:
        id_ = (await self._found(request)).id
        await asyncio.to_thread(self.history.delete, lambda each: each.id == id_)
        return {"id": id_}

    async def _export(self, request: Request) -> Json:
        found, turns = await asyncio.to_thread(self.history.read, request.path_params["id"])
        return {"name": found.name, "markdown": await asyncio.to_thread(markdown_of, found, turns)}

    async def _stop(self, request: Request) -> Json:
        id_ = (await self._found(request)).id
        await asyncio.to_thread(self.history.locks.stop, id_, STOP_S)
        return await self._view(id_)

    async def _resume(self, request: Request) -> Json:
        found = await self._found(request)
        further = found.terms.options.get("max_new") if found.state == "length" else None
        await self._source(found.terms.model)
        await self.answers.start(found, lambda answering: answering.resume(max_new=further))
        return await self._view(found.id)

    async def _check(self, request: Request) -> Json:
        """Of a file that is attached but not sent. Nothing is kept."""
        sent = (await self._body(request, CheckBody)).file
        (file,) = await self._intake.run(partial(attached, (), sent.name, sent.data))
        return _file(file)

    async def _rows(self, request: Request) -> Json:
        """It loads no model, and so may give null."""
        body = await self._body(request, RowsBody)
        source = await self._source(body.model)
        images = [image_files.Image(b"", "", it.width, it.height, b"") for it in body.images]
        for model in (loaded.served.model for loaded in self._models.loaded):
            if model.info.name == source:
                return {"rows": await asyncio.to_thread(list, map(model.image_rows, images))}
        home = self._settings.home
        return {"rows": await asyncio.to_thread(rows_before_loading, home, source, images)}

    async def _image(self, request: Request) -> Response:
        """Its media type is the one that its content showed when it was attached."""
        id_, digest = (await self._found(request)).id, request.path_params["digest"]
        if not (found := await asyncio.to_thread(self.history.image, id_, digest)):
            message = "This image was damaged on the drive: attach it again."
            raise ApiError(message, code="image_lost", status=410)
        media_type, data = found
        return Response(data, media_type=media_type)

    async def _ask(self, conversation: Conversation, body: AskBody) -> Json:
        source = await self._source(body.model)

        def begin(answering: Answering) -> None:
            past = answering.conversation
            if body.revision not in (None, past.revision) or (body.position or 0) > past.turns:
                raise ConflictError("The conversation has changed meanwhile: look, and send again.")
            terms, most = body.terms(past.terms, source, self._settings), body.options.max_new
            files = body.attachments()
            answering.ask(terms, body.question, files, most, body.position, body.dropped)

        await self.answers.start(conversation, begin)
        return await self._view(conversation.id)

    async def _source(self, model: str | None) -> str:
        try:
            return (await self._models.find(model)).source
        except ApiError as error:
            # To the page, 404 means that the conversation is gone.
            raise ApiError(str(error), code=error.code) from None

    async def _body(self, request: Request, kind: type[Kind]) -> Kind:
        async with self._intake.taking(request) as data:
            return await self._intake.run(partial(read_body, data, kind))

    async def _found(self, request: Request) -> Conversation:
        if found := await asyncio.to_thread(self.history.find, request.path_params["id"]):
            return found
        raise UnknownConversationError(request.path_params["id"])

    async def _listed(self) -> list[ListedModel]:
        listed = await self._models.listed()
        self._known_names = {each.source: each.name for each in listed}
        return listed

    async def _names(self) -> Names:
        """As the page's picker last got them, since listing reads every model's files."""
        if not self._known_names:
            await self._listed()
        return self._known_names

    async def _view(self, id_: str, part: slice = slice(-LAST_TURNS, None)) -> Json:
        return await asyncio.to_thread(self._read, id_, part, await self._names())

    def _read(self, id_: str, part: slice, names: Names) -> Json:
        found, turns = self.history.read(id_, part, with_files=False)
        start, terms = range(found.turns)[part].start, found.terms
        activity = None
        if turns and turns[-1].state == "running":
            own = self.answers.of(found)
            turns[-1] = own.answering.turn if own else turns[-1]
            told = own.activity if own else activity_of(self._settings.home, found)
            activity = msgspec.to_builtins(told) if told else {"phase": "loading"}
        items = [
            _item(turn, names) | {"position": n, "activity": None}
            for n, turn in enumerate(turns, start)
        ]
        if activity:
            items[-1]["activity"] = activity
        asked = {"system": terms.system, "effort": terms.effort, "options": terms.options}
        return _summary(found, names) | asked | {"start": start, "items": items}


async def _respond(work: Callable[[Request], Awaitable[Json]], request: Request) -> Response:
    data = msgspec.json.encode(await work(request))
    headers = {"ETag": f'"{xxhash.xxh3_64_hexdigest(data)}"'}
    if request.method == "GET" and request.headers.get("if-none-match") == headers["ETag"]:
        return Response(status_code=304, headers=headers)
    is_new = request.method == "POST" and request.url.path.endswith("/chats")
    return Response(data, 201 if is_new else 200, headers, "application/json")


def _position(request: Request, name: str) -> int | None:
    text = request.query_params.get(name)
    if text is not None and not (text.isascii() and text.isdigit() and len(text) < 10):
        raise ApiError(f"{name} must be a turn's position, from 0 up.", name)
    return None if text is None else int(text)


def _summary(conversation: Conversation, names: Names) -> Json:
    model = conversation.terms.model
    own = {"model": names.get(model, model), "revision": conversation.revision}
    return conversation.summary() | own


def _file(file: Attachment) -> dict[str, Any]:
    image = {"image": file.image} if file.image else {}
    return {"name": file.name, "bytes": file.size, **image}


def _item(turn: Turn, names: Names) -> dict[str, Any]:
    files = list(map(_file, turn.files))
    rest = {"files": files, "html": html_of(turn.text), "model": names.get(turn.model, turn.model)}
    return {name: getattr(turn, name) for name in _SHOWN} | rest
