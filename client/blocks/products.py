"""The products with weights that are in the store, and how one host alone makes them."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

from deltafin.client.arrays import Array
from deltafin.client.kernels.backend import Activation, Backend, ExpertWork
from deltafin.client.weights.matrices import Matrix
from deltafin.client.weights.places import Variants
from deltafin.client.weights.spine import Stack
from deltafin.client.weights.weights import Weights

_SIZE = attrgetter("size")


class Products(Protocol):
    """Made by this host or by a pool. Each answers in the kind of array that it is given."""

    environments: list[str]
    """The config, back end and versions of each other host."""

    def linear(self, x: Any, stack: Stack, width: int) -> Any: ...

    def look_up(self, matrix: Matrix, columns: int, ids: Array) -> Array: ...

    def experts(self, layer: int, x: Any, ids: Array, weights: Array) -> Any: ...

    def rest(self) -> None:
        """Stops reading ahead."""


class ExpertLayer(NamedTuple):
    first_unit: int
    experts: list[Variants]
    activation: Activation


class LocalProducts:
    def __init__(self, weights: Weights, backend: Backend) -> None:
        self.environments: list[str] = []
        self.look_up, self.rest = weights.look_up, weights.rest
        self.expert_layers: dict[int, ExpertLayer] = {}
        self._weights = weights
        self._backend = backend

    def linear(self, x: Any, stack: Stack, width: int) -> Any:
        return self._backend.linear(x, self._weights.spine.tables(stack, x.shape[-1]), width)

    def experts(self, layer: int, x: Any, ids: Array, weights: Array) -> Any:
        """Each expert is computed as it arrives."""
        first, experts, activation = self.expert_layers[layer]
        return self._backend.experts(x, self._batches(first, experts, ids), weights, activation)

    def _batches(
        self, first: int, experts: list[Variants], ids: Array
    ) -> Iterator[list[ExpertWork]]:
        positions: dict[int, list[int]] = {}
        for position, number in enumerate(ids.ravel().tolist()):
            positions.setdefault(first + number, []).append(position)
        for leases in self._weights.access.arrivals(positions):
            self._weights.meter.count(sum(map(_SIZE, leases)))
            yield [
                (*experts[it.unit - first][it.is_packed], positions[it.unit], it.slot, it.starts)
                for it in leases
            ]
