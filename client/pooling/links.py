"""A host's connections to its neighbours: a socket for messages, and the ring for their arrays."""

import contextlib
import socket
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import msgspec
import numpy as np

from deltafin.client.arrays import Array
from deltafin.client.pooling.messages import Hint, HostReply, HostResult, Order
from deltafin.client.pooling.ring import Ring
from deltafin.client.pooling.watchdog import LAST_WORDS_S, Ending, Watchdog
from deltafin.tiers.sizes import KIB

_LENGTH = struct.Struct("<Q")
BUFFERED = 32 * KIB
"""An array that any TCP buffer holds goes before its message, so the receiver never spins."""
NOTHING: Array = np.zeros(0, np.float32)

Message = TypeVar("Message", Order, HostReply)


@dataclass
class Traffic:
    """On one host's own connections, in both directions. A message includes its array."""

    messages: int = 0
    bytes: int = 0


class HostLink:
    def __init__(self, host: int, wire: socket.socket, ring: Ring, watchdog: Watchdog) -> None:
        self.host = host
        self.traffic = Traffic()
        self.is_answer_due = False
        self._wire = wire
        self._ring = ring
        self._watchdog = watchdog

    def send(self, message: Order | HostReply, values: Array = NOTHING) -> None:
        data = msgspec.msgpack.encode(message)
        with self._whole():
            if 0 < values.nbytes <= BUFFERED:
                self._ring.send(values, self.host)
            self._wire.sendall(_LENGTH.pack(len(data)) + data)
            if values.nbytes > BUFFERED:
                self._ring.send(values, self.host)
            self.is_answer_due = isinstance(message, Order)
        self._count(data, values)

    def receive(self, kind: type[Message]) -> tuple[Message, Array]:
        """Sleeps for as long as the neighbour lives. An interrupt meanwhile loses nothing."""
        with contextlib.suppress(OSError):
            self._wire.recv(1, socket.MSG_PEEK)
        with self._whole():
            data = self._read(*_LENGTH.unpack(self._read(_LENGTH.size)))
            message = msgspec.msgpack.decode(data, type=kind)
            shape = _shape_after(message)
            values = self._ring.receive(shape, self.host) if shape else NOTHING
            self.is_answer_due = False
        self._count(data, values)
        return message, values

    def sever(self) -> None:
        with contextlib.suppress(OSError):
            self._wire.shutdown(socket.SHUT_RDWR)

    @contextlib.contextmanager
    def _whole(self) -> Iterator[None]:
        """After half a message, the rest would be taken for the next one's activations."""
        watchdog = self._watchdog
        watchdog.check()
        try:
            yield
        except (OSError, EOFError, RuntimeError) as error:
            watchdog.lose(self.host, "is lost, since its connection broke", LAST_WORDS_S)
            raise watchdog.error() from error
        except BaseException:
            watchdog.end(Ending("The pool was interrupted within a message: start it again."))
            raise

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := self._wire.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        return data

    def _count(self, data: bytes | bytearray, values: Array) -> None:
        self.traffic.messages += 1
        self.traffic.bytes += _LENGTH.size + len(data) + values.nbytes


def _shape_after(message: Order | HostReply) -> tuple[int, ...] | None:
    if isinstance(message, Order):
        return message.shape
    count = sum(part.values for part in message.parts)
    return (count,) if count else None


class Branches:
    """The hosts that get their orders from this one, or through it."""

    def __init__(self, beyond: dict[HostLink, list[int]]) -> None:
        self._beyond = beyond
        self._hints: dict[HostLink, list[Hint]] = {link: [] for link in beyond}

    @property
    def is_idle(self) -> bool:
        return not any(link.is_answer_due for link in self._beyond)

    def hint(self, hint: Hint) -> None:
        for hints in self._hints.values():
            hints.append(hint)

    def ask(self, order: Order, values: Array = NOTHING) -> None:
        self.collect()  # What a failed pass did not wait for.
        for link, beyond in self._beyond.items():
            if any(host in beyond for host in order.hosts):
                hints, self._hints[link] = self._hints[link], []
                link.send(msgspec.structs.replace(order, hints=hints), values)

    def collect(self) -> list[tuple[HostResult, Array]]:
        found = []
        for link in self._beyond:
            if link.is_answer_due:
                answer, values = link.receive(HostReply)
                for part in answer.parts:
                    found.append((part, values[: part.values]))
                    values = values[part.values :]
        return found
