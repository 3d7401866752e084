"""One model's part of the cache: its lease table, joined to real segments and real reads."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from deltafin.daemon.cache.budget import Need
from deltafin.daemon.cache.lease_table import LeaseTable
from deltafin.daemon.cache.prefetch import Prefetch
from deltafin.daemon.cache.prefetch_policy import Precision, Timing
from deltafin.daemon.cache.readers import GUESS, Outcome
from deltafin.daemon.cache.reads import Reading, Reads
from deltafin.daemon.cache.records import CacheEntry, Cause, Holder, Slot, TierUsage
from deltafin.daemon.cache.rooms import Rooms
from deltafin.daemon.cache.segments import Segments
from deltafin.daemon.cache.slot_layout import SlotLayout
from deltafin.daemon.models.open_model import OpenModel
from deltafin.daemon.protocol import Urgency, Want
from deltafin.tiers.errors import BudgetError
from deltafin.tiers.sizes import format_size
from deltafin.tiers.sources.source import Loaded, Tier

log = logging.getLogger(__name__)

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
    def __init__(self, model: OpenModel, packs: bool, resources: CacheResources) -> None:
        """Unless it `packs`, every unit is lent as the checkpoint has it."""
        self.model, self.packs = model, packs
        self.table = LeaseTable(model.catalog.kinds, model.catalog.layers, self)
        self._rooms = Rooms(model, packs)
        self.layout = SlotLayout(self._rooms, int(model.owned.sum()), resources.segments.make)
        self.reads = Reads(model.source, resources.bell, partial(resources.post, lambda: None))
        self._resources = resources
        self._timings = {tier: Timing() for tier in (Tier.DRIVE, Tier.REMOTE)}
        manifest = model.manifest
        stats = ModelStats(model.id, manifest.name)
        if not manifest.tower_of:
            stats = resources.stats.setdefault(model.id, stats)
        self._usage = stats.usage
        self._sizes: list[int] = model.catalog.sizes.tolist()
        self._first_expert = model.catalog.first_expert
        readers = self.reads.readers
        self.prefetch = Prefetch(model, self.table, stats.precision, self._timings, readers)
        self._divided: tuple[int, int, int] | None = None
        """The quota, the reserves and the window that the layout is for."""
        self._overdraft: list[int] = []
        self._retiring: list[int] = []
        self._starved_since: float | None = None
        self._is_full = False
        """Until the next `set_quota`, which follows whatever frees memory."""
        self._now = 0.0
        """One time for all that a turn of the loop does, which spares the timings most steps."""

    @property
    def is_empty(self) -> bool:
        return not (self.table.holders or self.layout.size or self._overdraft or self._retiring)

    @property
    def pins(self) -> bool:
        """Whether a client has had a use for the spine."""
        return self.layout.pins

    def close(self) -> None:
        self.reads.close()

    def need(self) -> Need:
        need = self.layout.need(self.table.reserved)
        # A client copies a tower once, so caching it would only evict its model's spine.
        return replace(need, most=need.least) if self.model.manifest.tower_of else need

    def prepare(self, for_spine: bool) -> None:
        """A client is about to use it, or its files have changed. `set_quota` is due next."""
        self.layout.pins |= for_spine
        self._rooms.look()
        self._divided = None

    def size_of(self, entry: CacheEntry) -> int:
        return (self._rooms.packed_sizes if entry.is_packed else self._sizes)[entry.unit]

    def set_quota(self, quota: int) -> None:
        if self.layout.is_held_up and self.layout.size + self._unused >= quota:
            self.layout.is_held_up, self._divided = False, None
        self._divide(quota)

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
        if (unit := self.table.starved) is None:
            self._starved_since = None
        elif self._starved_since is None:
            self._starved_since = now
        elif now - self._starved_since > STARVATION_S:
            self._starved_since = None
            try:
                self._overdraw(unit)
            except BudgetError as error:
                self.table.refuse_waiting(str(error))

    def want(self, holder: Holder, want: Want) -> None:
        self.table.want(holder, want.units, want.ticket, want.urgency)
        if want.urgency is not Urgency.AHEAD:
            first, entries = self._first_expert, self.table.entries
            self.model.source.balance([u for u in want.units if u >= first and u not in entries])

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
        try:
            slots = self.layout.grow(self._unused)
        except BudgetError as error:
            self._resources.warn(self, str(error))
            return []
        self._is_full = not slots
        return slots

    def fit(self, unit: int) -> Slot | None:
        if unit not in self.layout.fitted.planned:
            return self.layout.fitted.slots.get(unit)
        try:
            return self.layout.fit(unit, self._unused)
        except BudgetError as error:
            self._resources.warn(self, str(error))
            return None

    def read(self, entry: CacheEntry, holder: Holder, urgency: int) -> None:
        if reading := self.reads.all.get(entry):
            was_guess = reading.urgency == GUESS
            self.reads.hurry(reading, urgency)
            if not was_guess:
                return
        else:
            (segment, offset, size, is_fitted), rooms, unit = entry.slot, self._rooms, entry.unit
            packs = (rooms.pins_packed if is_fitted else rooms.comes_packed)[unit]
            slot = self._resources.segments.view(segment, offset, size)
            packs = packs or size < rooms.plain[unit]
            reading = self.reads.start(entry, slot, holder.hub, urgency, packs)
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
        self._usage.bytes[tier] += self._moved(entry, tier)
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
                self.table.loaded(entry, result, "drive", reading.packs)
                count, size = count + 1, size + self.size_of(entry)
            else:
                self._finish(reading, result)
        if count:
            self._resources.units_read["drive"] += count
            self._resources.bytes_read["drive"] += size

    def _divide(self, quota: int) -> None:
        layout, slot_size, self._is_full = self.layout, self.layout.slot_size, False
        if (wanted := (quota, self.table.reserved, self.table.window)) != self._divided:
            self._divided = wanted
            self._retire(layout.divide(*self._divided))
            self.table.oversize = layout.oversize
        if layout.slot_size != slot_size:
            self._end_overdraft()
        hung = sum(slot.segment in layout.common for slot in self.table.slots.hung)
        capacity = sum(layout.common.values()) + layout.room(self._unused) - hung
        self.table.resize(capacity, layout.margins)
        if self._overdraft and not hung:  # Or each larger reserve would starve for a second.
            entries = self.table.entries.values()
            busy = sum(not (entry.is_idle or entry.slot.is_fitted) for entry in entries)
            if capacity - busy >= self.table.reserved:
                self._end_overdraft()

    def _finish(self, reading: Reading, result: Outcome) -> None:
        entry, resources = reading.entry, self._resources
        self._timings[reading.tier].end(entry, self._now, has_run=isinstance(result, Loaded))
        is_local = isinstance(result, Loaded) and result.tier is Tier.DRIVE
        if entry.cause is Cause.REFILL and not is_local:
            self.prefetch.end_refill()  # Or a drive that lost its files would have them fetched.
        if isinstance(result, Loaded):
            resources.units_read[result.tier.value] += 1
            if result.warning:
                resources.warn(self, result.warning)
            self.table.loaded(entry, result.starts, result.tier.value, result.is_packed)
            resources.bytes_read[result.tier.value] += self._moved(entry, result.tier.value)
            if reading.packs and not result.is_packed:
                self._rooms.note_plain(entry.unit)
        elif isinstance(result, str):
            self.table.failed(entry, result)
        elif result is None:
            self.table.outgrown(entry)
            self._rooms.note_plain(entry.unit)
            self._give_up(entry)
        else:
            self.table.hung(entry)
            self._give_up(entry)
            result.add_done_callback(lambda _: resources.post(partial(self._returned, entry)))

    def _moved(self, entry: CacheEntry, tier: str) -> int:
        """The hub sends no unit packed."""
        return self._sizes[entry.unit] if tier == "remote" else self.size_of(entry)

    def _give_up(self, entry: CacheEntry) -> None:
        """Its unit needs another slot."""
        self._retire(self.layout.fitted.abandon(entry.unit, entry.slot))
        self._divided = None
        self.set_quota(self.layout.quota)

    def _returned(self, entry: CacheEntry) -> None:
        self.table.slots.returned(entry.slot)
        self.set_quota(self.layout.quota)

    @property
    def _unused(self) -> int:
        return self._resources.limit - self._resources.segments.used

    def _retire(self, segments: list[int]) -> None:
        for number in segments:
            self._retiring.append(number)
            self.table.retire(number)

    def _end_overdraft(self) -> None:
        overdraft, self._overdraft = self._overdraft, []
        self._retire(overdraft)

    def _overdraw(self, unit: int) -> None:
        layout, table = self.layout, self.table
        if unit in layout.oversize:
            layout.is_held_up, self._divided = True, None
            self._divide(layout.quota)
        if len(self._overdraft) < table.reserved + len(table.slots.hung):
            self._overdraft.append(self._resources.segments.make(size := layout.slot_size))
            table.slots.add([Slot(self._overdraft[-1], 0, size)])
            log.warning("Memory is held and not given back: using %s more", format_size(size))
