"""Lists the operations that a function of arrays would do, without doing them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

Value = tuple[str, tuple[int, ...], mx.Dtype]
"""An array's name in the graph, its shape and its type."""


class Operation(NamedTuple):
    name: str
    inputs: list[Value]
    outputs: list[Value]
    arguments: list[Any]


class Graph(NamedTuple):
    inputs: list[Value]
    outputs: list[Value]
    operations: list[Operation]
    """Only those that the outputs need, each after those that it needs."""


def graph_of(function: Callable[..., Sequence[mx.array]], inputs: Sequence[mx.array]) -> Graph:
    graph = Graph([], [], [])

    def note(entry: dict[str, Any]) -> None:
        if entry["type"] == "primitive":
            graph.operations.append(Operation(*(entry[key] for key in Operation._fields)))
        elif entry["type"] in ("inputs", "outputs"):
            getattr(graph, entry["type"]).extend(entry[entry["type"]])

    # MLX cannot export this operation, which changes no value.
    module: Any = mx
    contiguous, module.contiguous = mx.contiguous, lambda array, *_, **__: array
    try:
        # There mlx-lm uses no kernels of its own, so every machine gives the same graph.
        with mx.stream(mx.cpu):
            module.export_function(note, lambda *arrays: list(function(*arrays)), *inputs)
    finally:
        module.contiguous = contiguous
    return graph


def blank(shape: Sequence[int], dtype: mx.Dtype = mx.float32) -> mx.array:
    """Zeros that take the memory of one number."""
    return mx.broadcast_to(mx.array(0, dtype), shape)
