"""How fast a drive or a link delivers, and which copy of a unit will therefore finish first."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence

from deltafin.tiers.sizes import MIB
from deltafin.tiers.system.direct_io import ALIGNMENT

MEMORY_S = 2.0
"""Of busy time: the speed follows a drive that heats up or is shared."""
SMALLEST_PART = MIB
WORTH_SPLITTING = 0.8
"""With long queues a split finishes hardly sooner, and only costs calls."""


class Throughput:
    """Bytes delivered over the time in which some read was under way."""

    def __init__(self, speed: float) -> None:
        self.speed = speed
        self.queued = self.delivered = 0
        self._lock = threading.Lock()
        self._since = self._busy_s = 0.0
        self._bytes = 0

    def begin(self, size: int) -> None:
        with self._lock:
            if not self.queued:
                self._since = time.monotonic()
            self.queued += size

    def end(self, size: int, is_delivered: bool) -> None:
        with self._lock:
            now = time.monotonic()
            self.queued -= size
            if is_delivered:
                self._busy_s += now - self._since
                self._bytes += size
                self.delivered += size
            self._since = now
            # In spans, since reads that overlap finish in bursts.
            if self._busy_s > MEMORY_S / 8:
                weight = min(0.5, self._busy_s / MEMORY_S) if self.speed else 1.0
                self.speed += weight * (self._bytes / self._busy_s - self.speed)
                self._busy_s, self._bytes = 0.0, 0

    @contextlib.contextmanager
    def reading(self, size: int, has_begun: bool = False) -> Iterator[None]:
        is_delivered = False
        if not has_begun:
            self.begin(size)
        try:
            yield
            is_delivered = True
        finally:
            self.end(size, is_delivered)


def schedule(size: int, copies: Sequence[tuple[float, int]]) -> list[tuple[int, int, int]]:
    """Which copies to read, as (copy, offset, length). Each has a speed and queued bytes."""
    whole = [(queued + size) / speed for speed, queued in copies]
    best = whole.index(min(whole))
    chosen = list(range(len(copies)))
    while len(chosen) > 1:
        speeds, queues = zip(*(copies[copy] for copy in chosen), strict=True)
        finish = (size + sum(queues)) / sum(speeds)
        shares = [finish * speed - queued for speed, queued in zip(speeds, queues, strict=True)]
        if min(shares) < SMALLEST_PART:
            del chosen[shares.index(min(shares))]
        elif finish > WORTH_SPLITTING * whole[best]:
            break
        else:
            cuts = [int(sum(shares[:n])) // ALIGNMENT * ALIGNMENT for n in range(len(chosen))]
            ends = [*cuts[1:], size]
            return [(c, cut, end - cut) for c, cut, end in zip(chosen, cuts, ends, strict=True)]
    return [(best, 0, size)]


def balance(
    reads: Sequence[tuple[int, list[int]]], drives: Sequence[tuple[float, int]]
) -> list[int]:
    """A drive for each whole read, so that all end together as nearly as they can.

    A read has a size and the drives with a copy. A drive has a speed and queued bytes.
    """
    queues, chosen = [queued for _, queued in drives], list[int]()
    for size, copies in reads:
        # An earlier read may move to its other copy to make way, and so may one from there.
        ways: dict[int, int | None] = dict.fromkeys(copies)
        reached = list(copies)
        for drive in reached:
            for read in (read for read, there in enumerate(chosen) if there == drive):
                new = [other for other in reads[read][1] if other not in ways]
                ways |= dict.fromkeys(new, read)
                reached += new
        drive = min(reached, key=lambda each: (queues[each] + size) / drives[each][0])
        while (moved := ways[drive]) is not None:
            queues[drive] += reads[moved][0]
            drive, chosen[moved] = chosen[moved], drive
            queues[drive] -= reads[moved][0]
        queues[drive] += size
        chosen.append(drive)
    return chosen
