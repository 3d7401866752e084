"""A unit's tensors, as views of the bytes that hold it."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from deltafin.client.arrays import DTYPES, Array
from deltafin.tiers.catalog.units import Catalog

MOST_REMEMBERED = 1024
"""Units whose tensors' places need no working out again."""


class _View(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    extent: int
    offset: int


class UnitViews:
    def __init__(self, catalog: Catalog) -> None:
        self._views_of = lru_cache(MOST_REMEMBERED)(partial(_views_of, catalog))

    def tensors(self, unit: int, memory: Array, starts: Sequence[int]) -> dict[str, Array]:
        return {
            name: np.ndarray(shape, dtype, memory, starts[extent] + offset)
            for name, shape, dtype, extent, offset in self._views_of(unit)
        }


def _views_of(catalog: Catalog, unit: int) -> list[_View]:
    return [
        _View(name, (rows, *shape[1:]) if shape else (), DTYPES[dtype], extent, offset)
        for (name, dtype, shape), _, rows, extent, offset in catalog.pieces_of(unit)
    ]
