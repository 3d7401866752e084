"""Lends out one model's slots: admits wants, and grants and recalls leases. No I/O.

A slot is reused only when no lease and no read is on it. Leases outside the reserves are
capped, so a client always gets its reserve, whatever the others hold and however long.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from deltafin.daemon.cache.budget import SlotQuotas, quotas_for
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


class Effects(Protocol):
    """What a lease table asks of the world."""

    def grow(self) -> list[Slot]:
        """New slots, or none if the model has all of its own."""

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
        self.is_starved = False
        """A want has room in its reserve, and yet no slot."""
        self._effects = effects
        self._eviction = Eviction(kinds, layers)
        self.slots = Slots(self._eviction, effects.grow)
        self.entries = self.slots.entries

    @property
    def reserved(self) -> int:
        return sum(holder.reserve for holder in self.holders)

    def resize(self, slots: int) -> None:
        """Sets how many slots the lease table can count on; due also when a reserve has changed."""
        before = self.quotas
        self.quotas = quotas_for(slots, self.reserved, self._eviction.spine_units)
        if self.quotas == before:
            return
        self._eviction.pin(self.quotas.pinned, lambda unit: self.entries[unit].is_idle)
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

    def used(self, units: Iterable[int]) -> None:
        for unit in units:
            if entry := self.entries.get(unit):
                self._eviction.touch(unit, not entry.leases and entry.is_idle)
                self._effects.count(entry, "memory")

    def guess(self, holder: Holder, unit: int) -> None:
        """Reads an expert that the holder may want next, if that leaves room for what it does."""
        if unit in self.entries or len(holder.awaited) >= self.quotas.window // 2:
            return
        if self.counts.extra < self.quotas.extra and (slot := self.slots.take(self.holders, False)):
            holder.awaited.add(unit)
            self._read_unasked(holder, CacheEntry(unit, slot, cause=Cause.GUESS))

    def refill(self, holder: Holder, unit: int) -> bool:
        """Reads an absent expert into a slot that neither the spine nor another unit needs."""
        quotas = self.quotas
        is_full = self.slots.experts >= quotas.kept + quotas.window - quotas.pinned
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

    def loaded(self, entry: CacheEntry, starts: list[int], tier: str) -> None:
        entry.starts = starts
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

    def refuse_waiting(self, message: str) -> None:
        for holder in self.holders:
            for unit, ticket in holder.wants[Urgency.NOW].items():
                holder.failures[unit] = Failure(unit, ticket, message)
            holder.wants[Urgency.NOW].clear()

    def serve(self) -> None:
        """Admits every want that has room: the most urgent first, and the clients in turn."""
        self.is_starved = False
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
        hold = self._extra_hold(holder, unit, entry, urgency)
        slot = None if entry or hold is None else self.slots.take(self.holders, False)
        if hold is None or not (entry or slot):
            if urgency is not Urgency.NOW or holder.holds[Hold.RESERVE] >= holder.reserve:
                return False
            hold = Hold.RESERVE
            slot = None if entry else self.slots.take(self.holders, for_reserve=True)
        if entry is None:
            if slot is None:
                self.is_starved = True
                return False
            self.slots.enter(entry := CacheEntry(unit, slot, hub=holder.hub))
        lease = LeaseRecord(entry, queue.pop(unit), hold, urgency)
        entry.leases[holder] = holder.leases[unit] = lease
        holder.holds[hold] += 1
        self.counts.recount(entry)
        self._eviction.touch(unit)
        if entry.starts is None:
            self._effects.read(entry, holder, urgency)
        else:
            self._grant(holder, lease, entry.starts, entry.tier)
        return True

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
        if unit >= self._eviction.first_expert:
            return self.quotas.kept > self.quotas.pinned
        return self._eviction.is_among_first(unit, min(self.quotas.pinned, self.quotas.kept))

    def _grant(self, holder: Holder, lease: LeaseRecord, starts: list[int], tier: str) -> None:
        self._effects.count(lease.entry, tier)
        lease.entry.cause, lease.entry.tier = Cause.WANT, "memory"
        unit, keep = lease.entry.unit, lease.hold is Hold.KEPT
        holder.grants[unit] = Grant(unit, lease.ticket, *lease.entry.slot, starts, tier, keep)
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
        elif self.entries.get(entry.unit) is entry:
            self._eviction.rest(entry.unit)
        else:
            self.slots.vacate(entry)
