"""Work that the GPU has yet to finish, and the leases that must last until it has."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import mlx.core as mx

from deltafin.client.arrays import MappedSlot

STREAMED_PER_GROUP = 4
"""Leases that the daemon is waiting to have back. It reads ahead by up to 40."""
UNITS_PER_GROUP = 16


def start_work(*arrays: mx.array) -> None:
    mx.async_eval(*arrays)  # type: ignore[no-untyped-call]


@dataclass
class _Submission:
    work: list[mx.array] = field(default_factory=list)
    endings: list[Callable[[], None]] = field(default_factory=list)
    streamed: int = 0
    temporaries: int = 0


class GpuQueue:
    """Work goes to the GPU in groups, and the host waits only for the group before the latest.

    So the GPU never runs dry, and at most two groups hold leases and temporaries.
    """

    def __init__(self, room: int) -> None:
        """A group is full once its temporaries take `room` bytes."""
        self.lent: set[MappedSlot] = set()
        """The slots that stay good until work on them is done. Any other is read at once."""
        self._room = room
        self._groups = deque([_Submission()])

    def add(self, *arrays: mx.array, temporaries: int = 0) -> None:
        group = self._groups[-1]
        group.work += arrays
        group.temporaries += temporaries
        if group.temporaries >= self._room:
            self._send()

    def then(self, ending: Callable[[], None], is_streamed: bool) -> None:
        """Calls `ending` once everything added so far is evaluated."""
        group = self._groups[-1]
        group.endings.append(ending)
        group.streamed += is_streamed
        if group.streamed >= STREAMED_PER_GROUP or len(group.endings) >= UNITS_PER_GROUP:
            self._send()

    def settle(self) -> None:
        """Waits for all the work."""
        if self._groups[-1].work or self._groups[-1].endings:
            self._send()
        self._wait(leaving=0)

    def abandon(self) -> None:
        """As `settle`, after an exception: the leases are about to end in another way."""
        groups, self._groups = self._groups, deque([_Submission()])
        self.lent.clear()
        if work := [array for group in groups for array in group.work]:
            mx.eval(work)

    def _send(self) -> None:
        start_work(*self._groups[-1].work)
        self._groups.append(_Submission())
        self._wait(leaving=1)

    def _wait(self, leaving: int) -> None:
        while len(self._groups) > leaving + 1:
            mx.eval(self._groups[0].work)
            for ending in self._groups.popleft().endings:
                ending()
