"""One model's units, leased from whichever daemon runs."""

from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Sequence

from deltafin.client.observer import Observer
from deltafin.client.store.connection import DaemonConnection
from deltafin.client.store.leases import Lease
from deltafin.client.store.routes import Routes
from deltafin.daemon.protocol import Urgency
from deltafin.daemon.protocol.leases import Step
from deltafin.daemon.settings import Settings
from deltafin.tiers.catalog.owners import owned_by
from deltafin.tiers.errors import StoreError
from deltafin.tiers.names.host_share import WHOLE, HostShare
from deltafin.tiers.names.origin import Origin

Take = Callable[[Collection[int]], list[Lease]]


class StoreClient(DaemonConnection):
    def __init__(
        self, settings: Settings, origin: Origin, observer: Observer, host_share: HostShare = WHOLE
    ) -> None:
        super().__init__(settings, origin, observer, host_share)
        self.delivered: Counter[str] = Counter()
        """Payload bytes used so far, by the tier that they came from."""
        self.sizes: list[int] = self.catalog.sizes.tolist()
        self.owned = owned_by(host_share, self.catalog)
        """For each unit, whether this host is the one to use it."""

    def announce(self, units: Iterable[int], urgency: Urgency, at_once: bool = True) -> None:
        """Has units read before they are needed. Unless `at_once`, it goes with the next `take`."""
        with self._lock:
            if self._link:
                self._leases.want(units, urgency)
                if at_once:
                    self._flush()

    def holds_all(self, units: Iterable[int]) -> bool:
        return self._leases.holds_all(units)

    def step(self, step: Step) -> None:
        """Has the daemon guess the next layer's experts. It goes with the next `take`."""
        with self._lock:
            self._leases.step(step)

    def drop(self, units: Iterable[int]) -> None:
        """Withdraws what was announced and will not be used."""
        with self._lock:
            self._leases.drop(units)
            self._flush()

    def take(self, units: Collection[int], idle: Callable[[], None] | None = None) -> list[Lease]:
        """Waits for at least one of the units, and gives all that have come. `finish` them.

        `idle` is called before any wait, and may `finish` leases.
        """
        with self._lock:
            if not self._leases.holds_all(units):
                self._surviving(lambda: self._wait(units, idle))
            held = self._leases.held
            leases = [held[unit] for unit in units if unit in held]
            for lease in leases:
                self.delivered[self._leases.use(lease)] += self.sizes[lease.unit]
            self._flush()
            notes, self._notes = self._notes, []
        for note in notes:
            self._observer.warn(note)
        return leases

    def take_kept(self, units: Collection[int]) -> list[Lease] | None:
        """As `take` of all the units, if that needs no wait and has no warning to show."""
        with self._lock:
            if leases := None if self._notes else self._leases.reuse(units):
                self.delivered["memory"] += sum(map(self.sizes.__getitem__, units))
                self._flush()
        return leases

    def take_one(self, units: Collection[int]) -> list[Lease]:
        """As `take`, but only the unit that it gives can come out of the reserve."""
        with self._lock:
            self.announce(units, Urgency.SOON)
            ready = (unit for unit in units if unit in self._leases.held)
            return self.take([next(ready, next(iter(units)))])

    def finish(self, leases: Iterable[Lease]) -> None:
        """Call it only when nothing will read these slots any more, not even a lazy graph."""
        with self._lock:
            for lease in leases:
                self._leases.finish(lease)
            self._flush()

    def arrivals(
        self, units: Iterable[int], take: Take | None = None
    ) -> Generator[list[Lease], None, None]:
        """The units as they come, in any order. Each batch is good until the next is asked for."""
        waiting, joins = dict.fromkeys(units), self.joins
        try:
            while waiting:
                leases = (take or self.take)(waiting)
                joins = self.joins
                try:
                    for lease in leases:
                        del waiting[lease.unit]
                    yield leases
                finally:
                    self.finish(leases)
        finally:
            # The collector may close this long after a reset, when the wants are another's.
            if waiting and joins == self.joins:
                self.drop(waiting)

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

    def _wait(self, units: Collection[int], idle: Callable[[], None] | None) -> None:
        link, leases = self._link, self._leases
        assert link
        self._drain(link)
        leases.want(units, Urgency.NOW)
        while True:
            if failed := [unit for unit in leases.failed if unit in units]:
                raise StoreError(leases.failed.pop(failed[0]))
            if any(unit in leases.held for unit in units):
                return
            if idle:
                idle()
            self._flush()
            self._apply(link.receive())
            self._drain(link)
