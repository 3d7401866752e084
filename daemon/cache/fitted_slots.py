"""The slots that are made to measure, each for one unit that stays in the cache. No I/O."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from deltafin.daemon.cache.records import Slot
from deltafin.tiers.catalog.spread import spread
from deltafin.tiers.catalog.units import Indices

MOST_WASTE = 8
"""A segment is given up once this part of it is slots that their units could not use."""


@dataclass
class _Segment:
    units: list[int]
    size: int
    waste: int = 0


class FittedSlots:
    def __init__(self) -> None:
        self.slots: dict[int, Slot] = {}
        self.planned: dict[int, int] = {}
        """The units that get one at their first use, in order, each with its size."""
        self._segments: dict[int, _Segment] = {}

    @property
    def size(self) -> int:
        return sum(segment.size for segment in self._segments.values())

    def lacking(self, units: Indices) -> Indices:
        return np.asarray(units[~np.isin(units, list(self.slots))] if self.slots else units)

    def plan(self, units: Indices, rooms: Indices) -> None:
        units = np.sort(units)
        self.planned = dict(zip(units.tolist(), rooms[units].tolist(), strict=True))

    def make(self, unit: int, most: int, make_segment: Callable[[int], int]) -> Slot:
        """For a planned unit, and in up to `most` bytes for those that a pass will want next."""
        offsets, size = {}, 0
        for each, room in self.planned.items():
            if each > unit and size + room > most:
                break
            if each >= unit:
                offsets[each], size = size, size + room
        number = make_segment(size)
        self._segments[number] = _Segment(list(offsets), size)
        for each, offset in offsets.items():
            self.slots[each] = Slot(number, offset, self.planned.pop(each), is_fitted=True)
        return self.slots[unit]

    def abandon(self, unit: int, slot: Slot) -> list[int]:
        """The unit cannot use that slot. Gives the segment, if it is now to be retired."""
        if self.slots.get(unit) != slot:
            return []
        del self.slots[unit]
        segment = self._segments[slot.segment]
        segment.units.remove(unit)
        segment.waste += slot.size
        return [self._drop(slot.segment)] if segment.waste * MOST_WASTE >= segment.size else []

    def shrink(self, size: int) -> list[int]:
        """Gives the segments to retire, from all over the pass, so that the drive stays busy."""
        dropped, segments = [], self._segments
        while (excess := self.size - size) > 0 and segments:
            numbers = list(segments)
            enough = [number for number in numbers if segments[number].size >= excess]
            anywhere = numbers[spread(len(numbers))[-1]]
            dropped.append(
                self._drop(min(enough, key=lambda n: segments[n].size, default=anywhere))
            )
        return dropped

    def _drop(self, number: int) -> int:
        for unit in self._segments.pop(number).units:
            del self.slots[unit]
        return number
