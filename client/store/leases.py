"""The client's side of its leases on one daemon: what it holds, wants and has yet to say."""

import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from deltafin.client.arrays import DTYPES, Array, MappedSlot
from deltafin.client.control.link import DaemonLost
from deltafin.daemon.protocol import Ask, Grant, Mapping, Update, Urgency, Want
from deltafin.daemon.protocol.leases import Step
from deltafin.tiers.catalog.units import Catalog
from deltafin.tiers.errors import BudgetError
from deltafin.tiers.memory import shared_memory

MOST_REMEMBERED = 8192
"""Units whose tensors' places need no working out again."""


@dataclass(eq=False, slots=True)
class Lease:
    unit: int
    slot: MappedSlot
    tensors: dict[str, Array]
    """Read-only views; of a large matrix, only the rows in this unit."""
    tier: str
    """Where the bytes came from, until their first use."""
    keep: bool
    users: int = 0
    is_new: bool = True
    prepared: Any = None
    """Whatever its user derives from `tensors`, kept for the next use."""


class _View(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    extent: int
    offset: int


@dataclass
class _Mapped:
    mapping: Mapping
    bytes: Array | None = None
    slots: dict[int, MappedSlot] = field(default_factory=dict)


class Leases:
    def __init__(self, catalog: Catalog, slot_size: int) -> None:
        self.held: dict[int, Lease] = {}
        self.failed: dict[int, str] = {}
        self.writable = False
        """Whether to map segments for writing, which Metal may need in order to read them."""
        self._views_of = lru_cache(MOST_REMEMBERED)(partial(_views_of, catalog))
        self._slot_size = slot_size
        self._wanted: dict[int, tuple[int, Urgency]] = {}
        self._recalled: set[int] = set()
        self._segments: dict[int, _Mapped] = {}
        self._tickets = itertools.count(1)
        self._news = Ask()

    def holds_all(self, units: Iterable[int]) -> bool:
        return all(map(self.held.__contains__, units))

    def reuse(self, units: Collection[int]) -> list[Lease] | None:
        """As `use` of every unit, if each is kept and has been used before."""
        leases = []
        for unit in units:
            lease = self.held.get(unit)
            if lease is None or lease.is_new or not lease.keep:
                return None
            leases.append(lease)
        for lease in leases:
            lease.users += 1
        self._news.used.extend(units)
        return leases

    def want(self, units: Iterable[int], urgency: Urgency) -> None:
        new = []
        for unit in units:
            if unit in self.held:
                continue
            if unit not in self._wanted:
                new.append(unit)
            elif urgency is Urgency.NOW and self._wanted[unit][1] is not urgency:
                self._wanted[unit] = self._wanted[unit][0], urgency
                self._news.hurry.append(unit)
        if new:
            ticket = next(self._tickets)
            self._wanted.update(dict.fromkeys(new, (ticket, urgency)))
            self._news.want.append(Want(ticket, urgency, new))

    def use(self, lease: Lease) -> str:
        """Returns the tier that this use counts under."""
        lease.users += 1
        tier, lease.tier = lease.tier, "memory"
        if lease.keep and not lease.is_new:  # The daemon counts the grant as the first use.
            self._news.used.append(lease.unit)
        lease.is_new = False
        return tier

    def step(self, step: Step) -> None:
        self._news.steps.append(step)

    def finish(self, lease: Lease) -> None:
        lease.users -= 1
        # A kept lease that was recalled meanwhile ends in `news`.
        if not lease.keep and self.held.get(lease.unit) is lease:
            self.drop([lease.unit])

    def drop(self, units: Iterable[int] | None = None) -> None:
        """Withdraws wants, and ends the leases that are neither in use nor to be kept."""
        for unit in [*self._wanted, *self.held] if units is None else units:
            self.failed.pop(unit, None)
            lease = self.held.get(unit)
            if lease and not lease.users and (not lease.keep or unit in self._recalled):
                del self.held[unit]
                self._recalled.discard(unit)
                self._news.release.append(unit)
            elif self._wanted.pop(unit, None):
                self._news.release.append(unit)
                # Releases apply first, so a want that is still unsent would outlive this one.
                for want in self._news.want:
                    if unit in want.units:
                        want.units.remove(unit)

    def apply(self, update: Update) -> None:
        self._segments.update({mapping.segment: _Mapped(mapping) for mapping in update.mappings})
        for grant in update.grants:
            if self._answered(grant.unit, grant.ticket) is not None:
                self.held[grant.unit] = self._lease(grant)
        for failure in update.failures:
            # What fails early is asked for again when it is needed.
            if self._answered(failure.unit, failure.ticket) is Urgency.NOW:
                self.failed[failure.unit] = failure.message
        self._recalled.update(unit for unit in update.recall if unit in self.held)
        for segment in update.unmap:
            self._segments.pop(segment, None)
            self._news.unmapped.append(segment)

    def news(self, even_hits: bool = False) -> Ask | None:
        """What the daemon must be told. Hits alone can wait, since they only guide eviction."""
        if self._recalled:
            self.drop(list(self._recalled))
        news = self._news
        is_due = news.want or news.release or news.hurry or news.unmapped or news.steps
        if not (is_due or (even_hits and news.used)):
            return None
        self._news = Ask()
        return news

    def _answered(self, unit: int, ticket: int) -> Urgency | None:
        wanted = self._wanted.get(unit)
        if wanted is None or wanted[0] != ticket:
            return None
        return self._wanted.pop(unit)[1]

    def _lease(self, grant: Grant) -> Lease:
        slot = self._slot(grant.segment, grant.offset)
        tensors = {
            name: np.ndarray(shape, dtype, slot.bytes, grant.starts[extent] + offset)
            for name, shape, dtype, extent, offset in self._views_of(grant.unit)
        }
        return Lease(grant.unit, slot, tensors, grant.tier, grant.keep)

    def _slot(self, segment: int, offset: int) -> MappedSlot:
        mapped = self._segments.get(segment)
        if mapped is None:
            raise DaemonLost  # An interrupt took the message that told of it.
        if mapped.bytes is None:
            mapping = mapped.mapping
            try:
                shared = shared_memory.attach(
                    mapping.address, mapping.name, mapping.size, self.writable
                )
            except (FileNotFoundError, ProcessLookupError):
                raise DaemonLost from None
            except OSError as error:
                raise BudgetError(
                    f"Cannot map the daemon's memory ({error.strerror}): use a smaller --memory."
                ) from error
            mapped.bytes = np.frombuffer(shared, np.uint8)
            mapped.bytes.flags.writeable = False
        if offset not in mapped.slots:
            mapped.slots[offset] = MappedSlot(mapped.bytes[offset : offset + self._slot_size])
        return mapped.slots[offset]


def _views_of(catalog: Catalog, unit: int) -> list[_View]:
    return [
        _View(name, (rows, *shape[1:]) if shape else (), DTYPES[dtype], extent, offset)
        for (name, dtype, shape), _, rows, extent, offset in catalog.pieces_of(unit)
    ]
