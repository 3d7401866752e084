"""How a pass borrows units: from the store, and on a GPU for longer or once and for all."""

import functools
from collections.abc import Collection, Iterable, Iterator

import mlx.core as mx
import numpy as np

from deltafin.client.arrays import MappedSlot
from deltafin.client.kernels.choice import Card, Choice
from deltafin.client.kernels.gpu_queue import STREAMED_PER_GROUP, GpuQueue, start_work
from deltafin.client.store.client import StoreClient, Take
from deltafin.client.store.leases import Lease
from deltafin.client.weights.device_cache import DeviceCache
from deltafin.daemon.protocol import Urgency
from deltafin.tiers.catalog.units import Kind

MOST_COPIES = 16
"""Transfers that start together. With two groups of pending work, they fit the plan's room."""


class HostAccess:
    """For a back end that is done with a slot when its call returns. See `StoreClient`."""

    keep: DeviceCache | None = None

    def __init__(self, store: StoreClient) -> None:
        self._store = store

    def holds_all(self, units: Iterable[int]) -> bool:
        return self._store.holds_all(units)

    def announce(self, units: Iterable[int], urgency: Urgency, at_once: bool = True) -> None:
        self._store.announce(units, urgency, at_once)

    def drop(self, units: Collection[int]) -> None:
        self._store.drop(units)

    def take(self, units: Collection[int]) -> list[Lease]:
        """Only the back end may read these leases' tensors."""
        return self._store.take(units)

    def take_kept(self, units: Collection[int]) -> list[Lease] | None:
        return self._store.take_kept(units)

    def finish(self, leases: Iterable[Lease]) -> None:
        self._store.finish(leases)

    def arrivals(self, units: Iterable[int], take: Take) -> Iterator[list[Lease]]:
        return self._store.arrivals(units, take)

    def settle(self) -> None:
        """Evaluates all that was computed from leases, and ends the finished ones."""

    def abandon(self) -> None:
        """Before the store client is reset."""

    def close(self) -> None:
        """Frees what it keeps."""


class QueuedAccess(HostAccess):
    """For a GPU, which reads a slot some time after the call: a finished lease ends only then."""

    def __init__(self, store: StoreClient, pending: GpuQueue) -> None:
        super().__init__(store)
        self._pending = pending
        self._out: set[int] = set()
        self._again: dict[int, Urgency] = {}
        """Announced while still leased, which the store client would take for a hit."""

    def announce(self, units: Iterable[int], urgency: Urgency, at_once: bool = True) -> None:
        units = list(units)
        self._again |= {unit: urgency for unit in units if unit in self._out}
        self._store.announce(units, urgency, at_once)

    def drop(self, units: Collection[int]) -> None:
        for unit in units:
            self._again.pop(unit, None)
        self._store.drop(units)

    def take(self, units: Collection[int]) -> list[Lease]:
        # The unit may need the very slots that finished leases hold.
        leases = self._store.take(units, idle=self._pending.settle)
        for lease in leases:
            self._again.pop(lease.unit, None)
            self._out.add(lease.unit)
            self._pending.lent.add(lease.slot)
        return leases

    def take_kept(self, units: Collection[int]) -> None:
        """That shortcut saves microseconds, which only a CPU's small layers would notice."""

    def finish(self, leases: Iterable[Lease]) -> None:
        for lease in leases:
            self._pending.then(functools.partial(self._end, lease), is_streamed=not lease.keep)

    def arrivals(self, units: Iterable[int], take: Take) -> Iterator[list[Lease]]:
        """A few at a time, so that slots return early. What an exception leaves, `abandon` ends."""
        waiting = dict.fromkeys(units)
        while waiting:
            leases = take(waiting)
            while leases:
                batch, leases = leases[:STREAMED_PER_GROUP], leases[STREAMED_PER_GROUP:]
                for lease in batch:
                    del waiting[lease.unit]
                yield batch
                self.finish(batch)

    def settle(self) -> None:
        self._pending.settle()

    def abandon(self) -> None:
        self._out.clear()
        self._again.clear()
        self._pending.abandon()

    def _end(self, lease: Lease) -> None:
        self._store.finish([lease])
        if not lease.users:
            self._out.discard(lease.unit)
            self._pending.lent.discard(lease.slot)
            if (urgency := self._again.pop(lease.unit, None)) is not None:
                self.announce([lease.unit], urgency, at_once=False)


class DeviceCopyAccess(QueuedAccess):
    """For a GPU with memory of its own. It lends copies there, and a kept one needs no daemon.

    A unit never changes while its model is open, so a copy cannot go stale.
    """

    keep: DeviceCache

    def __init__(self, store: StoreClient, pending: GpuQueue, card: Card) -> None:
        super().__init__(store, pending)
        catalog, owned = store.catalog, store.owned
        groups = [catalog.of_kind(Kind.MATRIX).tolist(), *catalog.expert_ranges.values()]
        spine, *layers = ([unit for unit in units if owned[unit]] for units in groups)
        self.keep = DeviceCache(card.free, store.sizes, spine, layers)
        self._upload = card.upload
        self._waiting: dict[int, Lease] = {}
        self._originals: dict[Lease, Lease] = {}
        # A copy's host tensors give only places and shapes. Read by mistake, they are all NaN.
        self._blank = np.full(store.model.slot_size, 0xFF, np.uint8)
        self._blank.flags.writeable = False

    def holds_all(self, units: Iterable[int]) -> bool:
        return super().holds_all(self._absent(units))

    def announce(self, units: Iterable[int], urgency: Urgency, at_once: bool = True) -> None:
        if absent := self._absent(units):
            super().announce(absent, urgency, at_once)

    def take(self, units: Collection[int]) -> list[Lease]:
        store, kept = self._store, self.keep.copies
        if copies := [kept[unit] for unit in units if unit in kept]:
            store.delivered["memory"] += sum(store.sizes[copy.unit] for copy in copies)
        else:
            # A host with much memory may hold a whole layer's experts, and they all come at once.
            if not any(unit in self._waiting for unit in units):
                self._waiting |= {lease.unit: lease for lease in super().take(units)}
            ready = [unit for unit in units if unit in self._waiting][:MOST_COPIES]
            copies = [self._copy(self._waiting.pop(unit)) for unit in ready]
        for copy in copies:
            self.keep.use(copy.unit)
            self._pending.lent.add(copy.slot)
        return copies

    def finish(self, leases: Iterable[Lease]) -> None:
        for copy in leases:
            lease = self._originals.pop(copy, None)
            self._pending.lent.discard(copy.slot)
            ending = functools.partial(self._end_copy, copy, lease)
            self._pending.then(ending, is_streamed=lease is not None)

    def abandon(self) -> None:
        self._waiting.clear()
        self._originals.clear()
        super().abandon()

    def close(self) -> None:
        self.keep.resize(0)
        mx.clear_cache()

    def _absent(self, units: Iterable[int]) -> list[int]:
        return [unit for unit in units if unit not in self.keep.copies]

    def _copy(self, lease: Lease) -> Lease:
        """Starts the transfer. Each tensor gets its own array, as kernels need them aligned."""
        base, tensors, arrays = lease.slot.bytes.ctypes.data, {}, {}
        for name, view in lease.tensors.items():
            start = view.ctypes.data - base
            tensors[name] = np.ndarray(view.shape, view.dtype, self._blank, start)
            if view.size:
                arrays[start] = self._upload(view, lease.slot)
        self._pending.add(*arrays.values())
        start_work(*arrays.values())
        copy = Lease(lease.unit, MappedSlot(self._blank, arrays), tensors, "memory", keep=True)
        self._originals[copy] = lease
        return copy

    def _end_copy(self, copy: Lease, lease: Lease | None) -> None:
        if lease:
            # Only now is the copy known to be whole.
            self.keep.offer(copy, is_pinned=lease.keep)
            self._end(lease)


def access_for(store: StoreClient, choice: Choice) -> HostAccess:
    if choice.pending and choice.card:
        return DeviceCopyAccess(store, choice.pending, choice.card)
    return QueuedAccess(store, choice.pending) if choice.pending else HostAccess(store)
