"""All the routers of one model: notes what they choose, starts the reads, and looks ahead."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from deltafin.client.arrays import Array
from deltafin.client.kernels.backend import Router
from deltafin.client.weights.weights import Weights
from deltafin.daemon.protocol import Urgency
from deltafin.daemon.protocol.leases import STEP_ROWS, Step

Choose = Callable[[Array], tuple[Array, Array]]
"""From a router's logits to the experts [rows, top_k], best first, and their weights."""

WARY_PASSES = 2
"""For so many passes after a layer lacked an expert, it is looked ahead to."""


@dataclass
class _Router:
    layer: int
    logits: Router
    choose: Choose
    norm: Array
    first_unit: int
    rescale: Any = None
    """Turns the input of the router before into what this one's norm would make of it."""
    wary: int = 0
    is_awaited: bool = False
    """The daemon has guessed its choice, and needs to hear the true one."""


class Routers:
    def __init__(self, weights: Weights) -> None:
        self._weights, self._access, self._store = weights, weights.access, weights.store
        self._routers: list[_Router] = []
        self._chosen: dict[int, tuple[Array, Array]] = {}

    def add(
        self, layer: int, logits: Router, choose: Choose, norm: mx.array
    ) -> Callable[[Any], tuple[Array, Array]]:
        """Gives the whole router. `norm` is the weight of the norm that makes its input."""
        first_unit = self._store.catalog.expert_ranges[layer].start
        router = _Router(layer, logits, choose, np.array(norm, np.float32), first_unit)
        if self._routers:
            before = self._routers[-1].norm
            router.rescale = router.norm / np.where(np.abs(before) > 1e-6, before, np.inf)
        self._routers.append(router)
        return functools.partial(self._route, len(self._routers) - 1)

    def chosen(self, layer: int) -> tuple[Array, Array] | None:
        """The layer's latest ids and weights, if it has experts."""
        return self._chosen.get(layer)

    def _route(self, place: int, x: Any) -> tuple[Array, Array]:
        store, router = self._store, self._routers[place]
        following = self._routers[(place + 1) % len(self._routers)]
        looks_ahead = bool(following.wary) and store.settings.prefetch
        logits = [router.logits(x)]
        if looks_ahead and following.rescale is not None:
            logits.append(_look_ahead(following, x))
        self._weights.settle(*logits)  # A layer's one wait that no GPU can do without.
        ids, weights = self._chosen[router.layer] = router.choose(np.asarray(logits[0]))
        units = dict.fromkeys((ids + router.first_unit).ravel().tolist())
        if self._access.holds_all(units):
            router.wary = max(0, router.wary - 1)
        else:
            router.wary = WARY_PASSES
            self._access.announce(units, Urgency.SOON)
        if looks_ahead or router.is_awaited:
            ahead = following.choose(np.asarray(logits[1]))[0].tolist() if logits[1:] else []
            store.step(Step(router.layer, ids[-STEP_ROWS:].tolist(), ahead, not looks_ahead))
            router.is_awaited, following.is_awaited = False, looks_ahead
        store.flush_if_due()
        return ids, weights


def _look_ahead(router: _Router, x: Any) -> Any:
    """The logits that a router would give if the layers between changed nothing."""
    if isinstance(x, mx.array) and not isinstance(router.rescale, mx.array):
        router.rescale = mx.array(router.rescale)
    return router.logits((x if x.shape[1] <= STEP_ROWS else x[:, -STEP_ROWS:]) * router.rescale)
