"""Byte counts as people type and read them."""

import re
from decimal import Decimal

from deltafin.tiers.errors import InputError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_PREFIXES = "KMGT"
_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([KMGT])(I)?)?B?", re.ASCII)


def parse_size(text: str) -> int:
    """`8G`, `8 GB` and `1.5TiB` as bytes. Only the `i` forms are powers of two."""
    match = _SIZE.fullmatch(" ".join(text.split()).upper())
    if not match:
        raise InputError(f"{text!r} is not a size: write it like 600MB, 8G or 1.5TiB.")
    number, prefix, binary = match.groups()
    power = _PREFIXES.index(prefix) + 1 if prefix else 0
    size = int(Decimal(number) * (1024 if binary else 1000) ** power)
    if not 0 < size < 1 << 60:
        raise InputError(f"{text!r} is not a usable size: write it like 600MB, 8G or 1.5TiB.")
    return size


def format_size(size: float) -> str:
    """Three significant digits, in decimal units."""
    for unit in ("B", "KB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def format_need(size: int) -> str:
    """Like `format_size`, but never below `size`, so that it can be typed back as a budget."""
    return format_size(round_up(size, 10 ** max(0, len(str(size)) - 3)))


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
