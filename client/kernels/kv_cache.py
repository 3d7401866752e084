"""What a layer remembers of a sequence, in NumPy or MLX arrays.

A pass works on a `copy.copy` of each cache, which costs nothing and leaves the original good.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from deltafin.client.arrays import Array
from deltafin.tiers.sizes import round_up


def _on_host(shape: tuple[int, ...]) -> Array:
    return np.empty(shape, np.float32)


class KVSteps(NamedTuple):
    """How a KV cache grows, in positions."""

    growth: int = 256
    """The least by which a cache grows."""
    padding: int = 1
    """Attention's arrays have a multiple of this, so that their sizes seldom change."""
    on_growth: Callable[[], None] = lambda: None

    @property
    def spare(self) -> int:
        return self.growth + self.padding - 1


PLAIN = KVSteps()


class KVCache:
    """Every position's keys and values so far. Copies share buffers, so only one may go on."""

    def __init__(
        self, allocate: Callable[[tuple[int, ...]], Any] = _on_host, steps: KVSteps = PLAIN
    ) -> None:
        self._steps = steps
        self.offset = 0
        self._allocate = allocate
        self._buffers: list[Any] = []

    def extend(self, *arrays: Any, is_padded: bool = False) -> list[Any]:
        """Takes arrays [rows, groups, width], and gives each one's [groups, positions, width].

        The caller must mask the padding, which holds zeros or rows that were cut off.
        """
        start, end = self.offset, self.offset + len(arrays[0])
        given = round_up(end, self._steps.padding) if is_padded else end
        if not self._buffers or given > self._buffers[0].shape[1]:
            self._make_room(given, [new.shape[1:] for new in arrays])
        whole = []
        for buffer, new in zip(self._buffers, arrays, strict=True):
            buffer[:, start:end] = new.swapaxes(0, 1)
            whole.append(buffer[:, :given])
        self.offset = end
        return whole

    def cut(self, positions: int) -> Self:
        shorter = type(self)(self._allocate, self._steps)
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
        self._steps.on_growth()
        room = end + max(self._steps.growth, end // 8)
        grown = [self._allocate((groups, room, width)) for groups, width in shapes]
        for larger, old in zip(grown, self._buffers, strict=False):
            larger[:, : self.offset] = old[:, : self.offset]
        self._buffers[:] = grown  # In place, or the copies would keep the old ones alive.


@dataclass
class RecurrentState:
    """KDA's last inputs and its memory. They are replaced, never written, and cannot be cut."""

    arrays: tuple[Any, ...] = ()


Cache = KVCache | RecurrentState
