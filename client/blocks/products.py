"""The products with weights that are in the store, and how one host alone makes them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from deltafin.client.arrays import Array
from deltafin.client.kernels.backend import Activation, Backend, Expert, ExpertWork
from deltafin.client.profile import Phase
from deltafin.client.weights.weights import Matrix, Weights

Split = Callable[[Mapping[str, Array]], Expert]
"""Finds the three matrices among an expert's tensors, as views."""


class Products(Protocol):
    """Made by this host or by a pool. Each answers in the kind of array that it is given."""

    environments: list[str]
    """The config, back end and versions of each other host."""

    def linear(self, x: Any, matrices: list[Matrix], width: int) -> Any: ...

    def look_up(self, matrix: Matrix, columns: int, ids: Array) -> Array: ...

    def experts(self, layer: int, x: Any, ids: Array, weights: Array) -> Any: ...

    def rest(self) -> None:
        """Stops reading ahead."""


class LocalProducts:
    def __init__(self, weights: Weights, backend: Backend) -> None:
        self.environments: list[str] = []
        self.look_up, self.rest = weights.look_up, weights.rest
        self.expert_layers: dict[int, tuple[range, Split, Activation]] = {}
        """Each layer's units, and how its experts are computed."""
        self._weights = weights
        self._backend = backend

    def linear(self, x: Any, matrices: list[Matrix], width: int) -> Any:
        return self._backend.linear(x, self._weights.rows(matrices), width)

    def experts(self, layer: int, x: Any, ids: Array, weights: Array) -> Any:
        """Each expert is computed as it arrives."""
        units, split, activation = self.expert_layers[layer]
        return self._backend.experts(x, self._batches(units, split, ids), weights, activation)

    def _batches(self, units: range, split: Split, ids: Array) -> Iterator[list[ExpertWork]]:
        weights = self._weights
        positions: dict[int, list[int]] = {}
        for position, number in enumerate(ids.ravel().tolist()):
            positions.setdefault(units[number], []).append(position)
        for leases in weights.arrivals(positions, Phase.EXPERT_WAIT):
            works = []
            for lease in leases:
                lease.prepared = lease.prepared or split(lease.tensors)
                where = np.array(positions[lease.unit])
                works.append(ExpertWork(lease.prepared, where, lease.slot))
            weights.meter.count(len(leases) * weights.store.sizes[leases[0].unit])
            yield works
