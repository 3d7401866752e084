"""The records of who holds which slot, and on what terms."""

import enum
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from deltafin.daemon.protocol import Failure, Grant, Urgency
from deltafin.tiers.names.origin import Hub


class Slot(NamedTuple):
    segment: int
    offset: int


class Hold(enum.IntEnum):
    """What a lease counts against."""

    RESERVE = 0
    WINDOW = 1
    AHEAD = 2
    KEPT = 3
    RECALLED = 4
    """It was kept. Until it is released, it narrows its holder's window."""


class Cause(enum.Enum):
    """Why a unit is read."""

    WANT = enum.auto()
    GUESS = enum.auto()
    REFILL = enum.auto()


class Standing(NamedTuple):
    """How a slot counts in its lease table's `SlotCounts`."""

    is_extra: bool = False
    """Leased outside a reserve, or being read unasked."""
    is_kept: bool = False
    """Kept, whether or not recalled."""
    is_settled: bool = False
    """Kept and not recalled."""


@dataclass(eq=False, slots=True)
class CacheEntry:
    """A unit in a slot, or on its way there."""

    unit: int
    slot: Slot
    starts: list[int] | None = None
    """None while the slot belongs to its read."""
    leases: dict["Holder", "LeaseRecord"] = field(default_factory=dict)
    standing: Standing = field(default_factory=Standing)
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
    hub: Hub = field(default_factory=Hub)
    """Its own mirror and token, for the reads that it causes."""
    wants: dict[Urgency, dict[int, int]] = field(default_factory=lambda: {u: {} for u in Urgency})
    """Units that wait for admission, in order, each with its ticket."""
    leases: dict[int, LeaseRecord] = field(default_factory=dict)
    holds: Counter[Hold] = field(default_factory=Counter)
    grants: dict[int, Grant] = field(default_factory=dict)
    failures: dict[int, Failure] = field(default_factory=dict)
    recalls: set[int] = field(default_factory=set)
    awaited: set[int] = field(default_factory=set)
    """The guesses for its next layer, which only a reserve may evict."""


@dataclass
class TierUsage:
    """By the tier that they came from, the experts and the bytes that clients were given."""

    experts: Counter[str] = field(default_factory=Counter)
    bytes: Counter[str] = field(default_factory=Counter)
    guesses_read: int = 0
    guesses_used: int = 0
    refilled: int = 0


@dataclass
class SlotCounts:
    """Counts slots, not leases: clients that share a unit use one slot."""

    extra: int = 0
    kept: int = 0
    settled: int = 0

    def recount(self, entry: CacheEntry) -> None:
        holds = {lease.hold for lease in entry.leases.values()}
        settled, before = Hold.KEPT in holds, entry.standing
        is_unasked = entry.cause is not Cause.WANT and entry.starts is None
        is_extra = is_unasked or bool(holds - {Hold.RESERVE})
        now = Standing(is_extra, settled or Hold.RECALLED in holds, settled)
        self.extra += now.is_extra - before.is_extra
        self.kept += now.is_kept - before.is_kept
        self.settled += now.is_settled - before.is_settled
        entry.standing = now
