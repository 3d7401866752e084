"""The memory that a model's client starts with, from the config and the catalog alone."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import psutil

from deltafin.client.footprint import Footprint
from deltafin.tiers.catalog.quantized import CODE_DTYPES, FP8_CODES, INT4_CODES, grouping_of
from deltafin.tiers.catalog.units import Catalog, Kind
from deltafin.tiers.sizes import MIB

DAEMON = 128 * MIB
"""Its own Python and catalog, which are told as part of the client's memory."""
SCRATCH = 192 * MIB
"""MLX's buffer cache, and the small temporaries of one step."""
FIRST_POSITIONS = 1024
FIRST_ROWS = 128
LEAST_WORKING = 64 * MIB  # So that a small model's plan is not announced anew for every prompt.


@dataclass(frozen=True)
class MemoryNeeds:
    """In bytes."""

    footprint: Footprint
    resident: int
    temporaries: int
    """The back end's copies and conversions of units."""

    @property
    def scratch(self) -> int:
        return SCRATCH + self.temporaries

    @property
    def working(self) -> int:
        """For a short prompt and its answer."""
        return max(LEAST_WORKING, self.footprint.working(FIRST_POSITIONS, FIRST_ROWS))

    @property
    def size(self) -> int:
        """All that is yet to be allocated."""
        return self.scratch + self.resident + self.working


def programs_size() -> int:
    """Measured, since a GPU's libraries take a gigabyte more than the CPU's."""
    return psutil.Process().memory_info().rss + DAEMON


def resident_bytes(catalog: Catalog, config: Mapping[str, Any]) -> int:
    """Of the client's copy of the resident tensors, in which float32 replaces quantized codes."""
    units = catalog.of_kind(Kind.RESIDENT).tolist()
    size = catalog.bytes_of(Kind.RESIDENT)
    for name, dtype, shape in {p.tensor for unit in units for p in catalog.pieces_of(unit)}:
        if dtype in CODE_DTYPES and len(shape) > 1:
            bits = {FP8_CODES: 8, INT4_CODES: 4}.get(dtype)
            bits = bits or grouping_of(config, name.removesuffix(".weight"))[2]
            stored = math.prod(shape) * (1 if dtype == FP8_CODES else 4)
            size += stored * 32 // bits - stored
    return size
