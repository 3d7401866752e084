"""The plain read of a unit from one local copy, which native threads can make by themselves."""

import ctypes
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import xxhash

from deltafin.tiers.system.direct_io import ALIGNMENT
from deltafin.tiers.system.hung_calls import HungCallGuard

if TYPE_CHECKING:
    from deltafin.tiers.system._readers import Readers

ANY_TIME = -1
ASIDE = -1

KnownFile = tuple[bytes, int, int]
"""A path, and the size and the modification time in nanoseconds that its file must have."""

Move = tuple[Any, int, int, int, int]
"""A range's way into a slot: its file, offset and length; where in the slot its aligned superset
is read, or ASIDE; and where the range starts in the end."""


class DirectRead(NamedTuple):
    moves: list[Move]
    """Their files are `KnownFile`s."""
    starts: list[int]
    lengths: list[int]
    """Of the unit's extents."""
    accept: Callable[[memoryview, int | None], bool]
    """Must be told the slot and the checksum, or None if the read failed or never ran.

    It says whether the unit is good. If not, `Source.load` will find out why, and mend it.
    """
    guard: HungCallGuard | None = None
    """Of a drive that may hang."""


def known_file(path: Path, size: int, time: int) -> KnownFile:
    return os.fsencode(path), size, time


def new_readers(bell: int) -> "Readers":
    """Raises ImportError if they were not compiled, or xxhash does not show its C functions."""
    from deltafin.tiers.system._readers import Readers

    library = ctypes.CDLL(xxhash._xxhash.__file__)  # type: ignore[attr-defined]
    # On x86 there is one that picks the CPU's widest vectors.
    update = "64bits_update" + "_dispatch" * hasattr(library, "XXH3_64bits_update_dispatch")
    names = "createState", "64bits_reset", update, "64bits_digest", "freeState"
    try:
        calls = [ctypes.cast(getattr(library, f"XXH3_{name}"), ctypes.c_void_p) for name in names]
    except AttributeError as error:
        raise ImportError(str(error)) from error
    return Readers(tuple(call.value or 0 for call in calls), ALIGNMENT, bell)
