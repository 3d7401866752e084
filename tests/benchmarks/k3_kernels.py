"""The kernels' limit: a pass's native calls, made again with nothing around them."""

import contextlib
import time
from collections.abc import Callable, Iterator
from unittest import mock

import numpy as np

from deltafin.client.arrays import MappedSlot
from deltafin.client.kernels import _native

POOL_BYTES = 512 << 20
"""Weights rotate through more memory than the CPU caches, as they do in a model."""
_NO_KERNELS = {"variants", "select", "selected", "set_threads", "busy_s", "Stored", "Table"}

Call = tuple[Callable, tuple]


class _StandIns:
    """For slots, which come to hold other units: ordinary numbers in memory."""

    def __init__(self, *values):
        random = np.random.default_rng(0)
        self._pool = np.tile(random.integers(*values, 1 << 20, np.uint8), POOL_BYTES >> 20)
        self._used = 0

    def within(self, parts):
        """Pieces or experts, each of which ends with a slot and its starts."""
        return [(*part[:-2], self._slot(len(part[-2].bytes)), part[-1]) for part in parts]

    def _slot(self, size):
        start = self._used if self._used + size <= len(self._pool) else 0
        self._used = start + size
        return MappedSlot(self._pool[start : self._used])


@contextlib.contextmanager
def recorded() -> Iterator[list[Call]]:
    """Every call of a native kernel in the block, with its own activations.

    The spine must be BF16, and no table of it may have been made before.
    """
    # BF16, and bytes that serve as MXFP4's codes and as its scales.
    calls, spine, experts = [], _StandIns(0x38, 0x3E), _StandIns(119, 124)
    tables, table_of = {}, _native.Table

    def table(pieces):
        tables[made := table_of(pieces)] = table_of(spine.within(pieces))
        return made

    def recording(name, kernel):
        def call(*arguments):
            x, weights, *others = arguments
            if name == "experts":
                weights = experts.within(weights)
            calls.append(
                (kernel, (x, tables[weights] if type(weights) is table_of else weights, *others))
            )
            return kernel(*arguments)

        return call

    names = [name for name in dir(_native) if name[0] != "_" and name not in _NO_KERNELS]
    kernels = {name: recording(name, getattr(_native, name)) for name in names}
    with mock.patch.multiple(_native, Table=table, **kernels):
        yield calls
    tables.clear()


def replay(calls: list[Call]) -> float:
    """Seconds."""
    started = time.perf_counter()
    for kernel, arguments in calls:
        kernel(*arguments)
    return time.perf_counter() - started
