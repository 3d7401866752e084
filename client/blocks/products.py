"""The products with weights that are in the store, and how one host alone makes them."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import numpy as np

from deltafin.client.arrays import Array
from deltafin.client.kernels.backend import Activation, Backend, ExpertWork, row_slices
from deltafin.client.kernels.conversions import like
from deltafin.client.weights.matrices import Matrix
from deltafin.client.weights.places import Variants
from deltafin.client.weights.spine import Stack
from deltafin.client.weights.weights import Weights

_SIZE = attrgetter("size")

Outputs = tuple[Array, Array]
"""Some positions in the flattened routes [rows, top_k], and the expert's output for each."""


class Products(Protocol):
    """Made by this host or by a pool. Each answers in the kind of array that it is given."""

    environments: list[str]
    """The config, back end and versions of each other host."""

    def linear(self, x: Any, stack: Stack, width: int) -> Any: ...

    def look_up(self, matrix: Matrix, columns: int, ids: Array) -> Array: ...

    def experts(self, layer: int, x: Any, ids: Array, weights: Array) -> Any: ...

    def expert_outputs(self, layer: int, x: Array, ids: Array, most: int) -> Iterator[Outputs]:
        """For more rows than `experts` could hold: on the host, and about `most` at a time."""

    def rest(self) -> None:
        """Stops reading ahead."""


class OwnActivation(NamedTuple):
    """One that no back end has, so that an expert's products are made one by one."""

    function: Callable[..., mx.array]
    """Of the up projection and the gate, or of the one projection of an expert without a gate."""
    inner: int
    """The width of those."""


class ExpertLayer(NamedTuple):
    first_unit: int
    experts: list[Variants]
    activation: Activation | OwnActivation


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
        return self._experts(x, self._batches(first, experts, ids), weights, activation)

    def expert_outputs(self, layer: int, x: Array, ids: Array, most: int) -> Iterator[Outputs]:
        (first, experts, activation), backend = self.expert_layers[layer], self._backend
        positions = {first + number: where for number, where in positions_by_expert(ids).items()}
        place: Any = np.asarray if backend.host else mx.array
        inputs, queued, count = place(x), list[tuple[Array, Any]](), 0
        for leases in self._weights.access.arrivals(positions):
            self._weights.meter.count(sum(map(_SIZE, leases)))
            # One by one, so that an expert's kernel never depends on what came with it.
            for lease in leases:
                prepared, own = experts[lease.unit - first][lease.is_packed], positions[lease.unit]
                for where in (own[rows] for rows in row_slices(len(own), most)):
                    # The host has nothing to gain from waiting, and its outputs are still warm.
                    if (count := count + len(where)) > most or backend.host:
                        yield from self._on_host(queued)
                        count = len(where)
                    work = *prepared, list(range(len(where))), lease.slot, lease.starts
                    own_x = inputs[place((where // ids.shape[1]).astype(np.uint32))]
                    ones = np.ones((len(where), 1), np.float32)
                    queued.append((where, self._experts(own_x, [[work]], ones, activation)))
        yield from self._on_host(queued)

    def _experts(
        self,
        x: Any,
        batches: Iterable[list[ExpertWork]],
        weights: Array,
        activation: Activation | OwnActivation,
    ) -> Any:
        backend, (count, top_k) = self._backend, weights.shape
        if isinstance(activation, Activation):
            return backend.experts(x, batches, weights, activation)
        rows, outputs, positions = mx.array(x).reshape(count, -1), [], []
        for gate, up, down, where, *unit in chain.from_iterable(batches):
            own = rows[mx.array(np.array(where, np.uint32) // top_k)]
            matrices = [gate] if up is None else [up, gate]
            inner = (self._times(own, it, unit, activation.inner) for it in matrices)
            outputs.append(self._times(activation.function(*inner), down, unit, x.shape[-1]))
            positions += where
        y: Any = mx.concatenate(outputs)[mx.array(np.argsort(positions).astype(np.uint32))]
        y = y.reshape(count, top_k, -1)
        mixed = backend.mix(np.asarray(y) if backend.host else y, weights)
        return like(x, mixed)

    def _times(self, x: mx.array, weight: Any, unit: list[Any], width: int) -> mx.array:
        slot, starts = unit
        return self._backend.linear(x, [self._backend.table([(weight, 0, slot, starts)])], width)

    def _on_host(self, queued: list[tuple[Array, Any]]) -> Iterator[Outputs]:
        """Empties the list."""
        self._weights.settle(*(outputs for _, outputs in queued))
        while queued:
            where, outputs = queued.pop()
            yield where, np.asarray(outputs)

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


def positions_by_expert(ids: Array) -> dict[int, Array]:
    """In the flattened routes. The experts are in the order in which they were announced."""
    order = np.argsort(ids.ravel(), kind="stable")
    numbers, starts = np.unique(ids.ravel()[order], return_index=True)
    found = zip(numbers.tolist(), np.split(order, starts[1:]), strict=True)
    return dict(sorted(found, key=lambda item: item[1][0]))
