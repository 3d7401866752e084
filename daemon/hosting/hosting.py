"""Whether and where the daemon listens for other hosts, which can change while it runs."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import zmq

from deltafin.daemon.hosting.server import PeerServer
from deltafin.daemon.peers.keys import Keys, invitation
from deltafin.daemon.peers.listener import Listener
from deltafin.daemon.peers.sockets import resolve
from deltafin.daemon.protocol.status import ListenerReport
from deltafin.tiers.errors import DeltafinError
from deltafin.tiers.system import hung_calls

log = logging.getLogger(__name__)

RETRY_S = 5.0
"""A service may start before the network has its address."""


class Hosting:
    def __init__(
        self, keys: Keys, poller: zmq.Poller, server_for: Callable[[Listener], PeerServer]
    ) -> None:
        self.address: str | None = None
        self.server: PeerServer | None = None
        self._keys = keys
        self._poller = poller
        self._server_for = server_for
        self._problem: str | None = None
        self._retry_at = 0.0
        self._finding: Future[str] | None = None

    def listen(self, address: str | None, or_later: bool = False) -> None:
        """Unless `or_later`, a failure is raised, and the daemon listens where it did before."""
        if self.server and address in (self.address, self.server.listener.address):
            return
        before = self.address
        self.close()
        self.address, self._finding = address, None
        if (error := self._try(resolve)) and not or_later:
            self.listen(before, or_later=True)
            raise error

    def close(self) -> None:
        if server := self.server:
            self.server = None
            self._poller.unregister(server.listener.socket)
            server.close()

    def tick(self, now: float) -> None:
        if self.server:
            self.server.tick(now)
        elif (finding := self._finding) and finding.done():
            self._finding = None
            self._try(lambda _: finding.result())
        elif self.address and not finding and now > self._retry_at:
            # On a thread, since a name can take seconds to fail, and this host's clients wait.
            self._finding = hung_calls.start(partial(resolve, self.address))

    def report(self) -> ListenerReport | None:
        if not self.server:
            return ListenerReport(self.address, problem=self._problem) if self.address else None
        listener = self.server.listener
        authenticator = listener.authenticator
        authenticator.refresh()
        return ListenerReport(
            address=listener.address,
            key=listener.key,
            allowed=len(authenticator.names),
            refused=authenticator.refused,
            clients=self.server.report(),
            problem=authenticator.problem,
        )

    def _try(self, find: Callable[[str], str]) -> DeltafinError | None:
        self._retry_at = time.monotonic() + RETRY_S
        if self.address is None:
            return None
        try:
            listener = Listener(self.address, self._keys, find)
        except DeltafinError as error:
            if str(error) != self._problem:
                log.warning("%s", error)
            self._problem = str(error)
            return error
        self.server, self._problem = self._server_for(listener), None
        self._poller.register(listener.socket, zmq.POLLIN)
        log.info("%s", invitation(listener.address, listener.key))
        return None
