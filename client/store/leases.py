"""The client's side of its leases on one daemon: what it holds, wants and has yet to say."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec.structs import replace

from deltafin.client.arrays import Array, MappedSlot
from deltafin.client.control.link import DaemonLost
from deltafin.daemon.protocol import Ask, Grant, Mapping, Update, Urgency, Want
from deltafin.daemon.protocol.leases import Step, WidePass
from deltafin.tiers.errors import BudgetError
from deltafin.tiers.memory import shared_memory


@dataclass(eq=False, slots=True)
class Binding:
    """Kept leases that are used as one, at a cost that does not depend on their number."""

    table: Any
    """What the back end has made of them. None once one of them has been recalled or lost."""
    size: int
    users: int = 0


@dataclass(eq=False, slots=True)
class Lease:
    unit: int
    slot: MappedSlot
    starts: list[int]
    """Of the unit's extents in the slot."""
    tier: str
    """Where the bytes came from, until their first use has ended."""
    keep: bool
    is_packed: bool
    size: int
    """Of the unit, as it lies in the slot."""
    users: int = 0
    is_new: bool = True
    goes_on: bool = False
    """Set by a user that will take it again at once, and so does not end it by finishing."""
    again: Urgency | None = None
    """It was announced anew while in use."""
    bindings: Sequence[Binding] = ()

    @property
    def is_in_use(self) -> bool:
        return bool(self.users) or any(binding.users for binding in self.bindings)

    def unbind(self) -> None:
        for binding in self.bindings:
            binding.table = None


def bind(leases: Iterable[Lease], table: Any, size: int) -> Binding:
    binding = Binding(table, size)
    for lease in leases:
        lease.bindings = [binding, *(b for b in lease.bindings if b.users or b.table is not None)]
    return binding


@dataclass
class _Mapped:
    mapping: Mapping
    bytes: Array | None = None
    slots: dict[int, MappedSlot] = field(default_factory=dict)


class Leases:
    def __init__(self, sizes: tuple[list[int], list[int]]) -> None:
        """`sizes` has each unit's bytes: plain, and packed."""
        self.held: dict[int, Lease] = {}
        self.failed: dict[int, str] = {}
        self.needed: set[int] = set()
        """Announced, and sure to be taken or dropped soon. A recall waits for that."""
        self.writable = False
        """Whether to map segments for writing, which Metal may need in order to read them."""
        self.reused = 0
        """Bytes of bindings, which the daemon has yet to hear of."""
        self._sizes = sizes
        self._wanted: dict[int, tuple[int, Urgency]] = {}
        self._recalled: set[int] = set()
        self._segments: dict[int, _Mapped] = {}
        self._tickets = itertools.count(1)
        self._news = Ask()

    def holds_all(self, units: Iterable[int]) -> bool:
        return all(map(self.held.__contains__, units))

    def want(self, units: Iterable[int], urgency: Urgency) -> list[int]:
        """Gives those that are new."""
        held, wanted, new = self.held, self._wanted, []
        for unit in units:
            if lease := held.get(unit):
                if urgency is Urgency.AHEAD and lease.users and not (lease.keep or lease.goes_on):
                    lease.again = urgency
            elif unit not in wanted:
                new.append(unit)
            elif urgency is Urgency.NOW and wanted[unit][1] is not urgency:
                wanted[unit] = wanted[unit][0], urgency
                self._news.hurry.append(unit)
        if new:
            ticket = next(self._tickets)
            wanted.update(dict.fromkeys(new, (ticket, urgency)))
            self._news.want.append(Want(ticket, urgency, new))
        return new

    def take(self, units: Iterable[int], most: int, most_streamed: int) -> list[Lease]:
        taken: list[Lease] = []
        for lease in filter(None, map(self.held.get, units)):
            if not lease.keep:
                if not most_streamed:
                    continue
                most_streamed -= 1
            lease.users += 1
            lease.goes_on, lease.again = False, None
            taken.append(lease)
            self.needed.discard(lease.unit)
            if len(taken) == most:
                break
        return taken

    def step(self, step: Step) -> None:
        self._news.steps.append(step)

    def wide_pass(self, wide: WidePass) -> None:
        self._news.wide.append(wide)

    def finish(self, leases: Iterable[Lease], delivered: Counter[str]) -> int:
        """Adds the bytes of each use that ends to `delivered`, and gives those that were read."""
        used, read, from_memory = self._news.used, 0, 0
        for lease in leases:
            lease.users -= 1
            if lease.users or lease.goes_on:
                continue
            unit = lease.unit
            if lease.is_new and lease.tier != "memory":
                # The hub sends no unit packed.
                size = self._sizes[0][unit] if lease.tier == "remote" else lease.size
                delivered[lease.tier] += size
                read += size
            else:
                from_memory += lease.size
            if not lease.is_new:  # The daemon has counted the grant as the first use.
                used.append(unit)
            lease.is_new = False
            if not lease.keep and self.held.get(unit) is lease:
                self._release(lease)
        if from_memory:
            delivered["memory"] += from_memory
        return read

    def drop(self, units: Iterable[int] | None = None) -> None:
        """Withdraws wants, and ends the leases that are not to be kept, once they are unused."""
        for unit in [*self._wanted, *self.held] if units is None else units:
            self.failed.pop(unit, None)
            self.needed.discard(unit)
            if lease := self.held.get(unit):
                lease.goes_on, lease.again = False, None
                if not (lease.keep or lease.users):
                    self._release(lease)
            elif self._wanted.pop(unit, None):
                self._news.release.append(unit)
                # Releases apply first, so a want that is still unsent would outlive this one.
                for want in self._news.want:
                    if unit in want.units:
                        want.units.remove(unit)

    def apply(self, update: Update) -> None:
        for mapping in update.mappings:
            self._segments[mapping.segment] = _Mapped(mapping)
        held, wanted = self.held, self._wanted
        for grant in update.grants:
            if (want := wanted.get(grant.unit)) and want[0] == grant.ticket:
                del wanted[grant.unit]
                held[grant.unit] = self._lease(grant)
        for failure in update.failures:
            if (want := wanted.get(failure.unit)) and want[0] == failure.ticket:
                del wanted[failure.unit]
                if want[1] is Urgency.NOW:  # What fails early is asked for again when needed.
                    self.failed[failure.unit] = failure.message
        for lease in filter(None, map(held.get, update.recall)):
            lease.unbind()
            lease.keep = False
            self._recalled.add(lease.unit)
        for segment in update.unmap:
            self._segments.pop(segment, None)
            self._news.unmapped.append(segment)

    def is_due(self, batch: int) -> bool:
        """Whether the daemon would be idle, or short of slots, for lack of the news."""
        news = self._news
        if news.steps or len(news.release) >= batch:
            return True
        if not news.want:
            return False
        # While it has other wants to work on, those for the spine ahead can gather.
        unsent = sum(len(want.units) for want in news.want)
        is_urgent = any(want.urgency is not Urgency.AHEAD for want in news.want)
        return is_urgent or len(self._wanted) - unsent < batch

    def news(self, even_hits: bool = False) -> Ask | None:
        """What the daemon must be told. Hits alone can wait, since they only guide eviction."""
        for unit in list(self._recalled):
            if not ((lease := self.held[unit]).users or unit in self.needed):
                self._release(lease)
        news = self._news
        is_due = news.want or news.release or news.hurry or news.unmapped or news.steps or news.wide
        if not (is_due or (even_hits and (news.used or self.reused))):
            return None
        self._news, reused, self.reused = Ask(), self.reused, 0
        return replace(news, reused=reused) if reused else news

    def _release(self, lease: Lease) -> None:
        if lease.bindings and lease.is_in_use:
            return  # It has been recalled, so `news` comes back to it.
        self._recalled.discard(lease.unit)
        del self.held[lease.unit]
        self._news.release.append(lease.unit)
        if lease.again is not None:
            self.want([lease.unit], lease.again)

    def _lease(self, grant: Grant) -> Lease:
        mapped = self._segments.get(grant.segment)
        if mapped is None:
            raise DaemonLost  # An interrupt took the message that told of it.
        slot = mapped.slots.get(grant.offset) or self._map(mapped, grant.offset, grant.size)
        unit, is_packed = grant.unit, grant.is_packed
        size = self._sizes[is_packed][unit]
        return Lease(unit, slot, grant.starts, grant.tier, grant.keep, is_packed, size)

    def _map(self, mapped: _Mapped, offset: int, size: int) -> MappedSlot:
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
        slot = mapped.slots[offset] = MappedSlot(mapped.bytes[offset : offset + size])
        return slot
