"""Tells a lost host from a slow one, by a pulse that goes on whatever the host is working at."""

import contextlib
import selectors
import socket
import threading
import time
from collections.abc import Callable

import msgspec

from deltafin.client.pooling.rank import HostRank
from deltafin.tiers.errors import PoolError

TICK_S = 1.0
SILENT_TICKS = 20
"""Counted, not timed, so that hosts which were all suspended go on together."""
LAST_WORDS_S = 1.0
REMEDY = "start the pool again when it is back"


class Ending(msgspec.Struct, frozen=True, tag=True):
    """Why the pool is over. The first that a host hears of holds, and is passed on."""

    problem: str | None
    """None if the leader has finished."""
    cuts_off: bool = False
    """The leader cannot hear of it from here."""


class Note(msgspec.Struct, frozen=True, tag=True):
    """For the leader's user."""

    text: str
    is_warning: bool


_DECODER = msgspec.json.Decoder(Ending | Note)


class Watchdog:
    def __init__(self, place: HostRank, pulses: dict[int, socket.socket]) -> None:
        """`pulses` has a connection to each neighbour, which carries lines. A blank is a pulse."""
        self.ending: Ending | None = None
        self.has_raised = False
        self.on_note: Callable[[Note], None] = lambda note: None
        self._place = place
        self._pulses = pulses
        self._lock = threading.RLock()
        self._has_ended = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, on_end: Callable[[Ending], None]) -> None:
        """`on_end` runs on the watchdog's thread, once the neighbours have been told."""
        self._thread = threading.Thread(target=self._run, args=(on_end,), name="pool", daemon=True)
        self._thread.start()

    def note(self, note: Note) -> None:
        if parent := self._place.parent:
            self._tell(parent, msgspec.json.encode(note))
        else:
            with contextlib.suppress(Exception):  # A user's observer must not stop the pulse.
                self.on_note(note)

    def end(self, ending: Ending, after_s: float = 0.0) -> None:
        """With `after_s`, the true cause has time to arrive."""
        self._has_ended.wait(after_s)
        with self._lock:
            if self.ending is None:
                self.ending = ending
                for host, pulse in self._pulses.items():
                    self._tell(host, msgspec.json.encode(Ending(ending.problem)))
                    with contextlib.suppress(OSError):
                        pulse.shutdown(socket.SHUT_WR)
                self._has_ended.set()

    def lose(self, host: int, how: str, after_s: float = 0.0) -> None:
        problem = f"{self._place.name(host)} {how}: {REMEDY}."
        self.end(Ending(problem, cuts_off=host == self._place.parent), after_s)

    def error(self) -> PoolError:
        """Once there is an ending."""
        assert self.ending
        self.has_raised = True
        return PoolError(self.ending.problem or "The pool has been closed.")

    def check(self) -> None:
        if self.ending:
            raise self.error()

    def wait(self, seconds: float | None = None) -> None:
        if self._thread:
            self._thread.join(seconds)

    def _run(self, on_end: Callable[[Ending], None]) -> None:
        silent, unread = dict.fromkeys(self._pulses, 0), dict.fromkeys(self._pulses, b"")
        due = time.monotonic()
        with selectors.DefaultSelector() as selector:
            for host, pulse in self._pulses.items():
                selector.register(pulse, selectors.EVENT_READ, host)
            while self.ending is None:
                for key, _ in selector.select(max(0.0, due - time.monotonic())):
                    host, data = key.data, self._read(key.data)
                    *lines, unread[host] = (unread[host] + data).split(b"\n")
                    silent[host] = 0
                    for line in filter(None, lines):
                        self._hear(_DECODER.decode(line))
                    if not data:
                        self.lose(host, "is lost, since its process or its connection ended")
                if time.monotonic() >= due:
                    due = time.monotonic() + TICK_S
                    self._tick(silent)
        self._linger()
        on_end(self.ending)

    def _tick(self, silent: dict[int, int]) -> None:
        for host in silent:
            self._tell(host, b"")
            silent[host] += 1
            if silent[host] > SILENT_TICKS:
                self.lose(host, f"has not answered for {SILENT_TICKS * TICK_S:.0f} s")

    def _hear(self, message: Ending | Note) -> None:
        if isinstance(message, Ending):
            self.end(message)
        else:
            self.note(message)

    def _linger(self) -> None:
        """Until the neighbours have heard: closing on unread data may destroy what was sent."""
        for host, pulse in self._pulses.items():
            pulse.settimeout(LAST_WORDS_S)
            while self._read(host):
                pass

    def _read(self, host: int) -> bytes:
        try:
            return self._pulses[host].recv(1 << 16)
        except OSError:
            return b""

    def _tell(self, host: int, line: bytes) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._pulses[host].sendall(line + b"\n")
