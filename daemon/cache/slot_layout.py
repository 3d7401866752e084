"""Divides one model's memory into fitted slots and common ones, and keeps their segments."""

from collections.abc import Callable

import numpy as np

from deltafin.daemon.cache.budget import SLACK, Margins, Need, margins_for
from deltafin.daemon.cache.fitted_slots import FittedSlots
from deltafin.daemon.cache.records import Slot
from deltafin.daemon.cache.rooms import Rooms
from deltafin.tiers.catalog.units import Indices
from deltafin.tiers.sizes import GIB

SEGMENTS_PER_SHARE = 16  # Memory is taken and given back in steps of about this part.


class SlotLayout:
    """Its methods that change the division give the segments that are to be retired."""

    def __init__(self, rooms: Rooms, units: int, make_segment: Callable[[int], int]) -> None:
        """`units` is how many the model's clients use."""
        self.rooms = rooms
        self.pins = False
        """Until a client has a use for the spine, the experts get its memory."""
        self.is_held_up = False
        """Its quota is not to be had, so it makes do with a few slots that take any unit."""
        self.quota = 0
        self.fitted = FittedSlots()
        self.oversize: set[int] = set()
        self.slot_size = 0
        """Of a common slot."""
        self.slots = 0
        """How many of those the model may have."""
        self.margins = Margins()
        self.common: dict[int, int] = {}
        """Each of their segments' number of slots, the newest last."""
        self._units, self._make_segment = units, make_segment

    @property
    def size(self) -> int:
        return self.fitted.size + sum(self.common.values()) * self.slot_size

    @property
    def planned_size(self) -> int:
        return self.fitted.size + sum(self.fitted.planned.values()) + self.slots * self.slot_size

    def pinned(self) -> Indices:
        spine = self.rooms.spine
        return np.asarray(spine[np.isin(spine, [*self.fitted.slots, *self.fitted.planned])])

    def need(self, reserved: int) -> Need:
        rooms = self.rooms
        if not reserved:
            return Need(0, self.size, in_use=False)
        # Wide slots, so that a unit that turns out not to pack always has room.
        most = (self._units + reserved + SLACK) * rooms.wide
        return Need(reserved * rooms.wide, most, in_use=True)

    def divide(self, quota: int, reserved: int, window: int = 0) -> list[int]:
        self.quota, retired = quota, list[int]()
        if not reserved:
            return self._shed()
        size = self.rooms.common_size(quota, reserved, self.slot_size, self.pins)
        size = self.rooms.wide if self.is_held_up else size
        if size != self.slot_size:
            retired, self.common, self.slot_size = list(self.common), {}, size
        oversize = self.rooms.oversize(size)
        self.oversize = set(oversize.tolist())
        spine = self.rooms.spine if self.pins else oversize[:0]
        order = np.concatenate([oversize, spine[~np.isin(spine, oversize)]])
        retired += self._fit(order, len(oversize), reserved, window)
        self.slots = (quota - self.fitted.size - sum(self.fitted.planned.values())) // size
        while sum(self.common.values()) > self.slots:
            retired.append(self.common.popitem()[0])
        return retired

    def room(self, unused: int) -> int:
        """How many more common slots may be made, where so many bytes are to be had."""
        left = self.slots - sum(self.common.values())
        return max(0, min(left, unused // self.slot_size)) if left else 0

    def grow(self, unused: int) -> list[Slot]:
        """Raises BudgetError."""
        size = self.slot_size
        if not (room := self.room(unused)):
            return []
        count = min(room, max(1, self._step // size))
        number = self._make_segment(count * size)
        self.common[number] = count
        return [Slot(number, index * size, size) for index in range(count)]

    def fit(self, unit: int, unused: int) -> Slot | None:
        """The unit's own slot, if it has one or can have one now. Raises BudgetError."""
        fitted = self.fitted
        if fitted.planned.get(unit, unused + 1) <= unused:
            return fitted.make(unit, min(self._step, unused), self._make_segment)
        return fitted.slots.get(unit)

    @property
    def _step(self) -> int:
        return min(self.quota // SEGMENTS_PER_SHARE, GIB)

    def _fit(self, order: Indices, needed: int, reserved: int, window: int) -> list[int]:
        """Plans fitted slots for the first `needed` units, and for the next as far as is wise."""
        fitted, rooms, size = self.fitted, self.rooms.fitted, self.slot_size
        margins = margins_for(self.quota // size, reserved, window)

        def beside(slots: int) -> int:
            return self.quota - (reserved + slots) * size

        def wanted(units: Indices) -> int:
            return int(rooms[fitted.lacking(units)].sum())

        # The spine comes first, since every token needs all of it.
        slack = margins.window + margins.spare
        is_whole = len(order) == needed or fitted.size + wanted(order) <= beside(slack)
        slack += 0 if is_whole else margins.ahead
        self.margins = margins._replace(streamed=0 if is_whole else margins.ahead)
        # Slots that exist may keep the spare's room, or each new client would cost a segment.
        retired = fitted.shrink(
            max(beside(slack - margins.spare), int(rooms[order[:needed]].sum()))
        )
        while fitted.size and fitted.size + wanted(order[:needed]) > beside(0):
            retired += fitted.shrink(beside(0) - wanted(order[:needed]))
        lacking = fitted.lacking(order)
        count = np.searchsorted(rooms[lacking].cumsum(), beside(slack) - fitted.size, "right")
        fitted.plan(lacking[: max(int(count), len(fitted.lacking(order[:needed])))], rooms)
        return retired

    def _shed(self) -> list[int]:
        """A model that nobody uses keeps what it may of what it has, the spine above all."""
        retired = []
        while self.size > self.quota and self.common:
            retired.append(self.common.popitem()[0])
        self.slots, self.fitted.planned = sum(self.common.values()), {}
        return retired + self.fitted.shrink(self.quota)
