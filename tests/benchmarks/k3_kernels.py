"""The kernels' limit: a pass's native calls, made again with nothing around them."""

import contextlib
import time
from collections.abc import Callable, Iterator
from unittest import mock

import numpy as np

from deltafin.client.kernels import _native

POOL_BYTES = 512 << 20
"""Weights rotate through more memory than the CPU caches, as they do in a model."""
_NO_KERNELS = {"variants", "select", "selected", "set_threads"}

Call = tuple[Callable, tuple]


class _StandIns:
    """For leased weights, whose slots come to hold other units: ordinary numbers in memory."""

    def __init__(self):
        rng, repeats = np.random.default_rng(0), POOL_BYTES >> 20
        self._pools = {
            np.dtype(dtype): np.tile(rng.integers(*values, 1 << 20, np.uint8), repeats).view(dtype)
            # BF16, and bytes that serve as MXFP4's codes and as its scales.
            for dtype, values in ((np.uint16, (0x38, 0x3E)), (np.uint8, (119, 124)))
        }
        self._used = dict.fromkeys(self._pools, 0)

    def within(self, value):
        if isinstance(value, tuple | list):
            return tuple(map(self.within, value))
        if not isinstance(value, np.ndarray) or value.flags.writeable:
            return value
        if (pool := self._pools.get(value.dtype)) is None:
            return value
        start = self._used[value.dtype] if self._used[value.dtype] + value.size <= len(pool) else 0
        self._used[value.dtype] = start + value.size
        return pool[start : start + value.size].reshape(value.shape)


@contextlib.contextmanager
def recorded() -> Iterator[list[Call]]:
    """Every call of a native kernel in the block, with its own activations."""
    calls, stand_ins = [], _StandIns()

    def recording(kernel):
        def call(*arguments):
            calls.append((kernel, stand_ins.within(arguments)))
            return kernel(*arguments)

        return call

    names = [name for name in dir(_native) if name[0] != "_" and name not in _NO_KERNELS]
    kernels = {name: getattr(_native, name) for name in names}
    with mock.patch.multiple(
        _native, **{n: recording(k) for n, k in kernels.items() if callable(k)}
    ):
        yield calls


def replay(calls: list[Call]) -> float:
    """Seconds."""
    started = time.perf_counter()
    for kernel, arguments in calls:
        kernel(*arguments)
    return time.perf_counter() - started
