"""Packs and unpacks rows of BF16 without the GIL. Use `packed_rows`."""

from typing import Any

def pack(weights: Any, groups: Any, index: Any, side: Any, columns: int, used: int, /) -> int:
    """`side` has `used` entries before. Gives how many it has after, or -1 if it overflows."""

def unpack(weights: Any, groups: Any, index: Any, side: Any, columns: int, /) -> bool:
    """False if the index or the side list is damaged."""
