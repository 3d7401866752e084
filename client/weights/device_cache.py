"""Decides which units stay on a GPU that has memory of its own. No I/O.

The spine comes first, since every token needs all of it. The layers share the rest evenly.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from deltafin.client.store.leases import Lease

GOLDEN = (math.sqrt(5) - 1) / 2
"""Its multiples spread any share of the spine evenly over the pass, so the link never idles."""
HALF_LIFE = 8
"""Of an expert's uses, counted in uses of its layer for each expert that the layer has."""


@dataclass(eq=False)
class _Partition:
    """The spine, or one layer's experts. A unit's score never falls while it is here."""

    tick: float = 0.0
    now: float = 0.0
    room: int = 0
    used: int = 0
    units: dict[int, int] = field(default_factory=dict)
    """Each with its bytes."""
    floor: float = -math.inf
    """No unit here scores less, which saves most searches for the lowest."""


class DeviceCache:
    def __init__(
        self, memory: int, sizes: Sequence[int], spine: Iterable[int], layers: Iterable[list[int]]
    ) -> None:
        """`sizes` are as expected. A unit may turn out to come plain, and so larger."""
        self.memory = memory
        """What was free on the GPU before the model was loaded. `resize` gives units a part."""
        self.copies: dict[int, Lease] = {}
        self._sizes, self._budget = list(sizes), 0
        self._spine, self._places = _Partition(), {unit: place for place, unit in enumerate(spine)}
        self._partitions = dict.fromkeys(self._places, self._spine)
        self._layers: list[_Partition] = []
        for units in filter(None, layers):
            self._layers.append(_Partition(tick=1 / (HALF_LIFE * len(units))))
            self._partitions |= dict.fromkeys(units, self._layers[-1])
        self._spine_bytes = sum(sizes[unit] for unit in self._places)
        self._expert_bytes = sum(sizes[unit] for unit in self._partitions) - self._spine_bytes
        self._scores: dict[int, float] = {}

    @property
    def rooms(self) -> tuple[int, int]:
        """The bytes for the spine, and for experts."""
        return self._spine.room, min(
            self._expert_bytes, sum(partition.room for partition in self._layers)
        )

    @property
    def totals(self) -> tuple[int, int]:
        """What all of the spine and all experts would take."""
        return self._spine_bytes, self._expert_bytes

    def resize(self, budget: int) -> None:
        self._budget = budget
        self._spine.room = min(budget, self._spine_bytes)
        for partition in self._layers:
            partition.room = (budget - self._spine.room) // len(self._layers)
        for partition in (self._spine, *self._layers):
            if partition.used > partition.room:
                lowest = sorted(partition.units, key=self._scores.__getitem__, reverse=True)
                while partition.used > partition.room:
                    self._evict(partition, lowest.pop())

    def use(self, unit: int) -> None:
        """An expert's score is the logarithm of its uses, of which later ones count for more."""
        partition = self._partitions.get(unit)
        if partition and partition is not self._spine:
            partition.now += partition.tick
            earlier = 2 ** (self._scores.get(unit, -math.inf) - partition.now)
            self._scores[unit] = partition.now + math.log2(1 + earlier)

    def offer(self, copy: Lease, is_pinned: bool) -> None:
        """Keeps the copy of a unit that was used, if there is room or it beats another.

        `is_pinned` says that the daemon keeps it too, so that it would save only the link.
        """
        unit = copy.unit
        partition, size = self._partitions.get(unit), copy.size
        if partition is self._spine and size != self._sizes[unit]:
            self._spine_bytes += size - self._sizes[unit]
            self._sizes[unit] = size
            self.resize(self._budget)
        if partition is None or unit in self.copies or size > partition.room:
            return
        if partition is self._spine:
            self._scores[unit] = self._places[unit] * GOLDEN % 1 - is_pinned
        score = self._scores[unit]
        while partition.used + size > partition.room:
            if score <= partition.floor:
                return
            lowest = min(partition.units, key=self._scores.__getitem__)
            partition.floor = self._scores[lowest]
            if score > partition.floor:
                self._evict(partition, lowest)
        partition.floor = min(partition.floor, score)
        partition.used += size
        partition.units[unit] = size
        self.copies[unit] = copy

    def _evict(self, partition: _Partition, unit: int) -> None:
        partition.used -= partition.units.pop(unit)
        if copy := self.copies.pop(unit, None):
            copy.unbind()
