"""Whether the server can still answer. After a failure it finds out by computing one token."""

import asyncio
import time
from dataclasses import replace

from deltafin.client.control.launch import ask_daemon
from deltafin.client.decoding.generation import Generation
from deltafin.client.model import Model
from deltafin.client.requests.openai_fields import text_spec
from deltafin.client.server.errors import ApiError, api_error
from deltafin.tiers.errors import BudgetError, DaemonError, InputError
from deltafin.tiers.home import Home

WAIT_S = 3.0
"""For the token, or for the daemon. Supervisors allow a check about five."""
POLL_S = 0.02


class HealthProbe:
    """On the event loop. A supervisor that sees a failure sends no request that could clear it."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.is_in_doubt = False
        self._failure: BaseException | None = None
        """Of the latest probe."""
        self._probe: Generation | None = None

    def note(self, error: BaseException | None) -> None:
        """How a request has ended. Its own mistake, or its size, says nothing of the server."""
        if error is None:
            self.is_in_doubt, self._failure = False, None
        elif not isinstance(error, InputError | BudgetError):
            self.is_in_doubt = True

    async def problem(self) -> ApiError | None:
        why = await self._probed() if self.is_in_doubt else None
        return None if why is None else _unavailable(why)

    async def _probed(self) -> BaseException | None:
        """Until a slow token is there, the last one's result holds."""
        if not self._probe:
            request = self._model.prepare(text_spec([0], max_new=1))
            self._probe = self._model.submit(replace(request, is_one_off=True))
        probe, deadline = self._probe, time.monotonic() + WAIT_S
        while not probe.is_over and time.monotonic() < deadline:
            await asyncio.sleep(POLL_S)
        if probe.is_over and probe is self._probe:
            self._probe, self._failure = None, probe.answer.error
            self.is_in_doubt = self._failure is not None
        return self._failure


async def daemon_problem(home: Home) -> ApiError | None:
    """A daemon that hangs fails no request: they all wait."""
    try:
        await asyncio.to_thread(ask_daemon, home, WAIT_S)
    except DaemonError as error:
        return _unavailable(error)
    return None


def _unavailable(why: BaseException) -> ApiError:
    return ApiError(str(api_error(why)), code="model_unavailable", status=503)
