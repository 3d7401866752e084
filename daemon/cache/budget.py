"""Decides how much memory the cache gets, and how a model's part is used. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from deltafin.tiers.sizes import GIB, MIB
from deltafin.tiers.system.machine import MemoryReading

LARGEST_WINDOW = 24
LARGEST_AHEAD = 40
LARGEST_SPARE = 8
SLACK = 2 * LARGEST_WINDOW + LARGEST_SPARE
"""With this many slots beyond its units and reserves, a model's every lease can be kept."""

CALM_S = 20.0
COMPRESSION_ALARM = 256 * MIB
STREAK_S = 300.0
"""An alarm so soon after another shows that the ceiling is still too high."""
LARGEST_FILE_RESERVE = 8 * GIB


@dataclass(frozen=True)
class SlotQuotas:
    """How one model's common slots are used."""

    extra: int = 0
    """Slots that may be leased outside the clients' reserves."""
    window: int = 0
    """Of those, how many one client may hold for units that it is about to use."""
    ahead: int = 0
    """And how many for the spine that is read ahead."""
    kept: int = 0
    """Slots that clients may hold after use."""


class Margins(NamedTuple):
    """The common slots that a model needs beside its reserves, however much is pinned."""

    spare: int = 0
    """Never leased, so that a client can join while the others are stopped."""
    window: int = 0
    ahead: int = 0
    streamed: int = 0
    """As many as `ahead`, or none if the whole spine is pinned."""


def margins_for(slots: int, reserved: int, window: int = 0) -> Margins:
    """For memory that would make so many common slots. A client may ask for a wider `window`."""
    spare = min(slots // 8, LARGEST_SPARE)
    extra = max(0, slots - reserved - spare)
    window = min(-(-extra // 4), max(window, LARGEST_WINDOW))
    return Margins(spare, window, min(extra // 3, LARGEST_AHEAD))


def quotas_for(slots: int, reserved: int, margins: Margins) -> SlotQuotas:
    extra = max(0, slots - reserved - min(margins.spare, slots // 2))
    window = min(margins.window, extra)
    usual = min(window, LARGEST_WINDOW)
    # One window is for leases whose recall is not yet answered.
    kept = max(0, extra - window - usual - margins.streamed)
    # With less, one layer's leases would recall each other before they are used.
    return SlotQuotas(extra, window, min(margins.ahead, extra), kept * (kept >= usual))


@dataclass(frozen=True)
class Need:
    """One model's claim on the budget, in bytes."""

    least: int
    most: int
    in_use: bool


def divide(budget: int, needs: Sequence[Need]) -> list[int]:
    """Each model's bytes: its reserves, then an even part. Models not in use get the rest."""
    quotas = [need.least for need in needs]
    left = max(0, budget - sum(quotas))
    for in_use in (True, False):
        group = [(index, need) for index, need in enumerate(needs) if need.in_use == in_use]
        group.sort(key=lambda item: item[1].most - item[1].least)
        for served, (index, need) in enumerate(group):
            more = min(need.most - need.least, left // (len(group) - served))
            quotas[index] += more
            left -= more
    return quotas


def headroom(total: int) -> int:
    """What is left to the system: a cache that causes paging is far worse than a small one."""
    return max(total // 10, min(GIB, total // 8))


class Budget:
    """The cache's size in bytes, which follows the machine's free memory.

    `used` is what the cache holds now, and `growth` what clients have yet to allocate.
    """

    def __init__(self, setting: int | None, reading: MemoryReading) -> None:
        self.setting = setting
        self.size = self._ceiling = 0
        self._compressed = reading.compressed
        self._calm_from = 0.0
        self._shortfall = 0
        """Memory that looked free, and that the system would give only by compressing."""
        self._step, self._streak_until = 0, 0.0
        self.plan(reading, used=0, growth=0, limit=None)

    def plan(self, reading: MemoryReading, used: int, growth: int, limit: int | None) -> None:
        """Sets the size that clients are told, and the most that `follow` may grow to."""
        # As the cache is wired, macOS insists on less file cache, so there it may still grow.
        hoped = max(0, self._room(reading, used, floor=0) - growth)
        self._ceiling = min(size for size in (self.setting or hoped, limit) if size is not None)
        self.size = min(self._ceiling, max(0, self._safe(reading, used) - growth))

    def follow(self, reading: MemoryReading, used: int, growth: int, now: float) -> None:
        safe = self._safe(reading, used)
        margin = headroom(reading.total) // 2  # So that the size does not follow every flicker.
        squeezed = reading.compressed - self._compressed
        is_squeezed = squeezed > COMPRESSION_ALARM
        if is_squeezed or squeezed < 0:
            self._compressed = reading.compressed
        if is_squeezed or self.size > safe + margin:
            self.size = max(0, min(self.size, safe, used - squeezed if is_squeezed else safe))
            self._calm_from = now + CALM_S
            if is_squeezed and used:  # Or it would grow back, and provoke the compressor again.
                # One alarm may be another program's doing, and must not cost all the empty part.
                self._step = max(squeezed, 2 * self._step * (now < self._streak_until))
                self._streak_until = now + STREAK_S
                self._shortfall += min(self._step, max(0, safe - growth - self.size))
        elif now >= self._calm_from and safe - growth > min(self.size + margin, self._ceiling):
            self.size = min(self._ceiling, safe - growth)

    def start_afresh(self) -> None:
        """Forgets the compressor's alarms."""
        self._shortfall = self._step = 0

    def _safe(self, reading: MemoryReading, used: int) -> int:
        return self._room(reading, used, reading.file_floor or 0) - self._shortfall

    def _room(self, reading: MemoryReading, used: int, floor: int) -> int:
        left = headroom(reading.total)
        if reading.file_floor is not None and not self.setting:
            left = left // 2 + max(floor, min(LARGEST_FILE_RESERVE, reading.total // 8))
        return reading.available + used - max(left, headroom(reading.total))
