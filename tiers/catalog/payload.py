"""Where a unit's extents lie in a slot, and their checksum."""

from collections.abc import Iterable, Sequence

import numpy as np
import numpy.typing as npt
import xxhash

from deltafin.tiers.catalog.units import Catalog, Extent, Indices
from deltafin.tiers.sizes import KIB, round_up
from deltafin.tiers.system.direct_io import ALIGNMENT

EXTENT_ALIGNMENT = 64
TRAILER_ROOM = 256
SLOT_MULTIPLE = max(16 * KIB, ALIGNMENT)  # Metal adopts only whole 16 KiB pages.

Mask = npt.NDArray[np.bool_]
"""A truth for each unit."""

Starts = list[int]
"""For each extent of a unit, its offset in the slot."""


def laid_out(extents: Sequence[tuple[int, int, int]]) -> tuple[Starts, int]:
    """The starts and the whole length of extents laid one after another, as on a drive."""
    starts, end = [], 0
    for _, _, length in extents:
        starts.append(end)
        end += round_up(length, EXTENT_ALIGNMENT)
    return starts, end


def rooms(catalog: Catalog) -> Indices:
    """For each unit, the smallest slot that takes it, from its own file or in place."""
    offsets, lengths = catalog.extents["offset"], catalog.extents["length"]
    in_place = catalog.per_unit(-(-(offsets % ALIGNMENT + lengths) // ALIGNMENT) * ALIGNMENT)
    stored = catalog.per_unit(lengths + EXTENT_ALIGNMENT) + TRAILER_ROOM
    return whole_pages(np.maximum(in_place, stored))


def whole_pages(sizes: Indices) -> Indices:
    return sizes + -sizes % SLOT_MULTIPLE


def slot_size(catalog: Catalog) -> int:
    """Room for any unit."""
    return int(rooms(catalog).max())


def checksum(slot: memoryview, starts: Starts, extents: Sequence[Extent]) -> int:
    """XXH3-64 of the payload, the same whichever tier it came from."""
    spans = zip(starts, extents, strict=True)
    return checksum_of(slot[start : start + extent.length] for start, extent in spans)


def checksum_of(parts: Iterable[memoryview]) -> int:
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    return digest.intdigest()
