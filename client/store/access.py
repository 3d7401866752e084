"""How units are borrowed, whether from the store itself or by way of a GPU."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from deltafin.client.store.leases import Binding, Lease
from deltafin.daemon.protocol import Urgency


class Access(ABC):
    def arrivals(self, units: Iterable[int]) -> Iterator[list[Lease]]:
        """The units as they come, in any order. Each batch is good until the next is asked for.

        If the loop is left early, only a reset of the store ends its leases and wants.
        """
        waiting = dict.fromkeys(units)
        while waiting:
            leases = self.take(waiting)
            yield leases
            self.finish(leases)
            if len(leases) == len(waiting):
                return
            for lease in leases:
                del waiting[lease.unit]

    @abstractmethod
    def holds_all(self, units: Iterable[int]) -> bool: ...

    @abstractmethod
    def announce(self, units: Iterable[int], urgency: Urgency) -> None:
        """Has units read before they are needed. It goes with the next `take` or `flush`."""

    @abstractmethod
    def drop(self, units: Collection[int]) -> None:
        """Withdraws what was announced and will not be used."""

    @abstractmethod
    def take(self, units: Collection[int]) -> list[Lease]:
        """Waits for at least one of the units, and gives a batch of those that have come."""

    @abstractmethod
    def finish(self, leases: list[Lease]) -> None:
        """Call it once the back end has done, or queued, all its work on them."""

    @abstractmethod
    def is_kept(self, lease: Lease) -> bool:
        """Whether its unit can probably be taken again without a read."""

    @abstractmethod
    def bind(self, leases: list[Lease], table: Any, size: int) -> Binding | None:
        """For leases that have been taken, if all of them are kept."""

    @abstractmethod
    def take_bound(self, binding: Binding) -> Any:
        """Its table, or None if its leases must be taken anew."""

    @abstractmethod
    def finish_bound(self, binding: Binding) -> None: ...
