"""One layer's routed experts, computed as they arrive."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import mlx.core as mx
import numpy as np

from deltafin.client.arrays import Array
from deltafin.client.blocks.runtime import Runtime
from deltafin.client.kernels.backend import Activation, Expert, ExpertWork
from deltafin.client.kernels.formats import fits, stand_in
from deltafin.client.profile import Phase
from deltafin.tiers.errors import ModelError

Split = Callable[[Mapping[str, Array]], Expert]
"""Finds the three matrices among an expert's tensors, as views."""


def best(scores: Array, count: int) -> Array:
    """Each row's `count` highest, best first. A tie goes to the lower id on every back end."""
    # A copy, since a pass keeps these and a view would keep every expert's rank.
    return np.argsort(-scores, axis=-1, kind="stable")[:, :count].copy()


class RoutedExperts:
    def __init__(
        self, runtime: Runtime, layer: int, stock: Any, split: Split, activation: Activation
    ) -> None:
        """`stock` is the `SwitchGLU` that this replaces."""
        self._runtime = runtime
        self._layer = layer
        self._split = split
        self._activation = activation
        self._units = runtime.weights.store.catalog.expert_ranges[layer]
        self._check(stock)
        runtime.experts[layer] = self._here

    def __call__(self, x: mx.array, ids: Array, weights: Array) -> mx.array:
        if pool := self._runtime.pool:
            return cast(mx.array, pool.experts(self._layer, x, ids, weights))
        return self._here(x, ids, weights)

    def _here(self, x: mx.array, ids: Array, weights: Array) -> mx.array:
        return self._runtime.backend.experts(x, self._batches(ids), weights, self._activation)

    def _batches(self, ids: Array) -> Iterator[list[ExpertWork]]:
        weights = self._runtime.weights
        positions: dict[int, list[int]] = {}
        for position, number in enumerate(ids.ravel().tolist()):
            positions.setdefault(self._units[number], []).append(position)
        for leases in weights.arrivals(positions, Phase.EXPERT_WAIT):
            works = []
            for lease in leases:
                lease.prepared = lease.prepared or self._split(lease.tensors)
                works.append(
                    ExpertWork(lease.prepared, np.array(positions[lease.unit]), lease.slot)
                )
            weights.meter.count(len(leases) * weights.store.sizes[leases[0].unit])
            yield works

    def _check(self, stock: Any) -> None:
        """The catalog has seen to it that all of a layer's experts are like the first."""
        pieces = self._runtime.weights.store.catalog.pieces_of(self._units[0])
        tensors = {piece.tensor.name: stand_in(piece.tensor) for piece in pieces}
        try:
            is_usable = _is_usable(self._split(tensors), stock, tensors)
        except (KeyError, ValueError, TypeError):
            is_usable = False
        if not is_usable:
            found = ", ".join(f"{name} {list(array.shape)}" for name, array in tensors.items())
            raise ModelError(
                f"The experts ({found}) are in an unsupported format, or do not match "
                "config.json: use the original checkpoint."
            )


def _is_usable(expert: Expert, stock: Any, tensors: Mapping[str, Array]) -> bool:
    _, inner, outer = stock.gate_proj.weight.shape
    expected = [(expert.down, outer, inner), (expert.gate, inner * (1 if expert.up else 2), outer)]
    expected += [(expert.up, inner, outer)] if expert.up else []
    weights = [weight for weight, _, _ in expected]
    return (
        all(fits(*each) for each in expected)
        and all((weight.bias is not None) == ("bias" in stock.down_proj) for weight in weights)
        # A tensor that is left over would be ignored in silence.
        and sum(weight.nbytes for weight in weights) == sum(a.nbytes for a in tensors.values())
    )
