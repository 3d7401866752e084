"""All the routers of one model: notes what they choose, and starts the reads."""

from collections.abc import Callable

import mlx.core as mx
import numpy as np

from deltafin.client.leases import Array
from deltafin.client.routes import Routes
from deltafin.client.session import Session
from deltafin.daemon.protocol import Urgency
from deltafin.daemon.protocol.routes import ID, WEIGHT

Choose = Callable[[mx.array], tuple[Array, Array]]
"""A layer's router: the experts [rows, top_k] for its input, best first, and their weights."""


class Routing:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._units = session.catalog.expert_ranges
        self._layers = list(self._units)
        self._chosen: dict[int, tuple[Array, Array]] = {}
        self._is_collected = False

    def add(self, layer: int, choose: Choose, norm: mx.array) -> Choose:
        """The router to call. `norm` is the weight of the norm that makes its input."""

        def route(x: mx.array) -> tuple[Array, Array]:
            ids, weights = choose(x)
            units = [self._units[layer][number] for number in dict.fromkeys(ids.ravel().tolist())]
            self._session.announce(units, Urgency.SOON)
            return ids, weights

        return route

    def note(self, layer: int, ids: Array, weights: Array) -> None:
        self._chosen[layer] = ids, weights
        if layer == self._layers[-1] and not self._is_collected:
            self._session.report(self._routes())

    def end_pass(self) -> Routes:
        self._is_collected = True
        return self._routes()

    def _routes(self) -> Routes:
        ids, weights = zip(*(self._chosen[layer] for layer in self._layers), strict=True)
        return Routes(
            self._layers,
            np.array(ids, ID).swapaxes(0, 1),
            np.array(weights, WEIGHT).swapaxes(0, 1),
        )
