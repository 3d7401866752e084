"""What every store-backed module of one model shares."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import mlx.core as mx

from deltafin.client.arrays import Array
from deltafin.client.blocks.routers import Routers
from deltafin.client.kernels.backend import Backend
from deltafin.client.weights.weights import Matrix, Weights


class Pooled(Protocol):
    """The large products, where several hosts share the units. It answers in kind."""

    shapers: list[str]
    """Whatever of the other hosts can change a bit of a result."""

    def linear(self, x: Any, matrices: list[Matrix]) -> Any: ...

    def look_up(self, matrix: Matrix, columns: int, ids: Array) -> Array: ...

    def experts(self, layer: int, x: Any, ids: Array, weights: Array) -> Any: ...

    def rest(self) -> None: ...


@dataclass
class Runtime:
    weights: Weights
    backend: Backend
    routing: Routers = field(init=False)
    pool: Pooled | None = None
    experts: dict[int, Callable[[mx.array, Array, Array], mx.array]] = field(default_factory=dict)
    """By layer, the routed experts as this host alone computes them."""

    def __post_init__(self) -> None:
        self.routing = Routers(self.weights.store, self.weights.access)
