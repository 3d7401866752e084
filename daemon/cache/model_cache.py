"""One model's part of the cache: its lease table, joined to real segments and real reads."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from deltafin.daemon.cache.budget import SLACK, Need
from deltafin.daemon.cache.lease_table import LeaseTable
from deltafin.daemon.cache.prefetch import Prefetch
from deltafin.daemon.cache.prefetch_policy import Precision, Timing
from deltafin.daemon.cache.readers import GUESS, Outcome
from deltafin.daemon.cache.reads import Reading, Reads
from deltafin.daemon.cache.records import CacheEntry, Cause, Holder, Slot, TierUsage
from deltafin.daemon.cache.segments import Segments
from deltafin.daemon.models.open_model import OpenModel
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.errors import BudgetError
from deltafin.tiers.sizes import GIB, format_size
from deltafin.tiers.sources.source import Loaded, Tier

log = logging.getLogger(__name__)

SEGMENTS_PER_SHARE = 16  # Memory is taken and given back in steps of about this part.
STARVATION_S = 1.0


@dataclass
class ModelStats:
    """What was measured of a model. It outlasts the model's cache."""

    id: str
    name: str
    usage: TierUsage = field(default_factory=TierUsage)
    precision: Precision = field(default_factory=Precision)


@dataclass
class CacheResources:
    """What all models' caches have in common."""

    segments: Segments
    post: Callable[[Callable[[], None]], None]
    """Runs a function on the thread that owns all state."""
    bell: int
    """A byte that is written to it wakes that thread."""
    warn: Callable[["ModelCache", str], None]
    limit: int = 0
    """The most that all segments may hold."""
    units_read: Counter[str] = field(default_factory=Counter)
    bytes_read: Counter[str] = field(default_factory=Counter)
    stats: dict[str, ModelStats] = field(default_factory=dict)


class ModelCache:
    def __init__(self, model: OpenModel, resources: CacheResources) -> None:
        self.model = model
        self.table = LeaseTable(_kinds(model), model.catalog.layers, self)
        self.quota = 0
        self._units = int(model.owned.sum())
        self.reads = Reads(model.source, resources.bell, partial(resources.post, lambda: None))
        self._resources = resources
        self._timings = {tier: Timing() for tier in (Tier.DRIVE, Tier.REMOTE)}
        manifest = model.manifest
        stats = resources.stats.setdefault(model.id, ModelStats(model.id, manifest.name))
        self._usage = stats.usage
        self._sizes: list[int] = model.catalog.sizes.tolist()
        self._first_expert = len(model.catalog) - len(model.catalog.of_kind(Kind.EXPERT))
        readers = self.reads.readers
        self.prefetch = Prefetch(model, self.table, stats.precision, self._timings, readers)
        self._live: dict[int, int] = {}
        """Each segment's number of slots, the newest last."""
        self._overdraft: list[int] = []
        self._retiring: list[int] = []
        self._starved_since: float | None = None
        self._is_full = False
        """Until the next `set_quota`, which follows whatever frees memory."""
        self._now = 0.0
        """One time for all that a turn of the loop does, which spares the timings most steps."""

    @property
    def is_empty(self) -> bool:
        return not (self.table.holders or self._live or self._overdraft or self._retiring)

    def close(self) -> None:
        self.reads.close()

    def need(self) -> Need:
        least = self.table.reserved
        most = self._units + least + SLACK if least else sum(self._live.values())
        return Need(self.model.slot_size, least, most, in_use=bool(least))

    def set_quota(self, slots: int) -> None:
        self.quota, self._is_full = slots, False
        while sum(self._live.values()) > slots:
            self._retire(self._live.popitem()[0])
        hung = sum(slot.segment in self._live for slot in self.table.slots.hung)
        capacity = sum(self._live.values()) + self._room() - hung
        self.table.resize(capacity)
        if self._overdraft and not hung:  # Or each larger reserve would starve for a second.
            busy = sum(not entry.is_idle for entry in self.table.entries.values())
            if capacity - busy >= self.table.reserved:
                while self._overdraft:
                    self._retire(self._overdraft.pop())

    def drained(self) -> list[int]:
        """Takes the retired segments that have become empty."""
        empty = [number for number in self._retiring if not self.table.slots.occupied[number]]
        for number in empty:
            self._retiring.remove(number)
            del self.table.slots.occupied[number]
        return empty

    def relieve(self, now: float) -> None:
        """A stopped client or a hung read can sit on memory for ever, and must block nobody.

        A reserve that stays unmet is therefore made up beyond the budget, a slot at a time.
        """
        if not self.table.is_starved:
            self._starved_since = None
        elif self._starved_since is None:
            self._starved_since = now
        elif now - self._starved_since > STARVATION_S:
            self._starved_since = None
            if len(self._overdraft) < self.table.reserved + len(self.table.slots.hung):
                self._overdraw()

    def serve(self) -> None:
        self._now = time.monotonic()
        self.table.serve()
        self.reads.begin()

    def read_unasked(self) -> None:
        self._now = time.monotonic()
        self.prefetch.advance(self._now)
        self.reads.begin()

    def grow(self) -> list[Slot]:
        if self._is_full:
            return []
        size = self.model.slot_size
        step = max(1, min(self.quota // SEGMENTS_PER_SHARE, GIB // size))
        count = min(step, self._room())
        if not count:
            self._is_full = True
            return []
        try:
            number = self._resources.segments.make(count * size)
        except BudgetError as error:
            self._resources.warn(self, str(error))
            return []
        self._live[number] = count
        return [Slot(number, index * size) for index in range(count)]

    def read(self, entry: CacheEntry, holder: Holder, urgency: int) -> None:
        if reading := self.reads.all.get(entry):
            was_guess = reading.urgency == GUESS
            self.reads.hurry(reading, urgency)
            if not was_guess:
                return
        else:
            slot = self._resources.segments.view(*entry.slot, self.model.slot_size)
            reading = self.reads.start(entry, slot, holder.hub, urgency)
        self._timings[reading.tier].begin(entry, urgency != GUESS, self._now)

    def guess(self, entry: CacheEntry, holder: Holder) -> None:
        self._usage.guesses_read += entry.cause is Cause.GUESS
        self._usage.refilled += entry.cause is Cause.REFILL
        self.read(entry, holder, GUESS)

    def cancel(self, entry: CacheEntry) -> bool:
        reading = self.reads.all[entry]
        if is_cancelled := self.reads.cancel(reading):
            self._timings[reading.tier].end(entry, self._now, has_run=False)
        return is_cancelled

    def count(self, entry: CacheEntry, tier: str) -> None:
        self._usage.bytes[tier] += self._sizes[entry.unit]
        if entry.unit >= self._first_expert:
            self._usage.experts[tier] += 1
            self._usage.guesses_used += entry.cause is Cause.GUESS

    def count_reused(self, size: int) -> None:
        if size:
            self._usage.bytes["memory"] += size

    def finish_reads(self) -> None:
        now = self._now = time.monotonic()
        drive, count, size = self._timings[Tier.DRIVE], 0, 0
        for reading, result in self.reads.finished():
            if isinstance(result, list):
                entry = reading.entry
                drive.end(entry, now, True)
                count, size = count + 1, size + self._sizes[entry.unit]
                self.table.loaded(entry, result, "drive")
            else:
                self._finish(reading, result)
        if count:
            self._resources.units_read["drive"] += count
            self._resources.bytes_read["drive"] += size

    def _finish(self, reading: Reading, result: Outcome) -> None:
        entry, resources = reading.entry, self._resources
        self._timings[reading.tier].end(entry, self._now, has_run=isinstance(result, Loaded))
        is_local = isinstance(result, Loaded) and result.tier is Tier.DRIVE
        if entry.cause is Cause.REFILL and not is_local:
            self.prefetch.end_refill()  # Or a drive that lost its files would have them fetched.
        if isinstance(result, Loaded):
            resources.units_read[result.tier.value] += 1
            resources.bytes_read[result.tier.value] += self._sizes[entry.unit]
            if result.warning:
                resources.warn(self, result.warning)
            self.table.loaded(entry, result.starts, result.tier.value)
        elif isinstance(result, str):
            self.table.failed(entry, result)
        else:
            self.table.hung(entry)
            self.set_quota(self.quota)
            result.add_done_callback(lambda _: resources.post(partial(self._returned, entry)))

    def _returned(self, entry: CacheEntry) -> None:
        self.table.slots.returned(entry.slot)
        self.set_quota(self.quota)

    def _room(self) -> int:
        """How many more slots may be made now."""
        unused = (self._resources.limit - self._resources.segments.used) // self.model.slot_size
        return max(0, min(self.quota - sum(self._live.values()), unused))

    def _retire(self, number: int) -> None:
        self._retiring.append(number)
        self.table.retire(number)

    def _overdraw(self) -> None:
        size = self.model.slot_size
        try:
            number = self._resources.segments.make(size)
        except BudgetError as error:
            self.table.refuse_waiting(str(error))
            return
        log.warning("Memory is held and not given back: using %s more", format_size(size))
        self._overdraft.append(number)
        self.table.slots.add([Slot(number, 0)])


def _kinds(model: OpenModel) -> list[Kind]:
    """Another host's matrix units count as looked up, so that none of them is pinned here."""
    return [
        Kind.LOOKUP if kind is Kind.MATRIX and not is_owned else kind
        for kind, is_owned in zip(model.catalog.kinds, model.owned.tolist(), strict=True)
    ]
