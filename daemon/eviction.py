"""Decides which of a model's cached units leaves next. No I/O."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from deltafin.tiers.catalog import Kind

_GOLDEN = 0.6180339887498949

Queue = dict[int, None]
"""Units, the least recently used first."""


class Eviction:
    """Streamed units go first, then experts layer by layer, and the pinned spine last.

    One queue for all experts would never hit until it held a whole token's worth.
    """

    def __init__(self, kinds: Sequence[Kind], layers: Sequence[int]) -> None:
        self._kinds = kinds
        self._layers = layers
        spine = [unit for unit, kind in enumerate(kinds) if kind is Kind.MATRIX]
        # Every prefix of this order is spread evenly over a pass, so the drive never idles,
        # and a change in the number pinned moves no other unit.
        order = sorted(range(len(spine)), key=lambda place: place * _GOLDEN % 1)
        self._ranks = {spine[place]: rank for rank, place in enumerate(order)}
        self._pinned_count = 0
        self._streamed: Queue = {}
        self._condemned: Queue = {}
        self._experts: dict[int, Queue] = defaultdict(dict)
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
            self._move(unit, self._experts[self._layers[unit]])
        else:
            is_pinned = self.is_among_first(unit, self._pinned_count)
            self._move(unit, self._pinned if is_pinned else self._streamed)

    def guess(self, unit: int, is_wrong: bool) -> None:
        """Notes an expert that was never used: a guess that went stale, or a refill from heat."""
        self._move(unit, self._condemned if is_wrong else self._experts[self._layers[unit]])

    def condemn(self, unit: int) -> None:
        """Takes an expert out of its layer's count, to leave soon unless it is used again."""
        if self._kinds[unit] is Kind.EXPERT:
            self._move(unit, self._condemned)

    def forget(self, unit: int) -> None:
        del self._queue_of.pop(unit)[unit]

    def coldest(self, is_eligible: Callable[[int], bool], even_pinned: bool) -> int | None:
        for queue in self._queues(even_pinned):
            for unit in queue:
                if is_eligible(unit):
                    return unit
        return None

    def _queues(self, even_pinned: bool) -> Iterator[Queue]:
        yield self._streamed
        yield self._condemned
        yield from sorted(self._experts.values(), key=len, reverse=True)
        if even_pinned:
            yield self._pinned

    def _move(self, unit: int, queue: Queue) -> None:
        if unit in self._queue_of:
            self.forget(unit)
        queue[unit] = None
        self._queue_of[unit] = queue
