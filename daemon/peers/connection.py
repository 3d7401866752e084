"""Connections to another host's daemon, which are made anew when they are lost."""

import contextlib
import functools
import time
import weakref
from collections.abc import Callable, Iterable
from typing import TypeVar

import zmq
from zmq.utils.monitor import recv_monitor_message

from deltafin.daemon import protocol
from deltafin.daemon.peers.keys import Keys, allow_command, as_z85, trust_command
from deltafin.daemon.peers.sockets import new_context, new_socket, resolve
from deltafin.daemon.protocol import Refused
from deltafin.daemon.protocol.address import RELEASE
from deltafin.daemon.protocol.remote import CHUNK, RemoteReply, RemoteRequest
from deltafin.daemon.protocol.wire import decode_remote_reply
from deltafin.tiers.errors import DaemonError, DeltafinError
from deltafin.tiers.sizes import KIB

CONNECT_S = 5.0
SILENCE_S = 10.0
PATIENCE_S = 30.0
"""How long a lost host is tried again. A service takes up to ten seconds to come back."""
RETRY_S = 0.25

_HANDSHAKE = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
_context = functools.cache(new_context)

Result = TypeVar("Result")


class Lost(DaemonError):
    """The connection is of no more use, and a new one may work."""


class PeerConnection:
    """For one request at a time, so that whatever arrives is its answer."""

    def __init__(self, address: str, keys: Keys) -> None:
        self._address = address
        if not (theirs := keys.peers().trusted.get(address)):
            raise DaemonError(f"The key of {address} is not known: {_how_to_trust(address)}.")
        secret, public = keys.secret(), keys.public()
        try:
            endpoint = resolve(address)
        except OSError as error:
            raise Lost(f"{address} cannot be found ({error.strerror}): check its name.") from error
        self._socket = new_socket(_context(), zmq.DEALER)
        self._socket.curve_secretkey, self._socket.curve_publickey = as_z85(secret), as_z85(public)
        self._socket.curve_serverkey = as_z85(theirs)
        self._socket.ipv6 = "[" in endpoint
        self._socket.reconnect_ivl = -1
        self._socket.maxmsgsize = CHUNK + KIB
        self._socket.rcvhwm = 16
        events = _HANDSHAKE | zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED
        self._monitor = self._socket.get_monitor_socket(events)
        self.close = weakref.finalize(self, _close, self._socket, self._monitor)
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(self._monitor, zmq.POLLIN)
        try:
            self._socket.connect(endpoint)
            self._shake_hands(public)
        except BaseException:
            self.close()
            raise

    @property
    def is_lost(self) -> bool:
        return bool(self._monitor.poll(0))

    def ask(self, request: RemoteRequest, silence_s: float | None = None) -> RemoteReply:
        """A refusal is raised."""
        with contextlib.suppress(zmq.Again):  # It is closed, as the wait finds.
            self._socket.send(protocol.encode(RELEASE, request), zmq.NOBLOCK)
        self._wait(silence_s or SILENCE_S)
        try:
            _, reply = decode_remote_reply(self._socket.recv(zmq.NOBLOCK))
        except DeltafinError as error:
            raise DaemonError(
                f"{self._address} does not answer as release {RELEASE}: use one on both hosts."
            ) from error
        if isinstance(reply, Refused):
            words = "".join(letter for letter in reply.message if letter.isprintable())
            raise Refused(reply.kind, f"{self._address}: {words}").error()
        return reply

    def fill(self, extents: Iterable[memoryview]) -> None:
        """Takes the bytes that follow a parcel."""
        for extent in extents:
            for start in range(0, len(extent), CHUNK):
                chunk = extent[start : start + CHUNK]
                self._wait(SILENCE_S)
                if self._socket.recv_into(chunk, flags=zmq.NOBLOCK) != len(chunk):
                    raise self.damaged()

    def lost(self, what: str) -> Lost:
        return Lost(f"{self._address} {what}: check the network, and `deltafind status` there.")

    def damaged(self) -> Lost:
        return Lost(f"{self._address} sends damaged bytes: run `deltafin verify` there.")

    def _shake_hands(self, own_key: str) -> None:
        address, has_event = self._address, self._monitor.poll(round(CONNECT_S * 1000))
        event = recv_monitor_message(self._monitor)["event"] if has_event else zmq.EVENT_CLOSED
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            raise DaemonError(
                f"{address} does not allow this host's key: run `{allow_command(own_key)}` there."
            )
        if event == zmq.EVENT_CLOSED:
            raise Lost(
                f"{address} cannot be reached: check the network, and that `deltafind start "
                "--listen` runs there."
            )
        if event != zmq.EVENT_HANDSHAKE_SUCCEEDED:
            raise Lost(
                f"{address} does not have the key that is trusted for it, or is no daemon: "
                f"{_how_to_trust(address)}."
            )

    def _wait(self, silence_s: float) -> None:
        if self._socket not in dict(self._poller.poll(round(silence_s * 1000))):
            raise self.lost("closed the connection" if self.is_lost else "does not answer")


class PeerConnections:
    """Any thread may use it, and gets a connection to itself."""

    def __init__(self, address: str, keys: Keys) -> None:
        self.address = address
        self._keys = keys
        self._idle: list[PeerConnection] = []
        self._lost_at: float | None = None
        """Shared, so that the reads which wait in a queue do not each take the whole patience."""

    def use(
        self, talk: Callable[[PeerConnection], Result], patience_s: float | None = None
    ) -> tuple[Result, bool]:
        """What `talk` gives, and whether it had to be begun again."""
        give_up_at = None
        while True:
            try:
                result = self._try(talk)
            except Lost:
                # After a change of network the others are dead too, and each would take SILENCE_S.
                self._close_idle()
                now = time.monotonic()
                lost_at = self._lost_at = self._lost_at or now
                give_up_at = give_up_at or lost_at + (patience_s or PATIENCE_S)
                if now >= give_up_at:
                    raise
                time.sleep(RETRY_S)
            else:
                self._lost_at = None
                return result, give_up_at is not None

    def _try(self, talk: Callable[[PeerConnection], Result]) -> Result:
        connection = self._take()
        try:
            result = talk(connection)
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)
        return result

    def _close_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _take(self) -> PeerConnection:
        with contextlib.suppress(IndexError):
            while (connection := self._idle.pop()).is_lost:
                connection.close()
            return connection
        return PeerConnection(self.address, self._keys)


def _how_to_trust(address: str) -> str:
    return f"run `{trust_command(address, 'KEY')}`, with the key that `deltafind keys` shows there"


def _close(connected: "zmq.Socket[bytes]", monitor: "zmq.Socket[bytes]") -> None:
    # In this order: an event for a closed monitor would block an I/O thread.
    connected.disable_monitor()
    monitor.close(linger=0)
    connected.close()
