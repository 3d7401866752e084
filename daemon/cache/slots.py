"""Which of a model's slots are free, and which unit each of the others holds. No I/O."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

from deltafin.daemon.cache.eviction import Eviction
from deltafin.daemon.cache.records import CacheEntry, Slot
from deltafin.tiers.catalog.units import Kind


class Slots:
    def __init__(
        self, kinds: Sequence[Kind], eviction: Eviction, grow: Callable[[], list[Slot]]
    ) -> None:
        self.entries: dict[int, CacheEntry] = {}
        self.experts = 0
        """How many of the entries are experts."""
        self.occupied: Counter[int] = Counter()
        """Each segment's slots in use, including those of a segment that is being retired."""
        self.hung: dict[Slot, bool] = {}
        """The slots of hung reads, and whether each can be used again afterwards."""
        self._kinds = kinds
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

    def evict(self, spared: Collection[int], for_reserve: bool) -> Slot | None:
        """Takes the coldest idle unit's slot. A reserve may take a spared or pinned one's."""
        entries, coldest = self.entries, self._eviction.coldest
        unit = coldest(lambda u: entries[u].is_idle and u not in spared, even_pinned=False)
        if unit is None and for_reserve:
            unit = coldest(lambda u: entries[u].is_idle, even_pinned=True)
        if unit is None:
            return None
        self.vacate(entries[unit])
        return self._free.pop()

    def enter(self, entry: CacheEntry) -> None:
        self.entries[entry.unit] = entry
        self.occupied[entry.slot.segment] += 1
        self.experts += self._kinds[entry.unit] is Kind.EXPERT

    def is_attached(self, entry: CacheEntry) -> bool:
        return self.entries.get(entry.unit) is entry

    def detach(self, entry: CacheEntry) -> None:
        """Its slot stays occupied, and its unit can enter another."""
        del self.entries[entry.unit]
        self.experts -= self._kinds[entry.unit] is Kind.EXPERT
        self._eviction.forget(entry.unit)

    def vacate(self, entry: CacheEntry) -> None:
        self.occupied[entry.slot.segment] -= 1
        # An entry that was detached before lies in a retired segment.
        if self.is_attached(entry):
            self.detach(entry)
            self._free.append(entry.slot)

    def set_aside(self, entry: CacheEntry) -> None:
        """Its read hangs, and may yet write to the slot."""
        self.hung[entry.slot] = self.is_attached(entry)
        if self.hung[entry.slot]:
            self.detach(entry)

    def returned(self, slot: Slot) -> None:
        """A hung read has ended."""
        self.occupied[slot.segment] -= 1
        if self.hung.pop(slot):
            self._free.append(slot)
