"""Rows of BF16 in three quarters of the bytes, with no bit changed. See docs/packing.md."""

import contextlib
import functools
import logging
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from deltafin.tiers.errors import StoreError

with contextlib.suppress(ImportError):
    from deltafin.tiers.catalog import _packing

log = logging.getLogger(__name__)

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


def blank_rows(rows: int, columns: int, misses: int) -> PackedRows:
    groups = np.zeros((rows, row_bytes(columns)), np.uint8)
    return PackedRows(groups, np.zeros((rows, 2), np.uint32), np.zeros(misses, np.uint32))


@functools.cache
def can_pack() -> bool:
    """Whether the compiled code is there, and agrees with NumPy's on a sample of all kinds."""
    weights = (np.arange(40 * 101) ** 2 % (1 << 16)).astype(np.uint16).reshape(40, 101)
    packed, out = blank_rows(*weights.shape, weights.size), np.zeros((2, 40, 101), np.uint16)
    try:
        pack_rows(weights, packed)
        _packing.unpack(out[0], *packed, 101)
    except NameError:
        log.warning("Nothing is packed, since the packer was not compiled.")
        return False
    if not (is_sound := _unpack_slowly(out[1], *packed, 101) and bool((out == weights).all())):
        log.warning("Nothing is packed, since the packer fails its check: please report it.")
    return is_sound


def pack_rows(weights: Array, into: PackedRows, used: int = 0) -> int | None:
    """Gives how many entries the side list has after, or None if it has no room for them."""
    used = _packing.pack(weights, *into, weights.shape[1], used)
    return None if used < 0 else used


def unpack_rows(packed: PackedRows, columns: int, out: Array | None = None) -> Array:
    """Their bits, as uint16."""
    out = np.empty((len(packed.groups), columns), np.uint16) if out is None else out
    if not (_packing.unpack if can_pack() else _unpack_slowly)(out, *packed, columns):
        raise StoreError("Packed weights have a damaged side list: run `deltafin verify --repair`.")
    return out


def _unpack_slowly(out: Array, groups: Array, index: Array, side: Array, columns: int) -> bool:
    """So that stored weights still open where nothing could be compiled."""
    first, counts, bases = (
        index[:, 0].astype(int),
        (index[:, 1] >> 8).astype(int),
        index[:, 1] & 255,
    )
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
