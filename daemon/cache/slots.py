"""Which of a model's common slots are free, and which unit each other slot holds. No I/O."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from deltafin.daemon.cache.eviction import Eviction
from deltafin.daemon.cache.records import CacheEntry, Cause, Holder, Slot


class Slots:
    def __init__(self, eviction: Eviction, grow: Callable[[], list[Slot]]) -> None:
        self.entries: dict[int, CacheEntry] = {}
        self.experts = 0
        """How many of the entries are experts in common slots."""
        self.occupied: dict[int, int] = defaultdict(int)
        """Each segment's slots in use, including those of a segment that is being retired."""
        self.hung: dict[Slot, bool] = {}
        """The slots of hung reads, and whether each can be used again afterwards."""
        self._eviction = eviction
        self._grow = grow
        self._free: list[Slot] = []

    def add(self, slots: list[Slot]) -> None:
        self._free += reversed(slots)

    def retire(self, segment: int) -> list[CacheEntry]:
        """Gives none of a segment's slots out again. Returns the entries in it, to be detached."""
        self._free = [slot for slot in self._free if slot.segment != segment]
        self.hung.update({slot: False for slot in self.hung if slot.segment == segment})
        return [entry for entry in self.entries.values() if entry.slot.segment == segment]

    def take_unused(self) -> Slot | None:
        if not self._free:
            self.add(self._grow())
        return self._free.pop() if self._free else None

    def take(self, holders: Sequence[Holder], for_reserve: bool) -> Slot | None:
        """An unused common slot, or else the coldest idle unit's.

        A reserve may take that of a guess that a holder awaits too.
        """
        if slot := self.take_unused():
            return slot
        entries, eviction = self.entries, self._eviction

        def is_spare(unit: int) -> bool:
            entry = entries[unit]
            if entry.leases or entry.starts is None:
                return False
            return entry.cause is Cause.WANT or not any(unit in each.awaited for each in holders)

        unit = eviction.coldest(is_spare)
        if unit is None and for_reserve:
            unit = eviction.coldest(lambda unit: entries[unit].is_idle)
        if unit is None:
            return None
        entry = entries[unit]
        self.occupied[entry.slot.segment] -= 1
        self.detach(entry)
        return entry.slot

    def enter(self, entry: CacheEntry) -> None:
        self.entries[entry.unit] = entry
        self.occupied[entry.slot.segment] += 1
        if not entry.slot.is_fitted:
            self.experts += entry.unit >= self._eviction.first_expert

    def is_attached(self, entry: CacheEntry) -> bool:
        return self.entries.get(entry.unit) is entry

    def detach(self, entry: CacheEntry) -> None:
        """Its slot stays occupied, and its unit can enter another."""
        del self.entries[entry.unit]
        if not entry.slot.is_fitted:
            self.experts -= entry.unit >= self._eviction.first_expert
            self._eviction.forget(entry.unit)

    def vacate(self, entry: CacheEntry) -> None:
        self.occupied[entry.slot.segment] -= 1
        # An entry that was detached before lies in a retired segment.
        if self.is_attached(entry):
            self.detach(entry)
            if not entry.slot.is_fitted:
                self._free.append(entry.slot)

    def set_aside(self, entry: CacheEntry) -> None:
        """Its read hangs, and may yet write to the slot."""
        self.hung[entry.slot] = self.is_attached(entry) and not entry.slot.is_fitted
        if self.is_attached(entry):
            self.detach(entry)

    def returned(self, slot: Slot) -> None:
        """A hung read has ended."""
        self.occupied[slot.segment] -= 1
        if self.hung.pop(slot):
            self._free.append(slot)
