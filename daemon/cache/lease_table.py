"""Lends out one model's slots: admits wants, and grants and recalls leases. No I/O.

A slot is reused only when no lease and no read is on it. Leases outside the reserves are
capped, so a client always gets its reserve, whatever the others hold and however long.
"""

from collections import deque
from collections.abc import Container, Iterable, Sequence
from typing import Any, Protocol

from deltafin.daemon.cache.budget import Margins, SlotQuotas, quotas_for
from deltafin.daemon.cache.eviction import Eviction
from deltafin.daemon.cache.records import (
    EXTRA,
    KEPT,
    SETTLED,
    UNCOUNTED,
    CacheEntry,
    Cause,
    Hold,
    Holder,
    LeaseRecord,
    Slot,
    SlotCounts,
)
from deltafin.daemon.cache.slots import Slots
from deltafin.daemon.protocol import Failure, Grant, Urgency
from deltafin.tiers.catalog.units import Kind

_URGENCIES = tuple(Urgency)
_KEPT = Hold.KEPT, Hold.FITTED


class Effects(Protocol):
    """What a lease table asks of the world."""

    def grow(self) -> list[Slot]:
        """New common slots, or none if the model has all of its own."""

    def fit(self, unit: int) -> Slot | None:
        """The unit's fitted slot, if it has one or gets one now."""

    def read(self, entry: CacheEntry, holder: Holder, urgency: Urgency) -> None:
        """Starts a read, or makes one that waits more urgent. `loaded` or `failed` follows."""

    def guess(self, entry: CacheEntry, holder: Holder) -> None:
        """As `read`, after all that is wanted."""

    def cancel(self, entry: CacheEntry) -> bool:
        """Drops a read if it has not begun."""

    def count(self, entry: CacheEntry, tier: str) -> None:
        """Notes a use."""


class LeaseTable:
    def __init__(self, kinds: Sequence[Kind], layers: Sequence[int], effects: Effects) -> None:
        self.holders: list[Holder] = []
        self.quotas = SlotQuotas()
        self.counts = SlotCounts()
        self.oversize: Container[int] = ()
        """The units that no common slot takes."""
        self.starved: int | None = None
        """A unit that is wanted, and has room in its reserve, and yet no slot."""
        self._effects = effects
        self._eviction = Eviction(kinds, layers)
        self.slots = Slots(self._eviction, effects.grow)
        self.entries = self.slots.entries

    @property
    def reserved(self) -> int:
        return sum(holder.reserve for holder in self.holders)

    @property
    def window(self) -> int:
        """The widest that a holder has asked for."""
        return max((holder.window for holder in self.holders), default=0)

    def resize(self, slots: int, margins: Margins) -> None:
        """Sets how many common slots it can count on; due also when a reserve has changed."""
        before = self.quotas
        self.quotas = quotas_for(slots, self.reserved, margins)
        if self.quotas == before:
            return
        is_over = self.counts.extra > self.quotas.extra
        for entry in list(self.entries.values()):
            is_unfit = entry.standing == SETTLED and not self._is_keepable(entry.unit)
            if is_unfit or (is_over and entry.standing in (EXTRA, KEPT)):
                self._recall(entry)

    def retire(self, segment: int) -> None:
        """Empties a segment. Leases on it stay good until they are released."""
        for entry in self.slots.retire(segment):
            self._recall(entry)
            self.slots.detach(entry)
            self._settle(entry)

    def leave(self, holder: Holder) -> None:
        self.release(holder, list(holder.leases))
        self.holders.remove(holder)
        self._eviction.end_wide()  # It may have been the one to say when they end.

    def want(self, holder: Holder, units: Iterable[int], ticket: int, urgency: Urgency) -> None:
        new, queues = [], list(filter(None, holder.wants))
        for unit in units:
            for queue in queues:
                queue.pop(unit, None)
            if (lease := holder.leases.get(unit)) is None:
                new.append(unit)
                continue
            # The client has lost track of it, as after an interrupt: it is told again.
            lease.ticket, lease.urgency = ticket, min(urgency, lease.urgency)
            if lease.entry.starts is not None:
                self._grant(holder, lease, lease.entry.starts, "memory")
        if urgency is not Urgency.AHEAD:
            # Hits first, or the misses of the same request would evict them.
            new.sort(key=lambda unit: unit not in self.entries)
        holder.wants[urgency].update(dict.fromkeys(new, ticket))

    def hurry(self, holder: Holder, units: Iterable[int]) -> None:
        now, *later = holder.wants
        for unit in units:
            for queue in later:
                if unit in queue:
                    now[unit] = queue.pop(unit)
            if (lease := holder.leases.get(unit)) and lease.entry.starts is None:
                lease.urgency = Urgency.NOW
                self._effects.read(lease.entry, holder, Urgency.NOW)

    def routed(self, units: Sequence[int]) -> None:
        """The experts that one layer is now using, the router's best first."""
        self._eviction.route(units)

    def routed_wide(self, first_unit: int, ids: Sequence[Sequence[int]]) -> None:
        self._eviction.route_wide(first_unit, ids)

    def used(self, units: Iterable[int]) -> None:
        for unit in units:
            if entry := self.entries.get(unit):
                if not entry.slot.is_fitted:
                    self._eviction.touch(unit, not entry.leases and entry.is_idle)
                self._effects.count(entry, "memory")

    def guess(self, holder: Holder, unit: int) -> None:
        """Reads an expert that the holder may want next, if that leaves room for what it does."""
        is_full = len(holder.awaited) >= self.quotas.window // 2
        if is_full or unit in self.entries or unit in self.oversize:
            return
        if self.counts.extra < self.quotas.extra and (slot := self.slots.take(self.holders, False)):
            holder.awaited.add(unit)
            self._read_unasked(holder, CacheEntry(unit, slot, cause=Cause.GUESS))

    def refill(self, holder: Holder, unit: int) -> bool:
        """Reads an absent expert into a slot that neither the spine nor another unit needs."""
        if unit in self.oversize:
            return True
        quotas = self.quotas
        is_full = self.slots.experts >= quotas.kept + quotas.window
        if is_full or self.counts.extra >= quotas.extra or not (slot := self.slots.take_unused()):
            return False
        self._read_unasked(holder, CacheEntry(unit, slot, cause=Cause.REFILL))
        return True

    def release(self, holder: Holder, units: Iterable[int]) -> None:
        untold: list[Any] = list(filter(None, (*holder.wants, holder.grants, holder.failures)))
        for unit in units:
            for each in untold:
                each.pop(unit, None)
            if lease := holder.leases.get(unit):
                self._end(holder, lease)
                self._settle(lease.entry)

    def loaded(self, entry: CacheEntry, starts: list[int], tier: str, is_packed: bool) -> None:
        entry.starts, entry.is_packed = starts, is_packed
        if entry.cause is not Cause.WANT:
            entry.tier = tier if entry.cause is Cause.GUESS else "memory"
            self.counts.recount(entry)
        for holder, lease in entry.leases.items():
            self._grant(holder, lease, starts, tier)
        if not entry.leases:
            self._settle(entry)

    def failed(self, entry: CacheEntry, message: str) -> None:
        """Whoever had joined a guess, or a read through another's hub, gets a try of its own."""
        for holder, lease in list(entry.leases.items()):
            if holder.hub == entry.hub:
                holder.failures[entry.unit] = Failure(entry.unit, lease.ticket, message)
                self._end(holder, lease)
        self._want_again(entry)
        self.slots.vacate(entry)

    def hung(self, entry: CacheEntry) -> None:
        """Its read may yet write to the slot. Those who wait are served first, through another."""
        self._want_again(entry)
        self.slots.set_aside(entry)

    def outgrown(self, entry: CacheEntry) -> None:
        """Its slot has proved too small. Those who wait are served first, through another."""
        self._want_again(entry)
        self.slots.vacate(entry)

    def refuse_waiting(self, message: str) -> None:
        for holder in self.holders:
            for unit, ticket in holder.wants[Urgency.NOW].items():
                holder.failures[unit] = Failure(unit, ticket, message)
            holder.wants[Urgency.NOW].clear()

    def serve(self) -> None:
        """Admits every want that has room: the most urgent first, and the clients in turn."""
        self.starved = None
        for urgency in _URGENCIES:
            waiting = deque(self.holders)
            while waiting:
                holder = waiting.popleft()
                if holder.wants[urgency] and self._admit(holder, urgency):
                    waiting.append(holder)
        if len(self.holders) > 1:
            self.holders.append(self.holders.pop(0))
        while self.counts.settled > self.quotas.kept:
            unit = self._eviction.coldest_kept(self._is_settled)
            assert unit is not None
            self._recall(self.entries[unit])
            self._eviction.dismiss(unit)

    def _admit(self, holder: Holder, urgency: Urgency) -> bool:
        queue = holder.wants[urgency]
        unit = next(iter(queue))
        entry = self.entries.get(unit)
        if not entry or (entry.is_idle and not entry.slot.is_fitted):
            entry = self._enter_fitted(holder, unit, entry) or entry
        if entry and entry.slot.is_fitted:
            hold = Hold.FITTED
        elif found := self._enter_common(holder, unit, entry, urgency):
            entry, hold = found
        else:
            return False
        lease = LeaseRecord(entry, queue.pop(unit), hold, urgency)
        entry.leases[holder] = holder.leases[unit] = lease
        holder.holds[hold] += 1
        self.counts.recount(entry)
        if entry.starts is None:
            self._effects.read(entry, holder, urgency)
        else:
            self._grant(holder, lease, entry.starts, entry.tier)
        return True

    def _enter_fitted(self, holder: Holder, unit: int, old: CacheEntry | None) -> CacheEntry | None:
        """A unit that was streamed until now is read once more, into its own slot."""
        if not (slot := self._effects.fit(unit)):
            return None
        if old:
            self.slots.vacate(old)
        self.slots.enter(entry := CacheEntry(unit, slot, hub=holder.hub))
        return entry

    def _enter_common(
        self, holder: Holder, unit: int, entry: CacheEntry | None, urgency: Urgency
    ) -> tuple[CacheEntry, Hold] | None:
        if not entry and unit in self.oversize:
            self.starved = unit if urgency is Urgency.NOW else self.starved
            return None
        hold = self._extra_hold(holder, unit, entry, urgency)
        slot = None if entry or hold is None else self.slots.take(self.holders, False)
        if hold is None or not (entry or slot):
            if urgency is not Urgency.NOW or holder.holds[Hold.RESERVE] >= holder.reserve:
                return None
            hold = Hold.RESERVE
            slot = None if entry else self.slots.take(self.holders, for_reserve=True)
        if entry is None:
            if slot is None:
                self.starved = unit
                return None
            self.slots.enter(entry := CacheEntry(unit, slot, hub=holder.hub))
        self._eviction.touch(unit)
        return entry, hold

    def _read_unasked(self, holder: Holder, entry: CacheEntry) -> None:
        self.slots.enter(entry)
        self.counts.recount(entry)
        # A guess is the first to go once it is no longer awaited, unless it was used.
        self._eviction.guess(entry.unit, is_wrong=entry.cause is Cause.GUESS)
        self._effects.guess(entry, holder)

    def _want_again(self, entry: CacheEntry) -> None:
        entry.cause = Cause.WANT
        self.counts.recount(entry)
        for holder, lease in list(entry.leases.items()):
            self._end(holder, lease)
            holder.wants[lease.urgency] = {entry.unit: lease.ticket} | holder.wants[lease.urgency]

    def _extra_hold(
        self, holder: Holder, unit: int, entry: CacheEntry | None, urgency: Urgency
    ) -> Hold | None:
        """What a lease outside the holder's reserve would count against, if there is room."""
        quotas, holds = self.quotas, holder.holds
        standing = entry.standing if entry else UNCOUNTED
        if standing < EXTRA and self.counts.extra >= quotas.extra:
            return None
        window_is_open = holds[Hold.WINDOW] + holds[Hold.RECALLED] < quotas.window
        may_keep = standing >= KEPT or self.counts.kept < quotas.kept + quotas.window
        if window_is_open and may_keep and self._is_keepable(unit):
            return Hold.KEPT
        if urgency is Urgency.AHEAD:
            return Hold.AHEAD if holds[Hold.AHEAD] < quotas.ahead else None
        return Hold.WINDOW if window_is_open else None

    def _is_settled(self, unit: int) -> bool:
        return self.entries[unit].standing == SETTLED

    def _is_keepable(self, unit: int) -> bool:
        return unit >= self._eviction.first_expert and self.quotas.kept > 0

    def _grant(self, holder: Holder, lease: LeaseRecord, starts: list[int], tier: str) -> None:
        entry = lease.entry
        self._effects.count(entry, tier)
        entry.cause, entry.tier = Cause.WANT, "memory"
        unit, (segment, offset, size, _) = entry.unit, entry.slot
        keep = lease.hold in _KEPT and not lease.is_recalled
        holder.grants[unit] = Grant(
            unit, lease.ticket, segment, offset, starts, tier, keep, size, entry.is_packed
        )
        if lease.is_recalled:
            holder.recalls.add(unit)

    def _recall(self, entry: CacheEntry) -> None:
        for holder, lease in entry.leases.items():
            if lease.hold is Hold.KEPT:
                lease.hold = Hold.RECALLED
                holder.holds[Hold.KEPT] -= 1
                holder.holds[Hold.RECALLED] += 1
            if not lease.is_recalled and entry.starts is not None:
                holder.recalls.add(entry.unit)
            lease.is_recalled = True
        self.counts.recount(entry)

    def _end(self, holder: Holder, lease: LeaseRecord) -> None:
        entry = lease.entry
        del holder.leases[entry.unit], entry.leases[holder]
        holder.holds[lease.hold] -= 1
        holder.recalls.discard(entry.unit)
        self.counts.recount(entry)

    def _settle(self, entry: CacheEntry) -> None:
        """Frees the slot of an entry that nobody holds, unless it is worth caching."""
        if entry.leases:
            return
        if entry.starts is None:
            if self._effects.cancel(entry):
                self._want_again(entry)
                self.slots.vacate(entry)
        elif not self.slots.is_attached(entry):
            self.slots.vacate(entry)
        elif not entry.slot.is_fitted:
            self._eviction.rest(entry.unit)
