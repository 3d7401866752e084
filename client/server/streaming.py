"""Sends one reply as it grows, is never silent for long, and notices when the client has gone."""

import asyncio
import contextlib
import time
import traceback
from collections.abc import AsyncIterator, Awaitable
from dataclasses import dataclass
from typing import TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from deltafin.client.server.dialect import Dialect
from deltafin.client.server.errors import ApiError, api_error
from deltafin.client.server.output import Output, to_json, usage_of
from deltafin.client.server.reports import OUTCOME, outcome_of
from deltafin.client.server.served_model import PreparedRequest
from deltafin.client.server.tracker import RequestTracker, Subscriber, TrackedRequest

GRACE_S = 0.1
"""How long a reply that is not streamed keeps its status open for an early failure."""
GATHER_S = 0.1
"""Tokens that come faster than this go out together: each write takes a core from the model."""

Result = TypeVar("Result")


async def while_connected(receive: Receive, work: Awaitable[Result]) -> Result | None:
    """None if the client leaves first. The work has then been cancelled, and has cleaned up."""
    # The body has been read, so the next message is that the client has gone.
    leaving, working = asyncio.ensure_future(receive()), asyncio.ensure_future(work)
    try:
        await asyncio.wait((leaving, working), return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        working.cancel()
    await asyncio.wait([working])
    return None if working.cancelled() else working.result()


@dataclass(eq=False)
class ReplyResponse(Response):
    """To one HTTP request. The work starts when it is sent."""

    prepared: PreparedRequest
    dialect: Dialect
    output: Output
    is_streaming: bool
    tracker: RequestTracker

    def __post_init__(self) -> None:
        super().__init__()
        self._subscriber = Subscriber(self.is_streaming)
        self._has_begun = False
        self._outcome = "the client left."

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if error := await while_connected(receive, self._send(send)):
            await self.dialect.error_response(error)(scope, receive, send)
        scope[OUTCOME] = self._outcome

    async def _send(self, send: Send) -> ApiError | None:
        """Gives the failure, if it came while the status could still tell of it."""
        is_streaming = self.is_streaming
        try:
            with self.tracker.attending(self.prepared, self._subscriber) as tracked:
                async for text in self._events(tracked) if is_streaming else self._whole(tracked):
                    await self._write(send, text, has_more=True)
                self._subscriber.is_served = True
                self._outcome = outcome_of(tracked.answers, self._subscriber.is_repeat)
        except Exception as failure:
            error = api_error(failure)
            self._outcome = str(error)
            if error.status == 500:
                self.tracker.observer.warn("".join(traceback.format_exception(failure)))
            elif error is not failure:
                self.tracker.observer.warn(f"A request failed. {error}")
            if not self._has_begun:
                return error
            body = self.dialect.error_json(error)
            last = self.output.fail(error) if is_streaming else to_json(body)
            # The SDKs take any whole body under status 200 for an answer, so this one breaks off.
            await self._write(send, last, has_more=not is_streaming)
        else:
            await self._write(send, "", has_more=False)
        return None

    async def _events(self, tracked: TrackedRequest) -> AsyncIterator[str]:
        output = self.output
        yield "".join(output.begin())
        due = time.monotonic() + self.tracker.limits.keep_alive_s
        while not tracked.is_done:
            text = "".join(output.grow(tracked.answers))
            if text or time.monotonic() >= due:
                yield text or output.keep_alive()
                due = time.monotonic() + self.tracker.limits.keep_alive_s
            if text:
                self._subscriber.wants_tokens = False
                await self._wait(tracked, GATHER_S)
                self._subscriber.wants_tokens = True
            else:
                await self._wait(tracked, due - time.monotonic())
        usage = usage_of(tracked.answers, self.prepared.choices, self._subscriber.is_repeat)
        yield "".join([*output.grow(tracked.answers), *output.end(tracked.answers, usage)])

    async def _whole(self, tracked: TrackedRequest) -> AsyncIterator[str]:
        due = time.monotonic() + GRACE_S
        while not tracked.is_done:
            if time.monotonic() >= due:
                yield " "  # JSON may begin with any amount of it.
                due = time.monotonic() + self.tracker.limits.keep_alive_s
            await self._wait(tracked, due - time.monotonic())
        usage = usage_of(tracked.answers, self.prepared.choices, self._subscriber.is_repeat)
        yield to_json(self.output.whole(tracked.answers, usage))

    async def _wait(self, tracked: TrackedRequest, seconds: float) -> None:
        if failure := self.tracker.failure(tracked, self.prepared):
            raise failure
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._subscriber.news.wait()
        self._subscriber.news.clear()

    async def _write(self, send: Send, text: str, has_more: bool) -> None:
        if not self._has_begun:
            self._has_begun = True
            kind = b"text/event-stream" if self.is_streaming else b"application/json"
            # The last is for a proxy such as nginx, which would hold the keep-alives back.
            headers = [(b"content-type", kind), (b"cache-control", b"no-cache")]
            headers.append((b"x-accel-buffering", b"no"))
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": text.encode(), "more_body": has_more})
