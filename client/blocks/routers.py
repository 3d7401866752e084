"""All the routers of one model: notes what they choose, starts the reads, and looks ahead."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from deltafin.client.arrays import Array
from deltafin.client.store.client import StoreClient
from deltafin.client.weights.access import HostAccess
from deltafin.daemon.protocol import Urgency
from deltafin.daemon.protocol.leases import STEP_ROWS, Step

Choose = Callable[[mx.array], tuple[Array, Array]]
"""A layer's router: the experts [rows, top_k] for its input, best first, and their weights."""

WARY_PASSES = 2
"""For so many passes after a layer lacked an expert, it is looked ahead to."""


@dataclass
class _Router:
    layer: int
    choose: Choose
    norm: Array
    units: range
    rescale: Array | None = None
    """Turns the input of the router before into what this one's norm would make of it."""
    wary: int = 0
    is_awaited: bool = False
    """The daemon has guessed its choice, and needs to hear the true one."""


class Routers:
    def __init__(self, store: StoreClient, access: HostAccess) -> None:
        self._access = access
        self._store = store
        self._routers: list[_Router] = []
        self._chosen: dict[int, tuple[Array, Array]] = {}

    def add(self, layer: int, choose: Choose, norm: mx.array) -> Choose:
        """The router to call. `norm` is the weight of the norm that makes its input."""
        units = self._store.catalog.expert_ranges[layer]
        router = _Router(layer, choose, np.array(norm.astype(mx.float32)), units)
        if self._routers:
            before = self._routers[-1].norm
            router.rescale = router.norm / np.where(np.abs(before) > 1e-6, before, np.inf)
        place = len(self._routers)
        self._routers.append(router)
        return lambda x: self._route(place, x)

    def chosen(self, layer: int) -> tuple[Array, Array] | None:
        """The layer's latest ids and weights, if it has experts."""
        return self._chosen.get(layer)

    def _route(self, place: int, x: mx.array) -> tuple[Array, Array]:
        store, router = self._store, self._routers[place]
        ids, weights = self._chosen[router.layer] = router.choose(x)
        units = [router.units[number] for number in dict.fromkeys(ids.ravel().tolist())]
        if self._access.holds_all(units):
            router.wary = max(0, router.wary - 1)
        else:
            router.wary = WARY_PASSES
            self._access.announce(units, Urgency.SOON)
        following = self._routers[(place + 1) % len(self._routers)]
        if store.settings.prefetch and (router.is_awaited or following.wary):
            ahead = _look_ahead(following, x) if following.wary else []
            store.step(Step(router.layer, ids[-STEP_ROWS:].tolist(), ahead, not following.wary))
            router.is_awaited, following.is_awaited = False, bool(following.wary)
        return ids, weights


def _look_ahead(router: _Router, x: mx.array) -> list[list[int]]:
    """What a router would choose if the layers between changed nothing."""
    if router.rescale is None:
        return []
    rows = np.asarray(x).reshape(-1, x.shape[-1])[-STEP_ROWS:]
    guessed: Any = rows * router.rescale
    ids, _ = router.choose(guessed if isinstance(x, np.ndarray) else mx.array(guessed))
    return list(ids.tolist())
