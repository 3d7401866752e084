"""The records of who holds which slot, and on what terms."""

import enum
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from deltafin.daemon.protocol import Failure, Grant, Urgency
from deltafin.tiers.names.origin import Hub


class Slot(NamedTuple):
    segment: int
    offset: int
    size: int
    is_fitted: bool = False
    """It was made for one unit. A common slot takes any unit that is not oversize."""


class Hold(enum.IntEnum):
    """What a lease counts against."""

    RESERVE = 0
    WINDOW = 1
    AHEAD = 2
    KEPT = 3
    RECALLED = 4
    """It was kept. Until it is released, it narrows its holder's window."""
    FITTED = 5
    """Nothing, since no other unit could have its slot."""


class Cause(enum.Enum):
    """Why a unit is read."""

    WANT = enum.auto()
    GUESS = enum.auto()
    REFILL = enum.auto()


# How a slot counts in its lease table's `SlotCounts`. Each standing includes those before it.
UNCOUNTED = 0
EXTRA = 1
"""Leased outside a reserve, or being read unasked."""
KEPT = 2
"""Whether or not recalled."""
SETTLED = 3
"""Kept and not recalled."""
_STANDINGS = UNCOUNTED, EXTRA, EXTRA, SETTLED, KEPT, UNCOUNTED
"""By `Hold`."""


@dataclass(eq=False, slots=True)
class CacheEntry:
    """A unit in a slot, or on its way there."""

    unit: int
    slot: Slot
    starts: list[int] | None = None
    """None while the slot belongs to its read."""
    is_packed: bool = False
    leases: dict["Holder", "LeaseRecord"] = field(default_factory=dict)
    standing: int = UNCOUNTED
    cause: Cause = Cause.WANT
    tier: str = "memory"
    """What its next use counts under: a guess remembers where it was read."""
    hub: Hub | None = None
    """Of the want that began its read."""

    @property
    def is_idle(self) -> bool:
        return self.starts is not None and not self.leases


@dataclass(eq=False, slots=True)
class LeaseRecord:
    """Made when a want is admitted, and granted once its entry is read."""

    entry: CacheEntry
    ticket: int
    hold: Hold
    urgency: Urgency
    is_recalled: bool = False


@dataclass(eq=False)
class Holder:
    """One client's wants and leases, and what it has yet to be told."""

    reserve: int = 0
    window: int = 0
    """See `protocol.Reserve`."""
    hub: Hub = field(default_factory=Hub)
    """Its own mirror and token, for the reads that it causes."""
    wants: list[dict[int, int]] = field(default_factory=lambda: [{} for _ in Urgency])
    """By urgency, the units that wait for admission, in order, each with its ticket."""
    leases: dict[int, LeaseRecord] = field(default_factory=dict)
    holds: list[int] = field(default_factory=lambda: [0] * len(Hold))
    """How many of its leases count against each `Hold`."""
    grants: dict[int, Grant] = field(default_factory=dict)
    failures: dict[int, Failure] = field(default_factory=dict)
    recalls: set[int] = field(default_factory=set)
    awaited: set[int] = field(default_factory=set)
    """The guesses for its next layer, which only a reserve may evict."""


@dataclass
class TierUsage:
    """By the tier that they came from, the experts and the bytes that clients were given."""

    experts: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    bytes: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    guesses_read: int = 0
    guesses_used: int = 0
    refilled: int = 0


@dataclass
class SlotCounts:
    """Counts common slots, not leases: clients that share a unit use one slot."""

    extra: int = 0
    kept: int = 0
    settled: int = 0

    def recount(self, entry: CacheEntry) -> None:
        before = entry.standing
        now = EXTRA if entry.starts is None and entry.cause is not Cause.WANT else UNCOUNTED
        for lease in entry.leases.values():
            if _STANDINGS[lease.hold] > now:
                now = _STANDINGS[lease.hold]
        if now != before:
            self.extra += (now >= EXTRA) - (before >= EXTRA)
            self.kept += (now >= KEPT) - (before >= KEPT)
            self.settled += (now == SETTLED) - (before == SETTLED)
            entry.standing = now
