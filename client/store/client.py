"""One model's units, leased from whichever daemon runs."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from deltafin.client.arrays import Array
from deltafin.client.observer import Observer
from deltafin.client.profile import Meter, Phase
from deltafin.client.store.access import Access
from deltafin.client.store.connection import DaemonConnection
from deltafin.client.store.leases import Binding, Lease, bind
from deltafin.client.store.routes import Routes
from deltafin.client.store.views import UnitViews
from deltafin.daemon.protocol import Urgency
from deltafin.daemon.protocol.leases import Step, WidePass
from deltafin.daemon.settings import Settings
from deltafin.tiers.catalog.owners import owned_by
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.errors import StoreError
from deltafin.tiers.names.host_share import WHOLE, HostShare
from deltafin.tiers.names.origin import Origin


class StoreClient(DaemonConnection, Access):
    def __init__(
        self,
        settings: Settings,
        origin: Origin,
        observer: Observer,
        host_share: HostShare = WHOLE,
        is_tower: bool = False,
    ) -> None:
        super().__init__(settings, origin, observer, host_share, is_tower)
        self.delivered: Counter[str] = Counter()
        """Payload bytes used so far, by the tier that they came from."""
        self.meter = Meter()
        self.takes_announced = False
        """Set by a user that takes or drops, without a pause, all that it announces for soon."""
        self.owned = owned_by(host_share, self.catalog)
        """For each unit, whether this host is the one to use it."""
        self.views = UnitViews(self.catalog)

    def tensors(self, lease: Lease) -> dict[str, Array]:
        """Read-only views; of a large matrix, only the rows in this unit.

        A packed unit is unpacked into memory of its own.
        """
        memory, starts = lease.slot.bytes, lease.starts
        if lease.is_packed:
            plain = np.empty(self.packing.plain_rooms[lease.unit], np.uint8)
            starts, memory = self.packing.unpack(lease.unit, memory.data, plain.data), plain
            memory.flags.writeable = False
        return self.views.tensors(lease.unit, memory, starts)

    def announce(self, units: Iterable[int], urgency: Urgency) -> None:
        with self._lock:
            if self._link:
                new = self._leases.want(units, urgency)
                if self.takes_announced and urgency is Urgency.SOON:
                    self._leases.needed.update(new)

    def holds_all(self, units: Iterable[int]) -> bool:
        return self._leases.holds_all(units)

    def step(self, step: Step) -> None:
        """Has the daemon guess the next layer's experts. It goes with the next `take`."""
        with self._lock:
            self._leases.step(step)

    def wide_pass(self, wide: WidePass) -> None:
        """It goes with the next `take`."""
        with self._lock:
            self._leases.wide_pass(wide)

    def flush(self) -> None:
        with self._lock:
            self._flush()

    def flush_if_due(self) -> None:
        with self._lock:
            if self._leases.is_due(self._batch):
                self._flush()

    def drop(self, units: Iterable[int]) -> None:
        with self._lock:
            self._leases.drop(units)

    def take(
        self, units: Collection[int], waits: bool = True, most: int = 0, urgent: int | None = None
    ) -> list[Lease]:
        """Unless it `waits`, it may give none. `most` limits the kept leases too.

        Only the first `urgent` units may come out of the reserve, but any arrival ends the wait.
        """
        with self._lock:
            if not self._leases.holds_all(units):
                self._surviving(lambda: self._ask(units, waits, urgent))
            leases = self._leases.take(units, most, self._batch)
            if self._leases.is_due(self._batch):
                self._flush()
            if notes := self._notes:
                self._notes = []
        for note in notes:
            self._observer.warn(note)
        return leases

    def finish(self, leases: list[Lease]) -> None:
        """Call it only when nothing will read these slots any more, not even a lazy graph."""
        with self._lock:
            if read := self._leases.finish(leases, self.delivered):
                self.meter.count(read, self._waiting_for(leases[0].unit))
            if self._leases.is_due(self._batch):
                self._flush()

    def is_kept(self, lease: Lease) -> bool:
        return lease.keep

    def bind(self, leases: list[Lease], table: Any, size: int) -> Binding | None:
        with self._lock:
            held = self._leases.held
            is_kept = all(lease.keep and held.get(lease.unit) is lease for lease in leases)
            return bind(leases, table, size) if is_kept else None

    def take_bound(self, binding: Binding) -> Any:
        with self._lock:
            if (table := binding.table) is not None:
                binding.users += 1
                self._leases.reused += binding.size
                self.delivered["memory"] += binding.size
        return table

    def finish_bound(self, binding: Binding) -> None:
        binding.users -= 1

    def report(
        self,
        routes: Routes,
        requests: Sequence[int] = (),
        positions: Sequence[int] = (),
        kept: Sequence[bool] | None = None,
    ) -> None:
        """Tells the daemon of a pass, without waiting. The sequences have an entry for each row.

        `kept` is False for a rejected draft. Rows without `requests` count only as heat.
        """
        with self._lock:
            self._outbox.add(routes, requests, positions, kept)
            if self._link:
                self._outbox.send(self._link.send, only_if_due=True)

    def _waiting_for(self, unit: int) -> Phase:
        return Phase.EXPERT_WAIT if self.catalog.kinds[unit] is Kind.EXPERT else Phase.SPINE_WAIT

    def _ask(self, units: Collection[int], waits: bool, urgent: int | None) -> None:
        link, leases = self._link, self._leases
        assert link
        self._drain(link)
        if self._has_answer(units):
            leases.want(units, Urgency.SOON)
            return
        leases.want(islice(units, urgent), Urgency.NOW)
        self._flush()
        if waits:
            working = self.meter.switch(self._waiting_for(next(iter(units))))
            while True:
                self._apply(link.receive())
                self._drain(link)
                if self._has_answer(units):
                    break
                self._flush()
            self.meter.switch(working)

    def _has_answer(self, units: Collection[int]) -> bool:
        leases = self._leases
        for unit in leases.failed:
            if unit in units:
                raise StoreError(leases.failed.pop(unit))
        return any(map(leases.held.__contains__, units))
