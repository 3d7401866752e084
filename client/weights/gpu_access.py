"""How a GPU borrows units: for longer than the host does, or once and for all."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from deltafin.client.arrays import MappedSlot
from deltafin.client.kernels.choice import Card
from deltafin.client.kernels.gpu_queue import GpuQueue
from deltafin.client.store.access import Access
from deltafin.client.store.client import StoreClient
from deltafin.client.store.connection import BATCH
from deltafin.client.store.leases import Binding, Lease, bind
from deltafin.client.weights.device_cache import DeviceCache
from deltafin.daemon.protocol import Urgency
from deltafin.tiers.catalog.units import Kind


class QueuedAccess(Access):
    """A GPU reads a slot some time after the call, so a finished lease ends only then."""

    keep: DeviceCache | None = None

    def __init__(self, store: StoreClient, pending: GpuQueue) -> None:
        self._store, self._pending = store, pending

    def holds_all(self, units: Iterable[int]) -> bool:
        return self._store.holds_all(units)

    def announce(self, units: Iterable[int], urgency: Urgency) -> None:
        self._store.announce(units, urgency)

    def drop(self, units: Collection[int]) -> None:
        self._store.drop(units)

    def take(self, units: Collection[int], most: int = 0) -> list[Lease]:
        if leases := self._store.take(units, waits=False, most=most):
            return leases
        self.settle()  # The units may need the very slots that finished leases hold.
        return self._store.take(units, most=most)

    def finish(self, leases: list[Lease]) -> None:
        self._pending.hold(leases, streamed=self._count_streamed(leases))
        self._end_done()

    def is_kept(self, lease: Lease) -> bool:
        return lease.keep

    def bind(self, leases: list[Lease], table: Any, size: int) -> Binding | None:
        return self._store.bind(leases, table, size)

    def take_bound(self, binding: Binding) -> Any:
        return self._store.take_bound(binding)

    def finish_bound(self, binding: Binding) -> None:
        self._pending.hold([binding], streamed=0)

    def settle(self, *arrays: Any) -> None:
        """Waits for these and for all that was computed from leases, and ends the finished ones."""
        self._pending.settle(*arrays)
        self._end_done()

    def abandon(self) -> None:
        """Before the store client is reset."""
        self._pending.abandon()

    def _count_streamed(self, leases: list[Lease]) -> int:
        return sum(not lease.keep for lease in leases)

    def _end_done(self) -> None:
        leases = []
        for each in self._pending.take_done():
            if isinstance(each, Binding):
                self._store.finish_bound(each)
            else:
                leases.append(each)
        if leases:
            self._end(leases)

    def _end(self, leases: list[Lease]) -> None:
        self._store.finish(leases)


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
        sizes = store.packing.sizes_if(store.packs).tolist()
        self.keep = DeviceCache(card.free, sizes, spine, layers)
        self._upload = card.upload
        self._fresh: dict[int, tuple[Lease, Lease]] = {}
        """The copies that are in their first use, each with the lease that it is made from."""

    def holds_all(self, units: Iterable[int]) -> bool:
        return super().holds_all(self._absent(units))

    def announce(self, units: Iterable[int], urgency: Urgency) -> None:
        if absent := self._absent(units):
            super().announce(absent, urgency)

    def drop(self, units: Collection[int]) -> None:
        for copy, _ in [self._fresh[unit] for unit in units if unit in self._fresh]:
            copy.goes_on = False
            if not copy.users:
                self._end_use(copy)
        super().drop(units)

    def take(self, units: Collection[int], most: int = BATCH) -> list[Lease]:
        copies = list(filter(None, map(self.keep.copies.get, units)))
        copies = copies or [self._fresh[unit][0] for unit in units if unit in self._fresh]
        # A few at a time, since a host with much memory may hold a whole layer's experts.
        copies = copies or [self._copy(lease) for lease in super().take(units, most)]
        for copy in copies:
            copy.users, copy.goes_on = copy.users + 1, False
            self.keep.use(copy.unit)
        return copies

    def is_kept(self, lease: Lease) -> bool:
        return self.keep.copies.get(lease.unit) is lease

    def bind(self, leases: list[Lease], table: Any, size: int) -> Binding | None:
        return bind(leases, table, size) if all(map(self.is_kept, leases)) else None

    def take_bound(self, binding: Binding) -> Any:
        if binding.table is not None:
            binding.users += 1
            self._store.delivered["memory"] += binding.size
        return binding.table

    def abandon(self) -> None:
        self._fresh.clear()
        for copy in self.keep.copies.values():
            copy.users = 0
        super().abandon()

    def _absent(self, units: Iterable[int]) -> list[int]:
        return [unit for unit in units if unit not in self.keep.copies]

    def _copy(self, lease: Lease) -> Lease:
        """Starts the transfer. Each extent gets an array of its own, which is aligned."""
        extents, slot = self._store.catalog.extents_of(lease.unit), lease.slot
        extents = [self._store.packing.extent_of(lease.unit)] if lease.is_packed else extents
        arrays = [
            self._upload(slot.bytes[start : start + extent.length], slot)
            for start, extent in zip(lease.starts, extents, strict=True)
        ]
        self._pending.start(*arrays)
        on_device = MappedSlot(np.empty(0, np.uint8), arrays)
        copy = Lease(lease.unit, on_device, [], "memory", True, lease.is_packed, lease.size)
        self._fresh[lease.unit] = copy, lease
        return copy

    def _count_streamed(self, leases: list[Lease]) -> int:
        return sum(copy.unit in self._fresh for copy in leases)

    def _end(self, leases: list[Lease]) -> None:
        for copy in leases:
            copy.users -= 1
            if not (copy.users or copy.goes_on):
                self._end_use(copy)

    def _end_use(self, copy: Lease) -> None:
        fresh, lease = self._fresh.get(copy.unit, (None, copy))
        if fresh is copy:
            del self._fresh[copy.unit]
            # Only now is the copy known to be whole.
            self.keep.offer(copy, is_pinned=lease.keep)
            if copy.unit in self.keep.copies:
                lease.again = None
            self._store.finish([lease])
        else:
            self._store.delivered["memory"] += copy.size
