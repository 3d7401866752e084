"""Rows of BF16 in three quarters of the bytes, with no bit changed. See docs/packing.md."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from deltafin.tiers.errors import StoreError

try:
    from deltafin.tiers.catalog import _packing

    CAN_PACK = True
except ImportError:
    CAN_PACK = False

GROUP, GROUP_BYTES, INDEX_BYTES, MISS_BYTES = 32, 48, 8, 4
LAST_BASE = 120

Array = npt.NDArray[Any]


class PackedRows(NamedTuple):
    groups: Array
    """Uint8 [rows, 48 for each 32 columns]."""
    row_index: Array
    """Uint32 [rows, 2]: the row's first entry in `side`, and then its count of them and base."""
    side: Array
    """Uint32: for each weight that its code misses, the column and the high byte."""


def row_bytes(columns: Any) -> Any:
    return -(-columns // GROUP) * GROUP_BYTES


def pack_rows(weights: Array, into: PackedRows, used: int = 0) -> int | None:
    """Gives how many entries the side list has after, or None if it has no room for them."""
    used = _packing.pack(weights, *into, weights.shape[1], used)
    return None if used < 0 else used


def unpack_rows(packed: PackedRows, columns: int, out: Array | None = None) -> Array:
    """Their bits, as uint16."""
    out = np.empty((len(packed.groups), columns), np.uint16) if out is None else out
    if not (_packing.unpack if CAN_PACK else _unpack_slowly)(out, *packed, columns):
        raise StoreError("Packed weights have a damaged side list: run `deltafin verify --repair`.")
    return out


def _unpack_slowly(out: Array, groups: Array, index: Array, side: Array, columns: int) -> bool:
    """So that stored weights still open where nothing could be compiled."""
    first, counts, bases = index[:, 0].astype(int), (index[:, 1] >> 8).astype(int), index[:, 1] & 255
    if (bases > LAST_BASE).any() or (first + counts > len(side)).any():
        return False
    rows = np.repeat(np.arange(len(out)), counts)
    misses = side[np.arange(len(rows)) + (first - np.cumsum(counts) + counts)[rows]]
    places = rows * columns + (misses >> 8)
    if (misses >> 8 >= columns).any() or (np.diff(places) <= 0).any():
        return False
    lows, both = np.split(groups.reshape(len(out), -1, GROUP_BYTES), [GROUP], axis=-1)
    codes = np.concatenate([both & 15, both >> 4], axis=-1).astype(np.uint16)
    stored = (bases.astype(np.uint16)[:, None, None] + (codes & 7)) << 8 | (codes & 8) << 12 | lows
    out[:] = stored.reshape(-1, 2, 2, 8).swapaxes(1, 2).reshape(len(out), -1)[:, :columns]
    out.flat[places] = (misses & 255) << 8 | out.flat[places] & 255
    return True
