"""Lists the operations that a function of arrays would do, without doing them."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

Value = tuple[str, tuple[int, ...], mx.Dtype]
"""An array's name in the graph, its shape and its type."""
_TRACING = threading.Lock()
"""Two threads would each put back what the other had changed in MLX."""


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

    module: Any = mx
    # On the CPU mlx-lm uses no kernels of its own, so every machine gives the same graph.
    with _TRACING, uncompiled(), mx.stream(mx.cpu):
        # MLX can export neither fused operations nor this one, which changes no value.
        contiguous, module.contiguous = mx.contiguous, lambda array, *_, **__: array
        try:
            module.export_function(note, lambda *arrays: list(function(*arrays)), *inputs)
        finally:
            module.contiguous = contiguous
    return graph


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    was_compiling = is_compiling()
    mx.disable_compile()
    try:
        yield
    finally:
        if was_compiling:
            mx.enable_compile()


def is_compiling() -> bool:
    """MLX has no getter for this, but the body of a compiled function runs only once."""
    runs: list[None] = []

    @mx.compile
    def probe(value: mx.array) -> mx.array:
        runs.append(None)
        return value

    probe(mx.array(0))
    probe(mx.array(0))
    return len(runs) == 1


def blank(shape: Sequence[int], dtype: mx.Dtype = mx.float32) -> mx.array:
    """Zeros that take the memory of one number."""
    return mx.broadcast_to(mx.array(0, dtype), shape)
