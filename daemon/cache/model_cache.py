"""One model's part of the cache: its lease table, joined to real segments and real reads."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from deltafin.daemon.cache.budget import SLACK, Need
from deltafin.daemon.cache.lease_table import LeaseTable
from deltafin.daemon.cache.prefetch import Prefetch
from deltafin.daemon.cache.prefetch_policy import Precision, Timing
from deltafin.daemon.cache.readers import GUESS, Outcome, Read, ReadQueue
from deltafin.daemon.cache.records import CacheEntry, Cause, Holder, Slot, TierUsage
from deltafin.daemon.cache.segments import Segments
from deltafin.daemon.models.open_model import OpenModel
from deltafin.daemon.protocol import Urgency
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.errors import BudgetError
from deltafin.tiers.names.origin import Hub
from deltafin.tiers.sizes import GIB, format_size
from deltafin.tiers.sources.source import Loaded, Tier

log = logging.getLogger(__name__)

SEGMENTS_PER_SHARE = 16  # Memory is taken and given back in steps of about this part.
STARVATION_S = 1.0
REMOTE_READERS = 8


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
        self.reads: dict[CacheEntry, tuple[Tier, Read]] = {}
        self._resources = resources
        self._queues = {tier: ReadQueue(tier.value) for tier in (Tier.DRIVE, Tier.REMOTE)}
        self._timings = {tier: Timing() for tier in self._queues}
        manifest = model.manifest
        stats = resources.stats.setdefault(model.id, ModelStats(model.id, manifest.name))
        self._usage = stats.usage
        self._sizes: list[int] = model.catalog.sizes.tolist()
        self.prefetch = Prefetch(model, self.table, stats.precision, self._timings, self._readers)
        self._live: dict[int, int] = {}
        """Each segment's number of slots, the newest last."""
        self._overdraft: list[int] = []
        self._retiring: list[int] = []
        self._starved_since: float | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.table.holders or self._live or self._overdraft or self._retiring)

    def close(self) -> None:
        for reads in self._queues.values():
            reads.close()

    def need(self) -> Need:
        least = self.table.reserved
        most = self._units + least + SLACK if least else sum(self._live.values())
        return Need(self.model.slot_size, least, most, in_use=bool(least))

    def set_quota(self, slots: int) -> None:
        self.quota = slots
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

    def grow(self) -> list[Slot]:
        size = self.model.slot_size
        step = max(1, min(self.quota // SEGMENTS_PER_SHARE, GIB // size))
        count = min(step, self._room())
        if not count:
            return []
        try:
            number = self._resources.segments.make(count * size)
        except BudgetError as error:
            self._resources.warn(self, str(error))
            return []
        self._live[number] = count
        return [Slot(number, index * size) for index in range(count)]

    def read(self, entry: CacheEntry, urgency: Urgency) -> None:
        self._submit(entry, next(iter(entry.leases)).hub, urgency)

    def guess(self, entry: CacheEntry, holder: Holder) -> None:
        self._usage.guesses_read += entry.cause is Cause.GUESS
        self._usage.refilled += entry.cause is Cause.REFILL
        self._submit(entry, holder.hub, GUESS)

    def cancel(self, entry: CacheEntry) -> bool:
        cancelled = self.reads[entry][1].take()
        if cancelled:
            self._timings[self.reads.pop(entry)[0]].end(entry, time.monotonic(), has_run=False)
        return cancelled

    def count(self, entry: CacheEntry, tier: str) -> None:
        self._usage.bytes[tier] += self._sizes[entry.unit]
        if self.model.catalog.kinds[entry.unit] is Kind.EXPERT:
            self._usage.experts[tier] += 1
            self._usage.guesses_used += entry.cause is Cause.GUESS

    def _readers(self, tier: Tier) -> int:
        return self.model.source.readers if tier is Tier.DRIVE else REMOTE_READERS

    def _submit(self, entry: CacheEntry, hub: Hub, urgency: int) -> None:
        if entry not in self.reads:
            resources, source = self._resources, self.model.source
            slot = resources.segments.view(*entry.slot, self.model.slot_size)
            self.reads[entry] = (
                Tier.DRIVE if source.is_local(entry.unit) else Tier.REMOTE,
                Read(
                    partial(source.load, entry.unit, slot, hub),
                    lambda result: resources.post(partial(self._finish, entry, result)),
                ),
            )
        tier, read = self.reads[entry]
        self._timings[tier].begin(entry, urgency != GUESS, time.monotonic())
        self._queues[tier].resize(self._readers(tier))
        self._queues[tier].submit(read, urgency)

    def _finish(self, entry: CacheEntry, result: Outcome) -> None:
        tier, _ = self.reads.pop(entry)
        self._timings[tier].end(entry, time.monotonic(), has_run=isinstance(result, Loaded))
        is_local = isinstance(result, Loaded) and result.tier is Tier.DRIVE
        if entry.cause is Cause.REFILL and not is_local:
            self.prefetch.end_refill()  # Or a drive that lost its files would have them fetched.
        if isinstance(result, Future):
            self.table.hung(entry)
            self.set_quota(self.quota)
            result.add_done_callback(lambda _: self._resources.post(partial(self._returned, entry)))
            return
        if isinstance(result, str):
            self.table.failed(entry, result)
            return
        self._resources.units_read[result.tier.value] += 1
        self._resources.bytes_read[result.tier.value] += self._sizes[entry.unit]
        if result.warning:
            self._resources.warn(self, result.warning)
        self.table.loaded(entry, result.starts, result.tier.value)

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
