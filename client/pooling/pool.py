"""This process's membership of a pool, which lasts as long as the process."""

import atexit
import contextlib
import os
import signal
import sys
import threading
from typing import NoReturn

from deltafin.client.awake import awake
from deltafin.client.pooling.handshake import meet
from deltafin.client.pooling.links import Branches, HostLink, Traffic
from deltafin.client.pooling.rank import HostRank
from deltafin.client.pooling.watchdog import LAST_WORDS_S, Ending, Watchdog

GRACE_S = 2.0
"""For a command to notice by itself that the pool has ended."""
SAVING_S = 30.0
"""For a leader that is told to stop to save its unfinished work."""


class Pool:
    def __init__(self, place: HostRank, ends_process: bool) -> None:
        """With `ends_process`, a loss also ends a leader that is idle or busy by itself."""
        met = meet(place)
        self.place = place
        self.watchdog = watchdog = Watchdog(place, met.pulses)
        self.is_in_use = False
        self._ring = met.ring
        self._ends_process = ends_process
        self._is_leaving = threading.Event()
        self._links = {h: HostLink(h, wire, met.ring, watchdog) for h, wire in met.wires.items()}
        self.parent = self._links[place.parent] if place.parent else None
        self.branches = Branches({self._links[hosts[0]]: hosts for hosts in place.branches})
        # Even between answers, since one host that falls asleep ends the pool.
        self._awake = contextlib.ExitStack()
        self._awake.enter_context(awake())
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_terminate)
        if self.parent:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # The leader decides what it means.
        atexit.register(self._leave)
        watchdog.start(_exit if self.parent else self._on_end)

    @property
    def traffic(self) -> Traffic:
        counts = [link.traffic for link in self._links.values()]
        return Traffic(sum(c.messages for c in counts), sum(c.bytes for c in counts))

    def _leave(self) -> None:
        self._is_leaving.set()
        name = self.place.name(self.place.host)
        self.watchdog.end(Ending(f"{name} has exited: see what it said." if self.parent else None))
        self.watchdog.wait(2 * LAST_WORDS_S)

    def _on_end(self, ending: Ending) -> None:
        self._ring.sever()
        for link in self._links.values():
            link.sever()
        self._awake.close()
        if ending.problem and self._ends_process and not self._is_leaving.wait(GRACE_S):
            os.kill(os.getpid(), signal.SIGTERM)

    def _on_terminate(self, *_: object) -> None:
        """`mlx.launch` sends this to all hosts when one has failed, so the cause is on its way."""
        problem = f"{self.place.name(self.place.host)} was told to stop: start the pool again."
        self.watchdog.end(Ending(problem), after_s=LAST_WORDS_S)
        # The error may be caught, and `mlx.launch` waits for this process without a limit.
        limit = threading.Timer(SAVING_S, os._exit, [128 + signal.SIGTERM])
        limit.daemon = True
        limit.start()
        # A second error would break off the saving of unfinished work.
        if not self.parent and not self.watchdog.has_raised:
            raise self.watchdog.error()


def _exit(ending: Ending) -> NoReturn:
    """At once, whatever a worker is in: its daemon sees the client's lock come free."""
    if ending.cuts_off:
        with contextlib.suppress(OSError, ValueError):
            print(f"error: {ending.problem}", file=sys.stderr, flush=True)
    os._exit(1 if ending.cuts_off else 0)
