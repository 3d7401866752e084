"""`ExpertStore`: a model's experts as NumPy views of the daemon's memory, without MLX."""

import contextlib
import operator
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Self

import numpy as np

from deltafin.client.arrays import Array
from deltafin.client.observer import Observer
from deltafin.client.store.client import StoreClient
from deltafin.client.store.leases import Lease
from deltafin.client.store.routes import Routes
from deltafin.daemon.protocol import Urgency
from deltafin.daemon.protocol.leases import Step
from deltafin.daemon.settings import load_settings
from deltafin.tiers.errors import BudgetError, InputError

Tensors = dict[str, Array]
"""By their names within the expert. BF16 comes as uint16, since NumPy has no such type."""


class ExpertStore(contextlib.AbstractContextManager["ExpertStore"]):
    """For one thread at a time. A view is good only while its expert is leased: copy to keep."""

    def __init__(self, store: StoreClient) -> None:
        self._store = store
        self._units = store.catalog.expert_ranges
        self._reserved = self._in_use = 0
        self._is_greedy = False

    @classmethod
    def connect(
        cls,
        model: str | Path | None = None,
        *,
        memory: int | str | None = None,
        home: str | Path | None = None,
        store: str | None = None,
    ) -> Self:
        """Opens an alias, a hub repo or a folder, and starts a daemon if none runs.

        With `store`, an address like `tcp://host:port`, the model is read from that host.
        """
        settings = load_settings(model=model, memory=memory, home=home, store=store)
        experts = cls(StoreClient(settings, settings.origin(), Observer()))
        try:
            experts._reserve(1)
        except BaseException:
            experts.close()
            raise
        return experts

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._store.close()

    @property
    def layers(self) -> list[int]:
        """The layers that have experts."""
        return list(self._units)

    @property
    def experts_per_layer(self) -> int:
        return len(next(iter(self._units.values())))

    @contextlib.contextmanager
    def experts(self, layer: int, ids: Iterable[int]) -> Iterator[dict[int, Tensors]]:
        """Leases the experts all at once, until the block ends."""
        numbers = self._asked(layer, ids)
        leases: dict[int, Lease] = {}
        experts: dict[int, Tensors] = {}
        with self._room_for(len(numbers)):
            try:
                while waiting := [unit for unit in numbers if unit not in leases]:
                    leases.update({lease.unit: lease for lease in self._store.take(waiting)})
                experts.update({n: self._store.tensors(leases[u]) for u, n in numbers.items()})
                yield experts
            finally:
                experts.clear()
                self._store.finish(list(leases.values()))
                self._store.flush()

    def stream(self, layer: int, ids: Iterable[int]) -> Iterator[tuple[int, Tensors]]:
        """Any number of experts, in the order in which they arrive, each good until the next."""
        return self._stream(self._asked(layer, ids))

    def _stream(self, numbers: dict[int, int]) -> Iterator[tuple[int, Tensors]]:
        store = self._store
        with self._room_for(1):
            try:
                while numbers:
                    store.announce(numbers, Urgency.SOON)
                    (lease,) = store.take(self._awaited(numbers), most=1, urgent=1)
                    joins = store.joins
                    try:
                        yield numbers.pop(lease.unit), store.tensors(lease)
                    finally:
                        store.finish([lease])
            except GeneratorExit:
                # The collector may close this long after a reset, when the wants are another's.
                if joins == store.joins:
                    store.drop(numbers)
                raise
            finally:
                store.flush()

    def _awaited(self, units: Collection[int]) -> Collection[int]:
        """Any, or only one beside other users: a unit that is passed over holds a reserved slot."""
        if self._in_use == 1:
            return units
        ready = (unit for unit in units if self._store.holds_all([unit]))
        return [next(ready, next(iter(units)))]

    def _asked(self, layer: int, ids: Iterable[int]) -> dict[int, int]:
        """Each expert's id, by its unit. Asking for an expert adds to its heat."""
        if layer not in self._units:
            first, last = self.layers[0], self.layers[-1]
            raise InputError(f"Layer {layer} has no experts: they are in {first} to {last}.")
        units = self._units[layer]
        numbers = [operator.index(number) for number in ids]
        for number in numbers:
            if not 0 <= number < len(units):
                raise InputError(f"There is no expert {number}: ids go up to {len(units) - 1}.")
        asked = {units[number]: number for number in numbers}
        if asked:
            chosen = np.array([[[*asked.values()]]], np.uint16)
            self._store.report(Routes([int(layer)], chosen, np.ones(chosen.shape, np.float32)))
            if self._store.settings.prefetch:
                self._store.step(Step(int(layer), chosen[0].tolist()))
        return asked

    @contextlib.contextmanager
    def _room_for(self, count: int) -> Iterator[None]:
        try:
            self._reserve(self._in_use + count)
        except BudgetError as error:
            raise BudgetError(
                f"{self._in_use + count} experts do not fit in the cache at once: ask for fewer, "
                "use `stream`, or give the daemon more memory."
            ) from error
        self._in_use += count
        try:
            yield
        except GeneratorExit:
            raise
        except BaseException:
            self._store.reset(in_use=self._in_use > count)
            raise
        finally:
            self._in_use -= count
        # A small reserve is kept, since changing it costs a round trip.
        if not self._in_use and self._is_greedy:
            self._set_reserve(1)

    def _reserve(self, slots: int) -> None:
        if slots > self._reserved:
            self._set_reserve(slots)

    def _set_reserve(self, slots: int) -> None:
        plan = self._store.reserve(slots, experts_only=True)
        self._reserved = slots
        self._is_greedy = slots > max(1, plan.cache // self._store.model.slot_size // 4)
