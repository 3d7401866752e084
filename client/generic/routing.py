"""Learns what mlx-lm's router chooses, by running its block without any stored weight."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from deltafin.client.arrays import Array
from deltafin.client.generic.graphs import blank
from deltafin.client.generic.runs import OWN, Call, Port, Role, Run


class _WeightedError(Exception):
    """Ends the block, with the weights by which it multiplies the experts' outputs."""


class _Outputs(mx.array):
    def __mul__(self, other: Any) -> Any:
        raise _WeightedError(other)

    __rmul__ = __mul__


def stand_in(call: Call) -> Any:
    """Zeros in the shape of a stored module's answer."""
    port, x = call.port, call.args[0]
    if port.role is Role.EXPERTS:
        return blank((*call.args[1].shape, x.shape[-1]))
    if call.is_linear or port.role is Role.LINEAR:
        return blank((*x.shape[:-1], port.shape[0]))
    return blank((*x.shape, port.shape[1])) if port.role is Role.EMBEDDING else OWN


def probe(
    block: Port, args: Sequence[Any], answer: Callable[[Call], Any] = stand_in
) -> tuple[mx.array, mx.array]:
    """The experts [rows, top_k] in the router's order, and their weights. Both are lazy."""
    run = Run(block.own, *args)
    while run.call and run.call.port.role is not Role.EXPERTS:
        run.answer(answer(run.call))
    assert run.call
    x, ids = run.call.args
    top_k = ids.shape[-1]
    try:
        # A compiled sum never shows its weights. With unit vectors, its result has them.
        run.answer(_Outputs(mx.broadcast_to(mx.eye(top_k, x.shape[-1]), (*ids.shape, x.shape[-1]))))
        weights = run.finish(answer)[..., :top_k]
    except _WeightedError as weighted:
        (weights,) = weighted.args
    return ids.reshape(-1, top_k), weights.reshape(-1, top_k)


def as_one(ids: mx.array, weights: mx.array) -> mx.array:
    """Side by side, which stands for the logits where a router's are expected."""
    return mx.concatenate([ids.astype(mx.float32), weights.astype(mx.float32)], axis=1)


def best_first(choice: Array) -> tuple[Array, Array]:
    top_k = choice.shape[1] // 2
    order = np.argsort(-choice[:, top_k:], axis=1, kind="stable")
    rows = np.arange(len(choice))[:, None]
    return choice[rows, order].astype(np.int64), choice[rows, order + top_k]
