"""Decides which of the units in a model's common slots leaves next. No I/O."""

from collections.abc import Callable, Iterable, Sequence

from deltafin.tiers.catalog.units import Kind
from deltafin.warmer.retention import Retention

Queue = dict[int, None]
"""Units, the least recently used first."""


class Eviction:
    """Streamed units go first, then unused guesses, recalled experts, and other experts."""

    def __init__(self, kinds: Sequence[Kind], layers: Sequence[int]) -> None:
        self._streamed: Queue = {}
        self._guessed: Queue = {}
        self._dismissed: Queue = {}
        self._passing: Queue = {}
        """Streamed or recalled, and still leased or being read. No search has to step over them."""
        self.first_expert = len(kinds) - kinds.count(Kind.EXPERT)
        """The experts are the last units, and each layer has as many."""
        count = max(1, len(set(layers[self.first_expert :])))
        self._per_layer = (len(kinds) - self.first_expert) // count
        self._experts = Retention(count, self._per_layer)
        self._idle: set[int] = set()
        """Those of `_experts` that are neither leased nor being read: often few, or none."""
        self._queue_of: dict[int, Queue] = {}

    def touch(self, unit: int, is_idle: bool = False) -> None:
        """Notes that a cached unit was used."""
        if unit >= self.first_expert:
            if unit in self._queue_of:
                del self._queue_of.pop(unit)[unit]
            self._experts.use(number := unit - self.first_expert)
            (self._idle.add if is_idle else self._idle.discard)(number)
        else:
            self._move(unit, self._streamed if is_idle else self._passing)

    def rest(self, unit: int) -> None:
        """Notes that it is neither leased nor being read."""
        if unit in self._passing:
            self._move(unit, self._dismissed if unit >= self.first_expert else self._streamed)
        elif unit not in self._queue_of:
            self._idle.add(unit - self.first_expert)

    def route(self, units: Sequence[int]) -> None:
        """Notes the order in which a router ranked the experts that one layer is now using."""
        if units:
            self._experts.route([unit - self.first_expert for unit in units])

    def route_wide(self, first_unit: int, ids: Sequence[Sequence[int]]) -> None:
        """See `Retention.route_wide`. The layer is given by its first expert."""
        self._experts.route_wide((first_unit - self.first_expert) // self._per_layer, ids)

    def end_wide(self) -> None:
        self._experts.wide.clear()

    def guess(self, unit: int, is_wrong: bool) -> None:
        """Notes an expert that enters unasked: a guess, wrong until it is used, or a refill."""
        if is_wrong:
            self._move(unit, self._guessed)
        else:
            self._experts.add(unit - self.first_expert)

    def dismiss(self, unit: int) -> None:
        """Notes that it was recalled as the coldest, which saves a second search for it."""
        if unit not in self._queue_of:
            self._experts.remove(unit - self.first_expert)
            self._move(unit, self._passing)

    def forget(self, unit: int) -> None:
        if unit in self._queue_of:
            del self._queue_of.pop(unit)[unit]
        else:
            self._experts.remove(number := unit - self.first_expert)
            self._idle.discard(number)

    def coldest(self, is_eligible: Callable[[int], bool]) -> int | None:
        """Of those that `rest`, and of the guesses."""
        for queue in (self._streamed, self._guessed, self._dismissed):
            for unit in queue:
                if is_eligible(unit):
                    return unit
        idle = filter(self._idle.__contains__, self._experts.coldest_first()) if self._idle else ()
        return self._first(idle, is_eligible)

    def coldest_kept(self, is_eligible: Callable[[int], bool]) -> int | None:
        """Of those that are worth keeping, leased or not."""
        return self._first(self._experts.coldest_first(), is_eligible)

    def _first(self, experts: Iterable[int], is_eligible: Callable[[int], bool]) -> int | None:
        for number in experts:
            if is_eligible(number + self.first_expert):
                return number + self.first_expert
        return None

    def _move(self, unit: int, queue: Queue) -> None:
        if unit in self._queue_of:
            del self._queue_of[unit][unit]
        queue[unit] = None
        self._queue_of[unit] = queue
