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
    return format_scaled(size, " B", " KB", " MB", " GB", " TB")


def format_scaled(number: float, *units: str) -> str:
    """Three significant digits, where each unit is a thousand of the one before."""
    for unit in units[:-1]:
        if number < 999.5:
            return f"{number:.3g}{unit}"
        number /= 1000
    return f"{number:.3g}{units[-1]}"


def format_need(size: int) -> str:
    """Like `format_size`, but never below `size`, so that it can be typed back as a budget."""
    return format_size(round_up(size, 10 ** max(0, len(str(size)) - 3)))


def format_duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"


def format_download(size: int, rate: float | None) -> str:
    """With its time at a measured rate, or else at that of a 100 Mbit/s line."""
    time = format_duration(max(1, size / (rate or 12.5e6)))
    at = f"{format_size(rate)}/s" if rate else "an assumed 100 Mbit/s"
    return f"{format_size(size)}, about {time} at {at}"


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def parse_rate(text: str | None) -> int | None:
    """Bytes a second, from `10MB` or `10MB/s`."""
    return None if text is None else parse_size(text.removesuffix("/s"))
