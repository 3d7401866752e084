"""The clients that wait for their model to be opened. Those who ask alike share one opening."""

import logging
import threading
from collections.abc import Mapping
from functools import partial

from deltafin.daemon import protocol
from deltafin.daemon.cache.cache import Cache
from deltafin.daemon.clients.connection import ClientConnection
from deltafin.daemon.models.open_model import OpenModel
from deltafin.daemon.models.opener import Opener
from deltafin.daemon.models.usability import unverified
from deltafin.daemon.protocol import Open, Opened, Refused
from deltafin.tiers.errors import DeltafinError, StoreError, explained
from deltafin.tiers.home import Home

log = logging.getLogger(__name__)


class OpeningQueue:
    def __init__(
        self, home: Home, opener: Opener, cache: Cache, clients: Mapping[bytes, ClientConnection]
    ) -> None:
        """`clients` are those that are still there, at any time."""
        self._home, self._opener, self._cache, self._clients = home, opener, cache, clients
        self._waiting: dict[str, list[tuple[ClientConnection, Open]]] = {}

    def add(self, client: ClientConnection, request: Open) -> None:
        waiting = self._waiting.setdefault(request.model, [])
        waiting.append((client, request))
        if len(waiting) == 1:
            self._start(request)

    def _start(self, request: Open) -> None:
        threading.Thread(target=self._open, args=(request,), daemon=True).start()

    def _open(self, request: Open) -> None:
        """On a thread of its own, since a folder can hang as a network can."""
        post = self._cache.resources.post

        def on_header(done: int, total: int) -> None:
            post(partial(self._tell_progress, request.model, protocol.Opening(done, total)))

        result: tuple[OpenModel, Opened] | Refused
        try:
            model = self._opener.open(request, on_header, "use")
            notes = [*self._opener.keeper.take_news(), unverified(model)]
            result = model, model.opened(list(filter(None, notes)))
        except DeltafinError as error:
            log.warning("%s", error)
            result = Refused.of(error)
        except OSError as error:
            log.warning("Opening %s failed: %s", request.model, error)
            result = Refused.of(StoreError(explained(error)))
        except Exception as error:
            log.exception("Opening %s failed", request.model)
            why = f"Cannot open {request.model} ({error!r}): see {self._home.log}."
            result = Refused.of(StoreError(why))
        post(partial(self._opened, request, result))

    def _tell_progress(self, name: str, progress: protocol.Opening) -> None:
        for client, _ in self._waiting.get(name, ()):
            client.tell(progress)

    def _opened(self, request: Open, result: tuple[OpenModel, Opened] | Refused) -> None:
        waiting = [w for w in self._waiting.pop(request.model) if w[0].identity in self._clients]
        # Those who came with another mirror or token get a try of their own.
        if others := [(client, own) for client, own in waiting if own != request]:
            self._waiting[request.model] = others
        for client in (client for client, own in waiting if own == request):
            if isinstance(result, Refused):
                client.tell(result)
                continue
            log.info("Client %s opened %s", client.identity.decode(), request.model)
            client.model_cache = self._cache.for_model(result[0], bool(request.pack))
            client.model_cache.table.holders.append(client.holder)
            client.tell(result[1])
        if others:
            self._start(others[0][1])
