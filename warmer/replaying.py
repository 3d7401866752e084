"""Runs a cache policy over a trace: the daemon's own, two baselines, or a caller's."""

import heapq
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from deltafin.tiers.errors import InputError
from deltafin.warmer.retention import Retention
from deltafin.warmer.workload import Workload, load_workload

log = logging.getLogger(__name__)

Key = tuple[int, int]
"""A layer, and an expert's id in it."""


class Policy(Protocol):
    def use(self, layer: int, experts: Sequence[int]) -> Iterable[Key]:
        """These are now cached. Gives what to evict, which may be among them."""


MakePolicy = Callable[[int, Workload], Policy]
"""Given the cache's slots, and the trace."""


class DaemonPolicy:
    def __init__(self, slots: int, trace: Workload) -> None:
        self._trace, self._slots = trace, slots
        self._firsts = {layer: place * trace.experts for place, layer in enumerate(trace.layers)}
        self._retention = Retention(len(trace.layers), trace.experts)
        self._cached: set[int] = set()

    def use(self, layer: int, experts: Sequence[int]) -> Iterable[Key]:
        retention, numbers = self._retention, [self._firsts[layer] + id for id in experts]
        retention.route(numbers)
        for number in numbers:
            retention.use(number)
        self._cached.update(numbers)
        while len(self._cached) > self._slots:
            self._cached.remove(number := next(retention.coldest_first()))
            retention.remove(number)
            place, expert = divmod(number, self._trace.experts)
            yield self._trace.layers[place], expert


class LayerLru:
    """The slots are split evenly. Of one request, the router's first choice stays longest."""

    def __init__(self, slots: int, trace: Workload) -> None:
        each, left = divmod(slots, len(trace.layers))
        self._slots = {layer: each + (place < left) for place, layer in enumerate(trace.layers)}
        self._queues: dict[int, dict[int, None]] = {layer: {} for layer in trace.layers}

    def use(self, layer: int, experts: Sequence[int]) -> Iterable[Key]:
        queue = self._queues[layer]
        for expert in reversed(experts):
            queue[expert] = queue.pop(expert, None)
        while len(queue) > self._slots[layer]:
            del queue[expert := next(iter(queue))]
            yield layer, expert


class Belady:
    """Evicts what is needed last, which takes knowing the future."""

    def __init__(self, slots: int, trace: Workload) -> None:
        keys = trace.keys
        order = np.argsort(keys, kind="stable")
        is_again = keys[order[1:]] == keys[order[:-1]]
        self._next_uses = np.full(len(keys), len(keys))
        self._next_uses[order[:-1][is_again]] = order[1:][is_again]
        self._slots, self._now = slots, 0
        self._cached: dict[Key, int] = {}
        # An entry that a hit has outdated lies in the past, and so never comes to the top.
        self._heap: list[tuple[int, Key]] = []

    def use(self, layer: int, experts: Sequence[int]) -> Iterable[Key]:
        start, self._now = self._now, self._now + len(experts)
        for expert, when in zip(experts, self._next_uses[start : self._now].tolist(), strict=True):
            self._cached[layer, expert] = when
            heapq.heappush(self._heap, (-when, (layer, expert)))
            if len(self._cached) > self._slots:
                del self._cached[key := heapq.heappop(self._heap)[1]]
                yield key
        if len(self._heap) > 4 * len(self._cached) + 1024:
            self._heap = sorted((-when, key) for key, when in self._cached.items())


POLICIES: dict[str, MakePolicy] = {"deltafin": DaemonPolicy, "lru": LayerLru, "belady": Belady}


def replay(
    trace: str | os.PathLike[str] | Workload, slots: int, policy: str | MakePolicy = "deltafin"
) -> float:
    """The share of a trace's expert uses that a cache of `slots` experts serves, from empty.

    `policy` is "deltafin", "lru", "belady", or a class that is made with `(slots, trace)`. Its
    `use(layer, experts)` is told of each request, and gives the `(layer, expert)` pairs to evict.
    """
    if isinstance(policy, str) and policy not in POLICIES:
        raise InputError(f"There is no policy {policy!r}: use {', '.join(POLICIES)} or your own.")
    if slots < 0:
        raise InputError(f"A cache cannot have {slots} slots: give 0 or more.")
    workload = trace if isinstance(trace, Workload) else load_workload(Path(trace))
    if workload.is_cut and workload is not trace:
        log.warning("Only the first %s uses of %s are replayed.", f"{len(workload.ids):,}", trace)
    use = (POLICIES[policy] if isinstance(policy, str) else policy)(slots, workload).use
    cached: set[Key] = set()
    misses = 0
    for layer, experts in workload:
        before = len(cached)
        cached.update([(layer, expert) for expert in experts])
        misses += len(cached) - before
        for key in use(layer, experts) or ():
            if key not in cached:
                raise InputError(f"The policy evicted {key!r}, which is no cached (layer, expert).")
            cached.remove(key)
        if len(cached) > slots:
            raise InputError(f"The policy left {len(cached)} experts in {slots} slots: evict more.")
    return 1 - misses / len(workload.ids)
