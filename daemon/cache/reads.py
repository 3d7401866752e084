"""One model's reads: the plain ones on native threads, and all others through `Source.load`."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from deltafin.daemon.cache.readers import Outcome, Read, ReadQueue
from deltafin.daemon.cache.records import CacheEntry
from deltafin.tiers.catalog.payload import Starts
from deltafin.tiers.drives.volumes import READERS
from deltafin.tiers.errors import DeltafinError
from deltafin.tiers.names.origin import Hub
from deltafin.tiers.sources.source import Source, Tier
from deltafin.tiers.system.direct_reads import DirectRead, new_readers

log = logging.getLogger(__name__)

REMOTE_READERS = 8


@dataclass(eq=False, slots=True)
class Reading:
    entry: CacheEntry
    slot: memoryview
    hub: Hub
    urgency: int
    packs: bool
    """Whether the unit is to arrive packed."""
    tier: Tier = Tier.DRIVE
    direct: DirectRead | None = None
    read: Any = None
    """A native read if it is `direct`, and else a `Read`."""
    running_s: float = 0.0
    given_up: "Future[None] | None" = None


class Reads:
    """Only the daemon's own thread may use it."""

    def __init__(self, source: Source, bell: int, ring: Callable[[], None]) -> None:
        """Writing to `bell`, or calling `ring`, wakes that thread."""
        self.all: dict[CacheEntry, Reading] = {}
        self.per_drive = READERS
        self.direct_count = 0
        """While there are any, `finished` is due every millisecond, since not all of them ring."""
        self._source, self._ring = source, ring
        self._queues = {tier: ReadQueue(tier.value) for tier in (Tier.DRIVE, Tier.REMOTE)}
        self._over: deque[tuple[Reading, Outcome]] = deque()
        self._native: Any = None
        self._threads, self._is_due = 0, False
        try:
            self._native = new_readers(bell)
        except ImportError as error:
            log.warning("Reads take more CPU, since the native readers are missing (%s).", error)

    def readers(self, tier: Tier) -> int:
        local = self._source.readers * self.per_drive // READERS
        return local if tier is Tier.DRIVE else REMOTE_READERS

    def start(
        self, entry: CacheEntry, slot: memoryview, hub: Hub, urgency: int, packs: bool = False
    ) -> Reading:
        reading = self.all[entry] = Reading(entry, slot, hub, urgency, packs)
        direct = self._native and self._source.direct(entry.unit, len(slot), packs)
        if not direct:
            self._load(reading)
            return reading
        if not self.direct_count:
            self._resize()
        reading.direct = direct
        reading.read = self._native.submit(reading, urgency, slot, *direct[:3])
        self.direct_count += 1
        self._is_due = True
        return reading

    def begin(self) -> None:
        """Due after any `start`, before the daemon's thread waits."""
        if self._is_due:
            self._is_due = False
            self._native.wake()

    def hurry(self, reading: Reading, urgency: int) -> None:
        reading.urgency = min(urgency, reading.urgency)
        if reading.direct:
            self._native.hurry(reading.read, urgency)
        else:
            self._queues[reading.tier].submit(reading.read, urgency)

    def cancel(self, reading: Reading) -> bool:
        """Drops a read if it has not begun."""
        if not (self._native.cancel(reading.read) if reading.direct else reading.read.take()):
            return False
        if reading.direct:
            self._accepts(reading, None)
        del self.all[reading.entry]
        reading.read = None  # The two refer to each other, and hold a view of the slot.
        return True

    def finished(self) -> Iterator[tuple[Reading, Outcome | Starts]]:
        """A native read that went well gives only its extents' starts."""
        for reading, checksum in self._native.take() if self._native else ():
            starts = reading.direct.starts
            if reading.given_up:
                reading.direct.accept(reading.slot, None)
                reading.given_up.set_result(None)
            elif self._accepts(reading, checksum):
                del self.all[reading.entry]
                yield reading, starts
            else:
                key = self._source.catalog.key(reading.entry.unit)
                log.warning("A read of unit %s failed or was damaged, and is made again.", key)
                self._load(reading)
        while self._over:
            reading, outcome = self._over.popleft()
            del self.all[reading.entry]
            reading.read = None
            yield reading, outcome

    def watch(self, passed_s: float) -> None:
        """Gives up the native reads of a drive that hangs. Call it at every tick of the clock."""
        if self.direct_count:
            self._resize()
        guarded = [
            (reading, reading.direct.guard)
            for reading in self.all.values()
            if reading.direct and reading.direct.guard and not reading.given_up
        ]
        for reading, _ in guarded:
            reading.running_s += passed_s * self._native.is_running(reading.read)
        hung = {g for reading, g in guarded if g.is_hung or reading.running_s > g.patience_s}
        stuck = [(reading, guard) for reading, guard in guarded if guard in hung]
        # Those that wait go first, or the threads that replace the hung ones would take them.
        waiting = [reading for reading, _ in stuck if self._native.cancel(reading.read)]
        for reading, guard in stuck:
            if self._native.abandon(reading.read):
                log.warning("%s", guard.complaint)
                reading.given_up = Future()
                guard.give_up(reading.given_up)
                self.direct_count -= 1
                self._over.append((reading, reading.given_up))
        for reading in waiting:
            self._accepts(reading, None)
            self._load(reading)

    def close(self) -> None:
        for queue in self._queues.values():
            queue.close()
        if self._native:
            self._native.resize(0)

    def _resize(self) -> None:
        if (threads := self.readers(Tier.DRIVE)) != self._threads:
            self._native.resize(threads)
            self._threads = threads

    def _accepts(self, reading: Reading, checksum: int | None) -> bool:
        direct, reading.direct = reading.direct, None
        assert direct
        self.direct_count -= 1
        try:
            return direct.accept(reading.slot, checksum)
        except DeltafinError:
            return False  # `load` meets it again, and reports it.

    def _load(self, reading: Reading) -> None:
        def done(outcome: Outcome) -> None:
            self._over.append((reading, outcome))
            self._ring()

        source, unit = self._source, reading.entry.unit
        if reading.read is None and not source.is_local(unit):
            reading.tier = Tier.REMOTE
        load = source.load_packed if reading.packs else source.load
        reading.read = Read(partial(load, unit, reading.slot, reading.hub), done)
        queue = self._queues[reading.tier]
        queue.resize(self.readers(reading.tier))
        queue.submit(reading.read, reading.urgency)
