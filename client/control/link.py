"""One connection to one daemon, which notices when that daemon is gone."""

import contextlib
import time
from collections.abc import Callable
from typing import BinaryIO

import zmq

from deltafin.client.mlx_lock import waiting
from deltafin.daemon import protocol
from deltafin.daemon.protocol import Address, Reply, Request
from deltafin.daemon.protocol.address import check_release
from deltafin.daemon.protocol.client_locks import lock_new_file, new_identity
from deltafin.daemon.protocol.wire import has_message
from deltafin.tiers.errors import DaemonError
from deltafin.tiers.home import FREE_SPACE, Home

CHECK_MS = 100
PATIENCE_S = 10.0
LONG_WAIT_S = 45.0


class DaemonLost(DaemonError):
    def __init__(self) -> None:
        super().__init__("The daemon stopped: try again.")


class DaemonLink(contextlib.AbstractContextManager["DaemonLink"]):
    """Not for two threads at once."""

    def __init__(
        self,
        home: Home,
        address: Address,
        warn: Callable[[str], None] | None = None,
        most_queued: int = 0,
    ) -> None:
        """Without `warn`, for long waits, it takes no lock and cannot open a model.

        With `most_queued`, a `send` raises `zmq.Again` while so many wait for the daemon.
        """
        self._warn = warn
        check_release(address, protocol.VERSION)
        self.address = address
        self._home = home
        self._lock: BinaryIO | None
        try:
            identity, self._lock = lock_new_file(home.clients) if warn else (new_identity(), None)
        except OSError as error:
            raise DaemonError(
                f"Cannot write to {home.clients} ({error.strerror}): {FREE_SPACE}"
            ) from error
        self.identity = identity
        self._lock_path = home.clients / identity
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self._socket.setsockopt(zmq.ROUTING_ID, identity.encode())
        self._socket.setsockopt(zmq.LINGER, 0)
        self._socket.setsockopt(zmq.SNDHWM, most_queued)  # 0 is no limit.
        self._socket.setsockopt(zmq.RCVTIMEO, CHECK_MS)
        self._socket.connect(f"ipc://{address.socket}")

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Freeing the lock ends every lease, whether or not `Close` arrives."""
        if self._lock:
            with contextlib.suppress(zmq.ZMQError):
                self.send(protocol.Close())
            self._lock.close()
            with contextlib.suppress(OSError):
                self._lock_path.unlink()
        self._socket.close()

    def send(self, request: Request) -> None:
        self._socket.send(protocol.encode(self.address.epoch, request), zmq.NOBLOCK)

    def check(self) -> None:
        if protocol.find_daemon(self._home) != self.address:
            raise DaemonLost

    def poll(self) -> Reply | None:
        """The next reply if there is one. A refusal is raised."""
        return self._next() if has_message(self._socket) else None

    def receive(self, patience_s: float | None = None) -> Reply:
        """Waits while the daemon lives, or at most `patience_s` for what takes it no time."""
        waited_s, warn_at_s = 0.0, LONG_WAIT_S
        while True:
            started = time.monotonic()
            try:
                with waiting():
                    return self._next()
            except zmq.Again:
                self.check()
            # Time for which this process was itself stopped says nothing about the daemon.
            waited_s += min(time.monotonic() - started, CHECK_MS / 1000)
            if self._warn and waited_s > warn_at_s:
                warn_at_s *= 10
                self._warn(f"Still waiting for the daemon, whose log may say why: {self._home.log}")
            if patience_s is not None and waited_s > patience_s:
                raise DaemonError(
                    f"The daemon (pid {self.address.pid}) does not answer: "
                    "run `deltafind stop` and try again."
                )

    def _next(self) -> Reply:
        epoch, reply = protocol.decode_reply(self._socket.recv())
        if epoch != self.address.epoch or isinstance(reply, protocol.Unknown):
            raise DaemonLost
        if isinstance(reply, protocol.Refused):
            raise reply.error()
        return reply
