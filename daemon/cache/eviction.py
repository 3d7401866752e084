"""Decides which of a model's cached units leaves next. No I/O."""

from collections.abc import Callable, Sequence
from itertools import chain

from deltafin.tiers.catalog.spread import spread
from deltafin.tiers.catalog.units import Kind
from deltafin.warmer.retention import Retention

Queue = dict[int, None]
"""Units, the least recently used first."""


class Eviction:
    """Streamed units go first, then unused guesses, then experts, and the pinned spine last."""

    def __init__(self, kinds: Sequence[Kind], layers: Sequence[int]) -> None:
        self._kinds = kinds
        spine = [unit for unit, kind in enumerate(kinds) if kind is Kind.MATRIX]
        # What is pinned is spread evenly over a pass, so the drive never idles,
        # and a change in the number pinned moves no other unit.
        order = spread(len(spine)).tolist()
        self._ranks = {spine[place]: rank for rank, place in enumerate(order)}
        self._pinned_count = 0
        self._streamed: Queue = {}
        self._guessed: Queue = {}
        # The experts are the last units, and each layer has as many.
        self._first_expert = len(kinds) - kinds.count(Kind.EXPERT)
        count = max(1, len(set(layers[self._first_expert :])))
        self._experts = Retention(count, (len(kinds) - self._first_expert) // count)
        self._pinned: Queue = {}
        self._queue_of: dict[int, Queue] = {}

    @property
    def spine_units(self) -> int:
        return len(self._ranks)

    def is_among_first(self, unit: int, count: int) -> bool:
        """Whether `unit` is pinned when `count` units of the spine are."""
        return self._ranks.get(unit, count) < count

    def pin(self, count: int) -> None:
        if count != self._pinned_count:
            self._pinned_count = count
            for unit in [*self._streamed, *self._pinned]:
                self.touch(unit)

    def touch(self, unit: int) -> None:
        """Notes that a cached unit was used."""
        if self._kinds[unit] is Kind.EXPERT:
            self._leave_queue(unit)
            self._experts.use(unit - self._first_expert)
        else:
            is_pinned = self.is_among_first(unit, self._pinned_count)
            self._move(unit, self._pinned if is_pinned else self._streamed)

    def route(self, units: Sequence[int]) -> None:
        """Notes the order in which a router ranked the experts that one layer is now using."""
        if units:
            self._experts.route([unit - self._first_expert for unit in units])

    def guess(self, unit: int, is_wrong: bool) -> None:
        """Notes an expert that enters unasked: a guess, wrong until it is used, or a refill."""
        if is_wrong:
            self._move(unit, self._guessed)
        else:
            self._experts.add(unit - self._first_expert)

    def forget(self, unit: int) -> None:
        if not self._leave_queue(unit):
            self._experts.remove(unit - self._first_expert)

    def coldest(self, is_eligible: Callable[[int], bool], even_pinned: bool) -> int | None:
        experts = map(self._first_expert.__add__, self._experts.coldest_first())
        units = chain(self._streamed, self._guessed, experts, self._pinned if even_pinned else ())
        return next(filter(is_eligible, units), None)

    def _move(self, unit: int, queue: Queue) -> None:
        self._leave_queue(unit)
        queue[unit] = None
        self._queue_of[unit] = queue

    def _leave_queue(self, unit: int) -> bool:
        if (queue := self._queue_of.pop(unit, None)) is not None:
            del queue[unit]
        return queue is not None
