"""Work that the GPU has yet to finish, and the leases that must last until it has."""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

STREAMED_PER_GROUP = 4
"""Leases that the daemon is waiting to have back. It reads ahead by up to 40."""
ARRAYS_PER_GROUP = 32


def start_work(*arrays: mx.array) -> None:
    mx.async_eval(*arrays)  # type: ignore[no-untyped-call]


@dataclass(slots=True)
class _Submission:
    work: list[mx.array] = field(default_factory=list)
    held: list[Any] = field(default_factory=list)
    streamed: int = 0
    temporaries: int = 0


class GpuQueue:
    """Work goes to the GPU in groups, and the host waits only for the group before the latest.

    So the GPU never runs dry, and at most two groups hold leases and temporaries.
    """

    def __init__(self, room: int) -> None:
        """A group is full once its temporaries take `room` bytes."""
        self.waited_s = 0.0
        self.faults = 0
        """MLX reports a GPU's error once and late, so no result from before it can be trusted."""
        self._room = room
        self._groups = deque([_Submission()])
        self._done: list[Any] = []

    def add(self, *arrays: mx.array, temporaries: int = 0) -> None:
        group = self._groups[-1]
        group.work += arrays
        group.temporaries += temporaries
        if group.temporaries >= self._room or len(group.work) >= ARRAYS_PER_GROUP:
            self._send(leaving=1)

    def start(self, *arrays: mx.array) -> None:
        """As `add`, for work that should not wait for its group."""
        self._groups[-1].work += arrays
        start_work(*arrays)

    def hold(self, leases: Iterable[Any], streamed: int) -> None:
        """`take_done` gives them back once everything added so far is evaluated."""
        group = self._groups[-1]
        group.held += leases
        group.streamed += streamed
        if group.streamed >= STREAMED_PER_GROUP:
            self._send(leaving=1)

    def take_done(self) -> list[Any]:
        done, self._done = self._done, []
        return done

    def settle(self, *arrays: mx.array) -> None:
        """Waits for these and all other work."""
        self._groups[-1].work += arrays
        self._send(leaving=0)

    def go_on(self) -> None:
        """Sends the work so far, since the host will be busy for a while."""
        if self._groups[-1].work:
            self._send(leaving=len(self._groups))

    def abandon(self) -> None:
        """As `settle`, after an exception: the leases are about to end in another way.

        If it is interrupted, it must be called again before they do.
        """
        try:
            mx.eval([array for group in self._groups for array in group.work])
        except RuntimeError:
            self.faults += 1
        self._groups, self._done = deque([_Submission()]), []

    def _send(self, leaving: int) -> None:
        groups = self._groups
        if groups[-1].work:
            start_work(*groups[-1].work)
        groups.append(_Submission())
        ending = list(groups)[: -1 - leaving]
        if work := [array for group in ending for array in group.work]:
            started = time.perf_counter()
            mx.eval(work)
            self.waited_s += time.perf_counter() - started
        for _ in ending:
            self._done += groups.popleft().held
