"""One layer's routed experts, computed as they arrive."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import mlx.core as mx
import numpy as np

from deltafin.client.blocks.parts import Parts
from deltafin.client.diagnostics.profile import Phase
from deltafin.client.kernels.backend import Activation, Expert, Job
from deltafin.client.leases import DTYPES, Array
from deltafin.tiers.errors import ModelError

Split = Callable[[Mapping[str, Array]], Expert]
"""Finds the three matrices among an expert's tensors, as views."""


def best(scores: Array, count: int) -> Array:
    """Each row's `count` highest, best first. A tie goes to the lower id on every back end."""
    return np.argsort(-scores, axis=-1, kind="stable")[:, :count]


class RoutedExperts:
    def __init__(
        self, parts: Parts, layer: int, stock: Any, split: Split, activation: Activation
    ) -> None:
        """`stock` is the `SwitchGLU` that this replaces."""
        self._parts = parts
        self._layer = layer
        self._split = split
        self._activation = activation
        self._units = parts.weights.session.catalog.expert_ranges[layer]
        self._check(stock)

    def __call__(self, x: mx.array, ids: Array, weights: Array) -> mx.array:
        return self._parts.backend.experts(x, self._batches(ids), weights, self._activation)

    def _batches(self, ids: Array) -> Iterator[list[Job]]:
        weights = self._parts.weights
        positions: dict[int, list[int]] = {}
        for position, number in enumerate(ids.ravel().tolist()):
            positions.setdefault(self._units[number], []).append(position)
        for leases in weights.arrivals(positions, Phase.EXPERT_WAIT):
            jobs = []
            for lease in leases:
                lease.prepared = lease.prepared or self._split(lease.tensors)
                jobs.append(Job(lease.prepared, np.array(positions[lease.unit]), lease.slot))
            weights.meter.count(len(leases) * weights.session.sizes[leases[0].unit])
            yield jobs

    def _check(self, stock: Any) -> None:
        """The catalog has seen to it that all experts are like the first."""
        tensors: dict[str, Array] = {
            tensor.name: np.broadcast_to(np.zeros((), DTYPES[tensor.dtype]), tensor.shape)
            for tensor, *_ in self._parts.weights.session.catalog.pieces_of(self._units[0])
        }
        expected = [
            part.weight.shape[1:] for part in (stock.gate_proj, stock.up_proj, stock.down_proj)
        ]
        try:
            expert = self._split(tensors)
            fits = [weight.shape for weight in expert] == expected and all(map(_is_known, expert))
            # A tensor that is left over, such as a scale or a bias, would be ignored in silence.
            used = sum(array.nbytes for weight in expert for array in weight if array is not None)
            fits = fits and used == sum(array.nbytes for array in tensors.values())
        except (KeyError, ValueError, TypeError):
            fits = False
        if not fits:
            found = ", ".join(f"{name} {list(array.shape)}" for name, array in tensors.items())
            raise ModelError(
                f"The experts ({found}) are in an unsupported format, or do not match "
                "config.json: use the original checkpoint."
            )


def _is_known(weight: Any) -> bool:
    data, scales = weight
    if scales is None:
        return data.dtype in (np.uint16, np.float16, np.float32)
    rows, columns = weight.shape
    return bool(data.dtype == scales.dtype == np.uint8 and scales.shape == (rows, columns / 32))
