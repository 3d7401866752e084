"""Gives mlx-lm's caches their contents from the engine's state, which a pass never changes.

Windows keep every position, as in the tuned families, so that a state can be cut anywhere.
"""

from collections.abc import Sequence
from typing import Any, Self

import mlx.core as mx
import numpy as np
from mlx_lm.models import cache as stock
from mlx_lm.models.base import create_causal_mask

from deltafin.client.arrays import Array
from deltafin.client.generic.refusals import UnsupportedError
from deltafin.client.kernels.backend import HostKernels
from deltafin.client.kernels.kv_cache import PLAIN, Cache, KVCache, KVSteps, RecurrentState

_KEYED = (stock.KVCache, stock.RotatingKVCache, stock.ChunkedKVCache)


class _History(stock.KVCache):  # type: ignore[misc]
    """Keys and values that every cut of a state shares, so that only one may go on."""

    keys: Any
    values: Any

    def __init__(self, steps: KVSteps) -> None:
        super().__init__()
        self._steps = steps

    def extend(self, offset: int, keys: mx.array, values: mx.array, room: int = 0) -> Any:
        self.offset, end = offset, offset + keys.shape[2]
        if self.keys is None or end > self.keys.shape[2]:
            self._steps.on_growth()
            # Only a measure starts without the earlier positions, and gets zeros for them.
            if self.keys is None:
                shapes = ((*each.shape[:2], offset, each.shape[3]) for each in (keys, values))
                self.keys, self.values = map(mx.zeros, shapes)
            self.keys, self.values = self.keys[:, :, :offset], self.values[:, :, :offset]
            self.step = max(room, end) - offset + max(self._steps.growth, end // 8)
        return self.update_and_fetch(keys, values)


class Histories(KVCache):
    """A layer's KV caches, which the engine cuts, saves and restores as one."""

    def __init__(self, parts: list[_History], offset: int = 0) -> None:
        super().__init__()
        self.parts, self.offset = parts, offset

    def cut(self, positions: int) -> Self:
        return type(self)(self.parts, positions)

    def export(self, start: int, end: int) -> list[Array]:
        buffers = (each for part in self.parts for each in (part.keys, part.values))
        return [np.array(buffer[0, :, start:end], order="C") for buffer in buffers]

    def restore(self, arrays: Sequence[Array], room: int) -> None:
        for part, keys, values in zip(self.parts, arrays[::2], arrays[1::2], strict=True):
            part.extend(self.offset, mx.array(keys[None]), mx.array(values[None]), room)
            mx.eval(part.keys, part.values)  # Or all the pieces would wait beside the buffers.
        self.offset += arrays[0].shape[1]


class _Keyed(stock.KVCache):  # type: ignore[misc]
    """What a layer sees of a history."""

    start_position = 0

    def __init__(
        self, history: _History, offset: int, window: int, host: HostKernels | None
    ) -> None:
        super().__init__()
        self.offset, self.window, self._history = offset, window, history
        self.host_kernels = host

    def update_and_fetch(self, keys: Any, values: Any) -> tuple[Any, Any]:
        fetched = self._history.extend(self.offset, keys, values)
        if self.window and (first := self.offset - self.window + 1) > 0:
            fetched = [each[:, :, first:] for each in fetched]
        self.offset += keys.shape[2]
        # New handles, since the history's own change with its next rows.
        self.keys, self.values = self.written = [mx.array(each) for each in fetched]
        return self.keys, self.values

    def make_mask(
        self, rows: int, window_size: int | None = None, return_array: bool = False
    ) -> Any:
        if not self.window:
            return stock.create_attention_mask(rows, self.offset, return_array, window_size)
        window = window_size or self.window
        if rows == 1 and window >= self.window:
            return None
        return create_causal_mask(rows, min(self.window - 1, self.offset), window_size=window)

    def maybe_trim_front(self) -> None:
        """A chunked cache's. The model's own mask hides the earlier chunks."""


class CacheKind:
    """What one of the caches that mlx-lm made for a layer is, or None for a layer without."""

    def __init__(self, made: Any) -> None:
        self._is_list = type(made) is stock.CacheList
        leaves = made.caches if self._is_list else [made]
        self.size = len(made.cache) if type(made) is stock.ArraysCache else 0
        """How many arrays its recurrent state has."""
        self.host_kernels: HostKernels | None = None
        """If they are to attend to its keys and values."""
        self.windows: tuple[int, ...] = ()
        """For each of its KV caches, the positions that it gives out. 0 is all."""
        if all(type(leaf) in _KEYED and not getattr(leaf, "keep", 0) for leaf in leaves):
            self.windows = tuple(getattr(leaf, "max_size", 0) for leaf in leaves)
        elif made is not None and not self.size:
            raise UnsupportedError(f"its {type(made).__name__} cannot be saved or rolled back")

    def empty(self, steps: KVSteps = PLAIN) -> Cache:
        parts = [_History(steps) for _ in self.windows]
        return Histories(parts) if parts else RecurrentState()

    def opened(self, state: Any, offset: int) -> Any:
        """A cache for mlx-lm, which goes on from `state` at that position."""
        if self.size:
            cache = stock.ArraysCache(self.size)
            # New handles, since MLX assigns to a slice by changing the handle.
            arrays = [mx.array(array) for array in state.arrays[1:]]
            cache.cache[: len(arrays)] = arrays
            return cache
        if not self.windows:
            return None
        pairs = zip(state.parts, self.windows, strict=True)
        leaves = [_Keyed(part, offset, window, self.host_kernels) for part, window in pairs]
        return stock.CacheList(*leaves) if self._is_list else leaves[0]


def position_of(state: Cache) -> int:
    if isinstance(state, KVCache):
        return state.offset
    return int(state.arrays[0][0]) if state.arrays else 0


def closed(opened: Any, position: int) -> RecurrentState:
    """The position goes with it, since some recurrent layers rotate their keys."""
    arrays = [mx.contiguous(array) for array in written(opened)]  # A view keeps a chunk alive.
    return RecurrentState((np.array([position], np.float32), *arrays))


def written(opened: Any) -> list[mx.array]:
    if isinstance(opened, stock.ArraysCache):
        return list(opened.cache)
    leaves = [] if opened is None else getattr(opened, "caches", [opened])
    return [array for leaf in leaves for array in getattr(leaf, "written", [None])]
