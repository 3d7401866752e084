"""Makes the ring, checks that all hosts run one release, and connects each to its neighbours."""

import secrets
import socket
import struct
import threading
import time
from dataclasses import dataclass

from deltafin.client.pooling.rank import LEADER, HostRank
from deltafin.client.pooling.ring import Ring
from deltafin.daemon.protocol.address import RELEASE
from deltafin.tiers.errors import PoolError

PATIENCE_S = 60.0
GREETING_S = 5.0

# Every release must be able to read this, in order to refuse another.
_CARD = struct.Struct("<32s16sH")
"""A host's release, the secret that its listener asks for, and that listener's port."""
GREETING = struct.Struct("<16sH?")
"""The secret, the host that connects, and whether this is its pulse."""


@dataclass(frozen=True)
class Handshake:
    ring: Ring
    wires: dict[int, socket.socket]
    pulses: dict[int, socket.socket]


def meet(place: HostRank) -> Handshake:
    """On the main thread."""
    try:
        ring = Ring(place, PATIENCE_S)
        limit = threading.Timer(PATIENCE_S, ring.sever)
        limit.start()
        try:
            return _connect(place, ring)
        finally:
            limit.cancel()
    except (OSError, RuntimeError) as error:
        raise PoolError(
            f"{place.name(place.host)} could not reach its neighbours ({error}): check that "
            "every host starts Deltafin, has the address given for it, and lets the others in."
        ) from error


def _connect(place: HostRank, ring: Ring) -> Handshake:
    met, secret = Handshake(ring, {}, {}), secrets.token_bytes(16)
    with socket.create_server((place.ip(place.host), 0)) as listener:
        card = _CARD.pack(RELEASE.encode(), secret, listener.getsockname()[1])
        cards = [_CARD.unpack(each) for each in ring.gather(card)]
        _check_releases(place, [each[0].rstrip(b"\0").decode(errors="replace") for each in cards])
        if parent := place.parent:
            _, theirs, port = cards[parent - 1]
            for is_pulse, sockets in (False, met.wires), (True, met.pulses):
                sockets[parent] = socket.create_connection((place.ip(parent), port), PATIENCE_S)
                sockets[parent].sendall(GREETING.pack(theirs, place.host, is_pulse))
        admit(listener, secret, {branch[0] for branch in place.branches}, met)
    for each in (*met.wires.values(), *met.pulses.values()):
        each.settimeout(None)
        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return met


def admit(listener: socket.socket, secret: bytes, children: set[int], met: Handshake) -> None:
    """One deadline for all, or each stranger that calls would put it off."""
    deadline = time.monotonic() + PATIENCE_S
    while children - (met.wires.keys() & met.pulses.keys()):
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        listener.settimeout(left)
        caller, _ = listener.accept()
        caller.settimeout(GREETING_S)
        try:
            shown, host, is_pulse = GREETING.unpack(caller.recv(GREETING.size))
        except (OSError, struct.error):
            shown = b""
        if secrets.compare_digest(shown, secret):
            (met.pulses if is_pulse else met.wires)[host] = caller
        else:
            caller.close()


def _check_releases(place: HostRank, releases: list[str]) -> None:
    for host, release in enumerate(releases, start=1):
        if release == releases[0]:
            continue
        if place.host != LEADER:
            raise SystemExit(0)  # The leader says why, and a failure here would cut it short.
        raise PoolError(
            f"{place.name(host)} has Deltafin {release}, and the first host {releases[0]}: "
            "install one release on all."
        )
