"""All the routers of one model: notes what they choose, starts the reads, and looks ahead."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from deltafin.client.arrays import Array
from deltafin.client.blocks.lookahead import Lookahead, Preview
from deltafin.client.kernels.backend import Router
from deltafin.client.weights.weights import Weights
from deltafin.daemon.protocol import Urgency
from deltafin.daemon.protocol.leases import STEP_ROWS, WIDE_ROWS, Step, WidePass

Choose = Callable[[Array], tuple[Array, Array]]
"""From a router's logits to the experts [rows, top_k], best first, and their weights."""

WARY_PASSES = 2
"""For so many passes after a layer lacked an expert, it is looked ahead to."""
NARROW_ROWS = 8
"""A pass of more rows uses so many experts that their use says little about the next token."""
NEARLY_ALL = 0.95
"""Where a layer uses this part of its experts, the next is expected to use all of its own."""


@dataclass
class _Router:
    layer: int
    logits: Router
    choose: Choose
    norm: Array
    units: range
    lookahead: Lookahead | None
    """None for the first, whose input comes of a token that is not known yet."""
    wary: int = 0
    is_awaited: bool = False
    """The daemon has guessed its choice, and needs to hear the true one."""
    is_wide: bool = False
    """As the daemon was last told."""


class Routers:
    def __init__(self, weights: Weights) -> None:
        self._weights, self._access, self._store = weights, weights.access, weights.store
        self._routers: list[_Router] = []
        self._chosen: dict[int, tuple[Array, Array]] = {}
        self._is_in_chunks = False
        self._last: tuple[int, Any, list[Any]] | None = None
        """In chunks: the latest router's place, and the last rows of its input and stream."""
        self._expected = range(0)

    def add(
        self, layer: int, logits: Router, choose: Choose, norm: mx.array, own: Preview | None = None
    ) -> Callable[[Any, list[Any]], tuple[Array, Array]]:
        """Gives the whole router, which takes its input and the stream that this was made of.

        `norm` is the weight of the norm that makes that input. `own` is one more preview of it.
        """
        weight, lookahead = np.array(norm, np.float32), None
        if self._routers:
            before = self._routers[-1].norm
            rescaled = _Rescaled(weight / np.where(np.abs(before) > 1e-6, before, np.inf))
            lookahead = Lookahead([own, rescaled] if own else [rescaled])
        units = self._store.catalog.expert_ranges[layer]
        self._routers.append(_Router(layer, logits, choose, weight, units, lookahead))
        return functools.partial(self._route, len(self._routers) - 1)

    def chosen(self, layer: int) -> tuple[Array, Array] | None:
        """The layer's latest ids and weights, if it has experts."""
        return self._chosen.get(layer)

    @contextlib.contextmanager
    def in_chunks(self) -> Iterator[None]:
        """Each router is called for all of a prompt's chunks in turn, so guesses would go stale."""
        self._is_in_chunks = True
        try:
            yield
            self._access.drop(self._expected)
        finally:
            self._is_in_chunks, self._last, self._expected = False, None, range(0)

    def end_chunks(self, ids: Array, goes_on: bool) -> None:
        """Takes the latest router's choice for all chunks, and may have the next layer read."""
        assert self._last
        (place, x, stream), store = self._last, self._store
        units = self._routers[place].units
        used = set((np.unique(ids).astype(int) + units.start).tolist())
        self._access.drop([unit for unit in self._expected if unit not in used])
        self._expected = range(0)
        following = self._routers[(place + 1) % len(self._routers)]
        # One that turns out unused must not cost a download, and a pool cannot take it back.
        is_local = store.host_share.is_whole and not store.model.absent_experts
        is_likely = store.settings.prefetch and len(used) >= NEARLY_ALL * len(units)
        if goes_on and is_local and is_likely and following.lookahead:
            logits = following.logits(following.lookahead.due()[0](x, stream))
            self._weights.settle(logits)
            self._tell_width(following, following.choose(np.asarray(logits))[0])
            self._expected = following.units
            self._access.announce(following.units, Urgency.SOON)

    def _route(self, place: int, x: Any, stream: list[Any]) -> tuple[Array, Array]:
        store, router = self._store, self._routers[place]
        following = self._routers[(place + 1) % len(self._routers)]
        looks_ahead = bool(following.wary) and store.settings.prefetch and not self._is_in_chunks
        logits = [router.logits(x)]
        if looks_ahead and following.lookahead:
            last = _last_rows(x, stream, STEP_ROWS) if x.shape[1] > STEP_ROWS else (x, stream)
            logits += [following.logits(preview(*last)) for preview in following.lookahead.due()]
        self._weights.settle(*logits)  # A layer's one wait that no GPU can do without.
        ids, weights = self._chosen[router.layer] = router.choose(np.asarray(logits[0]))
        units = dict.fromkeys((ids + router.units.start).ravel().tolist())
        if self._access.holds_all(units):
            router.wary = max(0, router.wary - 1)
        else:
            router.wary = WARY_PASSES
            self._access.announce(units, Urgency.SOON)
        if self._is_in_chunks:
            self._last = place, *_last_rows(x, stream, WIDE_ROWS)
        if len(ids) > NARROW_ROWS or self._is_in_chunks:
            if router.wary:
                self._tell_width(router, ids)
        elif router.is_wide:
            self._tell_width(router, ids[:0])
        if router.lookahead and router.lookahead.tried:
            router.lookahead.judge(ids[-STEP_ROWS:])
        if looks_ahead or router.is_awaited:
            foretold = [following.choose(np.asarray(each))[0] for each in logits[1:]]
            if following.lookahead and len(foretold) > 1:
                following.lookahead.tried = foretold
            ahead = foretold[0].tolist() if foretold else []
            store.step(Step(router.layer, ids[-STEP_ROWS:].tolist(), ahead, not looks_ahead))
            router.is_awaited, following.is_awaited = False, looks_ahead
        store.flush_if_due()
        return ids, weights

    def _tell_width(self, router: _Router, ids: Array) -> None:
        self._store.wide_pass(WidePass(router.layer, ids[-WIDE_ROWS:].tolist()))
        router.is_wide = bool(len(ids))


@dataclass
class _Rescaled:
    """What a router's norm would make of the input before, if the layers between did nothing."""

    factors: Any

    def __call__(self, x: Any, stream: list[Any]) -> Any:
        if isinstance(x, mx.array) and not isinstance(self.factors, mx.array):
            self.factors = mx.array(self.factors)
        return x * self.factors


def _last_rows(x: Any, stream: list[Any], count: int) -> tuple[Any, list[Any]]:
    return x[:, -count:], [part[:, -count:] for part in stream]
