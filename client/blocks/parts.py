"""What every store-backed module of one model shares."""

from collections.abc import Callable
from dataclasses import dataclass, field

from deltafin.client.blocks.routing import Routing
from deltafin.client.kernels.backend import Backend
from deltafin.client.leases import Array
from deltafin.client.weights import Weights

OnRoutes = Callable[[int, Array], None]
"""Told a layer and its choice of experts [rows, top_k], best first."""


@dataclass
class Parts:
    weights: Weights
    backend: Backend
    on_routes: OnRoutes | None = None
    routing: Routing = field(init=False)

    def __post_init__(self) -> None:
        self.routing = Routing(self.weights.session)
