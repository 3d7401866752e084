"""A server's life: the socket, the models, uvicorn, and an orderly end."""

import asyncio
import errno
import logging
import math
import socket
import time
from contextlib import AbstractContextManager, ExitStack

import uvicorn

from deltafin.client.control.lan import AddressAbsent, is_loopback, resolve, url_of
from deltafin.client.observer import Observer
from deltafin.client.server.app import make_app
from deltafin.client.server.intake import Intake
from deltafin.client.server.limits import Limits
from deltafin.client.server.models import ServedModels
from deltafin.client.server.page.gate import PageGate
from deltafin.client.server.page.routes import PageRoutes
from deltafin.client.server.page.token import owner_token
from deltafin.client.server.silence import Silences
from deltafin.daemon.settings import Settings
from deltafin.tiers.errors import InputError

TICKS_BETWEEN_TIDYING = 10


class Server(uvicorn.Server, AbstractContextManager["Server"]):
    def __init__(
        self, settings: Settings, host: str, port: int, limits: Limits, observer: Observer
    ) -> None:
        """Takes the address first, so that a wrong one does not wait for the model to load."""
        with ExitStack() as stack:
            self._socket = stack.enter_context(_listen(host, port, settings.api_key is not None))
            self.models = ServedModels(settings, limits, observer)
            stack.callback(self.models.close)
            self._prepare(settings, limits)
            stack.pop_all()

    def _prepare(self, settings: Settings, limits: Limits) -> None:
        self.url = url_of(*self._socket.getsockname()[:2])
        self.token = owner_token(settings.home)
        self.default_name = self.models.default_name
        self._silences = Silences(limits.silent_s)
        intake = Intake()
        self.page = PageRoutes(self.models, intake)
        apis = make_app(self.models, settings.api_key, intake)
        config = uvicorn.Config(
            PageGate(self.page.routes(), [self.token, settings.api_key], apis),
            log_level="warning",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_keep_alive=math.ceil(limits.silent_s),
            timeout_graceful_shutdown=2,
        )
        logging.getLogger("uvicorn.error").addFilter(_is_news)
        super().__init__(config)

    def __exit__(self, *_: object) -> None:
        self._socket.close()
        self.models.close()

    def answer(self) -> None:
        """Until SIGINT, SIGTERM or `should_exit`. uvicorn then raises the signal again."""
        asyncio.run(self.serve([self._socket]))

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await self.page.answers.take_up()
        await super().startup(sockets)

    async def on_tick(self, counter: int) -> bool:
        if not counter % TICKS_BETWEEN_TIDYING:
            self.models.tidy()
            self._silences.close_overdue(self.server_state.connections, time.monotonic())
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self.page.answers.close()
        self.models.stop()  # Or uvicorn would wait for answers that may take an hour.
        await super().shutdown(sockets)


def _is_news(record: logging.LogRecord) -> bool:
    """A reply that fails late is broken off on purpose, and its cause is already in the log."""
    return "without completing response" not in str(record.msg)


def _listen(host: str, port: int, has_key: bool) -> socket.socket:
    try:
        family, address = resolve(host, port)
        if not has_key and not is_loopback(str(address[0])):
            raise InputError(
                f"Other machines could reach {host}, so the server needs a key: set "
                "DELTAFIN_API_KEY, or api_key in config.toml."
            )
        listener = socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None)
        if number == errno.EADDRINUSE:
            raise InputError(
                f"Port {port} is in use: choose another with --port, or port in config.toml."
            ) from None
        cause = getattr(error, "strerror", None) or error
        is_absent = number == errno.EADDRNOTAVAIL or isinstance(error, socket.gaierror)
        raise (AddressAbsent if is_absent else InputError)(
            f"Cannot listen on {host!r}, port {port} ({cause}): change --host or --port."
        ) from None
    # Connections inherit it. Without it, a small event would wait for the last one's receipt.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
