"""Takes in requests' bodies, within their limits."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import Request

from deltafin.client.server.errors import ApiError
from deltafin.client.server.limits import LONGEST_UPLOAD_S, MOST_BODY, MOST_UNREAD
from deltafin.tiers.sizes import format_size

_REMEDY = "send smaller images, or shorten the conversation."

Result = TypeVar("Result")


class Intake:
    """Bodies are parsed and tokenized off the event loop, which has keep-alives to send."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(2, "deltafin-intake")
        self._image_thread = ThreadPoolExecutor(1, "deltafin-images")
        self._unread = 0

    async def run(self, work: Callable[[], Result], has_images: bool = False) -> Result:
        """Images are decoded one at a time, and the first asks the hub. Text waits for neither."""
        threads = self._image_thread if has_images else self._threads
        return await asyncio.wrap_future(threads.submit(work))

    @contextlib.asynccontextmanager
    async def taking(self, request: Request) -> AsyncIterator[bytearray]:
        """The body counts as unread in the block, where it may have to wait for its model."""
        if request.headers.get("content-encoding", "identity").lower() != "identity":
            raise ApiError("The body is compressed: send it as it is.", status=415)
        _check_size(int(request.headers.get("content-length", 0)))
        data = bytearray()
        try:
            await self._receive(request, data)
            yield data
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
        message = f"The body is larger than {format_size(MOST_BODY)}: {_REMEDY}"
        raise ApiError(message, code="request_too_large", status=413)
