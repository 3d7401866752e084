"""Measures how fast memory delivers bytes to the cores, and to a GPU."""

import time
from collections.abc import Callable

import numpy as np

from deltafin.tiers.sizes import GIB, MIB
from deltafin.tiers.system.hung_calls import start
from deltafin.tiers.system.machine import read_memory, usable_cores

MEMORY_SAMPLE = GIB
"""Far more than any processor's cache."""


def memory_speed(seconds: float) -> float:
    """Bytes a second that the cores in use read together."""
    cores = usable_cores()
    parts = [np.ones(_memory_sample() // cores // 8, np.int64) for _ in range(cores)]

    def sweep() -> None:
        for reader in [start(part.max) for part in parts]:
            reader.result()

    return sum(part.nbytes for part in parts) / _fastest(sweep, seconds)


def device_speed(seconds: float) -> float:
    """The same for MLX's default device. A GPU reads even shared memory faster than cores."""
    import mlx.core as mx

    values = mx.arange(_memory_sample() // 4, dtype=mx.int32)
    mx.eval(values)
    return values.nbytes / _fastest(lambda: mx.eval(values.sum()), seconds)


def _memory_sample() -> int:
    return max(MIB, min(MEMORY_SAMPLE, read_memory().available // 4))


def _fastest(action: Callable[[], None], seconds: float) -> float:
    deadline, times = time.perf_counter() + seconds, list[float]()
    while len(times) < 2 or time.perf_counter() < deadline:
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return min(times)
