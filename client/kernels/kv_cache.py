"""What a layer remembers of a sequence, in NumPy or MLX arrays.

A pass works on a `copy.copy` of each cache, which costs nothing and leaves the original good.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from deltafin.client.arrays import Array


def _on_host(shape: tuple[int, ...]) -> Array:
    return np.empty(shape, np.float32)


class KVCache:
    """Every position's keys and values so far. Copies share buffers, so only one may go on."""

    def __init__(self, allocate: Callable[[tuple[int, ...]], Any] = _on_host) -> None:
        self.offset = 0
        self._allocate = allocate
        self._buffers: list[Any] = []

    def extend(self, *arrays: Any) -> list[Any]:
        """Takes arrays [rows, groups, width], and gives each one's [groups, positions, width]."""
        start, end = self.offset, self.offset + len(arrays[0])
        if not self._buffers or end > self._buffers[0].shape[1]:
            self._make_room(end, [new.shape[1:] for new in arrays])
        whole = []
        for buffer, new in zip(self._buffers, arrays, strict=True):
            buffer[:, start:end] = new.swapaxes(0, 1)
            whole.append(buffer[:, :end])
        self.offset = end
        return whole

    def cut(self, positions: int) -> Self:
        shorter = type(self)(self._allocate)
        shorter.offset, shorter._buffers = positions, self._buffers
        return shorter

    def export(self, start: int, end: int) -> list[Array]:
        """Copies of some positions, as [groups, positions, width]."""
        return [np.array(buffer[:, start:end], order="C") for buffer in self._buffers]

    def restore(self, arrays: Sequence[Array], room: int) -> None:
        """Appends what `export` gave, with room for that many positions in all."""
        self._make_room(room, [(len(array), array.shape[2]) for array in arrays])
        self.extend(*(array.swapaxes(0, 1) for array in arrays))

    def _make_room(self, end: int, shapes: list[tuple[int, ...]]) -> None:
        if self._buffers and end <= self._buffers[0].shape[1]:
            return
        room = end + max(256, end // 8)
        grown = [self._allocate((groups, room, width)) for groups, width in shapes]
        for larger, old in zip(grown, self._buffers, strict=False):
            larger[:, : self.offset] = old[:, : self.offset]
        self._buffers[:] = grown  # In place, or the copies would keep the old ones alive.


@dataclass
class RecurrentState:
    """KDA's last inputs and its memory. They are replaced, never written, and cannot be cut."""

    arrays: tuple[Any, ...] = ()


Cache = KVCache | RecurrentState
