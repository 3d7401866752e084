"""Copies leased tensors to a CUDA device at the speed of its link.

`mx.array` goes through managed memory, a page fault at a time. Here each slot is pinned once, and
a kernel on a stream of its own reads it from the host, while the device computes on earlier ones.
"""

import contextlib
import functools
import secrets
import weakref
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from deltafin.client.arrays import Array, MappedSlot
from deltafin.client.kernels import cuda
from deltafin.client.kernels.metal_probe import SLOT, Adoption
from deltafin.tiers.errors import BudgetError
from deltafin.tiers.memory import shared_memory

BLOCKS, THREADS = 32, 512
"""Enough reads under way to fill the link, on few enough blocks to leave the device free."""

_WORDS = {8: "unsigned long long", 1: "unsigned char"}
PARAMETERS = "Word* copy, int high, int low, int words"  # MLX passes no wider integers.
# Threads start at the 256 bytes that hold the first word, so that no warp's read is split.
BODY = """
const Word* from = (const Word*)((unsigned long long)high << 31 | low);
const long long stride = gridDim.x * blockDim.x;
long long first = blockIdx.x * blockDim.x + threadIdx.x;
for (first -= low % 256 / (int)sizeof(Word); first < words; first += 4 * stride) {
    Word read[4];
    _Pragma("unroll") for (int i = 0; i < 4; i++) {
        const long long at = first + i * stride;
        if (at >= 0 && at < words) read[i] = from[at];
    }
    _Pragma("unroll") for (int i = 0; i < 4; i++) {
        const long long at = first + i * stride;
        if (at >= 0 && at < words) copy[at] = read[i];
    }
}
"""


@functools.cache
def _kernel(word: int) -> Callable[..., Any]:
    return cuda.kernel("deltafin_upload", PARAMETERS, BODY, f"using Word = {_WORDS[word]};")


class _Pin:
    """Lasts as long as its slot, and keeps the slot's mapping until it is unpinned."""

    def __init__(self, data: Array, mode: Adoption) -> None:
        self.shift = cuda.pin(data, mode is Adoption.READ_ONLY) - data.ctypes.data
        weakref.finalize(self, cuda.unpin, data).atexit = False


class Upload:
    def __init__(self, warn: Callable[[str], None]) -> None:
        """Tries a read-only mapping, then a writable one, and else leaves it to `mx.array`."""
        self._warn = warn
        self._stream = mx.new_stream(mx.Device(mx.gpu))
        self._may_pin = True
        for mode in (Adoption.READ_ONLY, Adoption.WRITABLE):
            self.mode = mode
            try:
                self._check()
                return
            except (BudgetError, OSError, RuntimeError, ValueError) as error:
                fault = error
        self.mode = Adoption.NONE
        self._give_up(fault)

    def __call__(self, view: Array, slot: MappedSlot) -> mx.array:
        """The bytes of a contiguous view. The slot is read until they are evaluated."""
        if slot.wrapped is None and self._may_pin:
            try:
                slot.wrapped = _Pin(slot.bytes, self.mode)
            except RuntimeError as error:
                self._give_up(error)
        if slot.wrapped is None:
            return mx.array(view.reshape(-1).view(np.uint8))
        address = view.ctypes.data + slot.wrapped.shift
        word = 1 if (address | view.nbytes) % 8 else 8
        copy: mx.array = _kernel(word)(
            inputs=[],
            scalars=[*divmod(address, 1 << 31), view.nbytes // word],
            grid=(BLOCKS * THREADS, 1, 1),
            threadgroup=(THREADS, 1, 1),
            output_shapes=[(view.nbytes,)],
            output_dtypes=[mx.uint8],
            stream=self._stream,
        )[0]
        return copy

    def _check(self) -> None:
        """Plays the daemon, which writes a slot again after each use."""
        name, random = f"/deltafin-probe-{secrets.token_hex(4)}", np.random.default_rng(0)
        with contextlib.closing(shared_memory.Segment(name, SLOT)) as segment:
            shared = shared_memory.attach(
                segment.address, name, SLOT, self.mode is Adoption.WRITABLE
            )
            slot = MappedSlot(np.frombuffer(shared, np.uint8))
            slot.wrapped = _Pin(slot.bytes, self.mode)
            for view in (slot.bytes[8:-8], slot.bytes[8:-8], slot.bytes[3:]):
                segment.view[:] = random.bytes(SLOT)
                if not np.array_equal(self(view, slot), view):
                    raise ValueError("the device read other bytes")

    def _give_up(self, error: Exception) -> None:
        self._may_pin = False
        self._warn(
            f"CUDA cannot read the daemon's memory in place ({error}), so weights reach the GPU "
            "far more slowly."
        )
