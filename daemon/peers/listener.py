"""The TCP socket that other hosts reach: it admits allowed keys, and sends without a copy."""

import contextlib
import logging
import os
import socket
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import zmq

from deltafin.daemon import protocol
from deltafin.daemon.peers.keys import Keys, as_z85, from_z85
from deltafin.daemon.peers.sockets import MORE, new_context, new_socket, resolve
from deltafin.daemon.protocol.address import RELEASE
from deltafin.daemon.protocol.remote import CHUNK, LARGEST_REMOTE_REQUEST, RemoteReply
from deltafin.tiers.errors import DaemonError, DeltafinError

log = logging.getLogger(__name__)

LOGGED_STRANGERS = 20
HANDSHAKE_MS = 10_000


@dataclass(frozen=True)
class Caller:
    """One connection."""

    route: bytes
    key: str
    descriptor: int
    peer: tuple[str, int] | None

    def cut(self) -> None:
        """ZeroMQ cannot drop one connection, but it drops one that is shut down under it."""
        with contextlib.suppress(OSError), _borrowed(self.descriptor) as connection:
            # The descriptor may be another connection's by now.
            if connection.getpeername()[:2] == self.peer:
                connection.shutdown(socket.SHUT_RDWR)


@dataclass(eq=False)
class PendingSend:
    """An answer that ZeroMQ may still be reading from."""

    caller: Caller
    trackers: deque[zmq.MessageTracker] = field(default_factory=deque)
    moved_at: float = field(default_factory=time.monotonic)

    def is_done(self, now: float) -> bool:
        while self.trackers and self.trackers[0].done:
            self.trackers.popleft()
            self.moved_at = now
        return not self.trackers


class Authenticator:
    """Knows the allowed keys. ZeroMQ's authenticator calls `callback` on a thread of its own."""

    def __init__(self, keys: Keys) -> None:
        self.names: dict[str, str] = {}
        self.problem: str | None = None
        self.refused = 0
        self._keys = keys
        self.refresh()

    def refresh(self) -> None:
        try:
            self.names = {key: name for name, key in self._keys.peers().allowed.items()}
            self.problem = None
        except DeltafinError as error:
            self.names, self.problem = {}, f"No host is let in. {error}"

    def callback(self, domain: str, z85_key: bytes) -> bool:
        self.refresh()
        if (key := from_z85(z85_key)) in self.names:
            return True
        self.refused += 1
        if self.refused <= LOGGED_STRANGERS:
            log.warning("Refused a host with the key %s, which is not allowed", key)
        return False


class Listener:
    def __init__(self, address: str, keys: Keys, find: Callable[[str], str] = resolve) -> None:
        from zmq.auth.thread import ThreadAuthenticator  # It imports asyncio, which is slow.

        secret, self.key, self.authenticator = keys.secret(), keys.public(), Authenticator(keys)
        self._context = new_context()
        self._zap = ThreadAuthenticator(self._context)
        self._zap.start()
        self._zap.configure_curve_callback(credentials_provider=self.authenticator)
        self.socket = new_socket(self._context, zmq.ROUTER)
        try:
            endpoint = find(address)
            self.socket.curve_secretkey = as_z85(secret)
            self.socket.curve_server = True
            self.socket.ipv6 = "[" in endpoint
            self.socket.router_mandatory = True
            self.socket.maxmsgsize = LARGEST_REMOTE_REQUEST
            self.socket.handshake_ivl = HANDSHAKE_MS
            self.socket.rcvhwm = 16
            self.socket.sndhwm = 0  # Each host's credit bounds what is queued for it.
            self.socket.bind(endpoint)
        except (zmq.ZMQError, OSError) as error:
            self.close()
            why = (error.strerror or "").partition(" (addr")[0]
            raise DaemonError(
                f"Cannot listen at {address} ({why}): "
                "give a free port, and one of this host's addresses or * for all."
            ) from error
        self.address = self.socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def close(self) -> None:
        """When it returns, ZeroMQ reads from no slot."""
        self.socket.close()
        self._zap.stop()
        self._context.term()

    def receive(self) -> tuple[Caller, bytes | None] | None:
        """A message of several frames is no request, and comes without its bytes."""
        try:
            route = self.socket.recv(zmq.NOBLOCK)
        except zmq.Again:
            return None
        frame = last = self.socket.recv(copy=False)
        while last.more:
            last = self.socket.recv(copy=False)
        descriptor, peer = int(frame.get(zmq.SRCFD)), None
        with contextlib.suppress(OSError), _borrowed(descriptor) as connection:
            if connection.family in (socket.AF_INET, socket.AF_INET6):
                peer = connection.getpeername()[:2]
        key = from_z85(str(frame.get("User-Id")))
        return Caller(route, key, descriptor, peer), None if frame.more else frame.bytes

    def send(
        self, caller: Caller, reply: RemoteReply, extents: Iterable[memoryview] = ()
    ) -> PendingSend:
        chunks = [part[at : at + CHUNK] for part in extents for at in range(0, len(part), CHUNK)]
        sending = PendingSend(caller)
        with contextlib.suppress(zmq.ZMQError):  # The caller is gone.
            for chunk in (memoryview(protocol.encode(RELEASE, reply)), *chunks):
                self.socket.send(caller.route, MORE)
                frame = zmq.Frame(chunk, track=True, copy=False)
                assert frame.tracker
                sending.trackers.append(frame.tracker)
                self.socket.send(frame, zmq.NOBLOCK, copy=False)
        return sending


def _borrowed(descriptor: int) -> socket.socket:
    duplicate = os.dup(descriptor)
    try:
        return socket.socket(fileno=duplicate)
    except OSError:
        os.close(duplicate)
        raise
