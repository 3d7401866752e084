"""What every store-backed module of one model shares."""

from dataclasses import dataclass, field

from deltafin.client.blocks.routing import Routing
from deltafin.client.kernels.backend import Backend
from deltafin.client.weights import Weights


@dataclass
class Parts:
    weights: Weights
    backend: Backend
    routing: Routing = field(init=False)

    def __post_init__(self) -> None:
        self.routing = Routing(self.weights.session)
