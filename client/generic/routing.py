"""Learns what mlx-lm's router chooses, by running its block without any stored weight."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from deltafin.client.arrays import Array
from deltafin.client.generic.graphs import blank
from deltafin.client.generic.runs import OWN, Call, Port, PortKind, Run


def stand_in(call: Call) -> Any:
    """Zeros in the shape of a stored module's answer."""
    port, x = call.port, call.args[0]
    if port.kind is PortKind.EXPERTS:
        return blank(x.shape if port.sums else (*call.args[1].shape, x.shape[-1]))
    if call.is_linear or port.kind is PortKind.LINEAR:
        return blank((*x.shape[:-1], port.shape[0]))
    return blank((*x.shape, port.shape[1])) if port.kind is PortKind.EMBEDDING else OWN


def probe(
    block: Port, args: Sequence[Any], answer: Callable[[Call], Any] = stand_in
) -> tuple[mx.array, mx.array]:
    """The experts [..., top_k] in the router's order, and their weights. Both are lazy."""

    def until_experts() -> tuple[Run, Call]:
        run = Run(block.own, *args)
        while run.call and run.call.port.kind is not PortKind.EXPERTS:
            run.answer(answer(run.call))
        assert run.call
        return run, run.call

    run, call = until_experts()
    if call.port.sums:
        return call.args[1], call.args[2]
    # What unit vectors for the experts' outputs add to the block's result is their weights.
    (x, ids), (without, _) = call.args, until_experts()
    run.answer(mx.broadcast_to(mx.eye(ids.shape[-1], x.shape[-1]), (*ids.shape, x.shape[-1])))
    return ids, (run.finish(answer) - without.finish(stand_in))[..., : ids.shape[-1]]


def as_one(ids: mx.array, weights: mx.array) -> mx.array:
    """Side by side, which stands for the logits where a router's are expected."""
    top_k = ids.shape[-1]
    return mx.concatenate([ids, weights.reshape(ids.shape)], axis=-1).reshape(-1, 2 * top_k)


def best_first(choice: Array) -> tuple[Array, Array]:
    top_k = choice.shape[1] // 2
    order = np.argsort(-choice[:, top_k:], axis=1, kind="stable")
    rows = np.arange(len(choice))[:, None]
    return choice[rows, order].astype(np.int64), choice[rows, order + top_k]
