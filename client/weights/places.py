"""Works out once where a weight lies in its unit, so that no use of it has to build a view."""

import bisect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from deltafin.client.arrays import Array
from deltafin.client.kernels.backend import Backend, Expert, PlacedWeight
from deltafin.client.kernels.formats import Weight
from deltafin.client.store.client import StoreClient
from deltafin.tiers.catalog import payload

Split = Callable[[Mapping[str, Array]], Expert]
"""Finds the three matrices among an expert's tensors, as views."""
Prepared = tuple[Any, Any, Any]
"""An expert's gate, up and down, as the back end has prepared them."""


class Places:
    """Lays a unit out in blank memory, and notes where views of its tensors come to lie."""

    def __init__(self, store: StoreClient, backend: Backend) -> None:
        self._store, self._backend = store, backend
        self._blank = np.zeros(store.model.slot_size, np.uint8)  # Never touched, so never resident.
        self._blank.flags.writeable = False
        self._base: int = self._blank.ctypes.data

    def laid_out(self, unit: int) -> tuple[dict[str, Array], list[int]]:
        """The unit's blank tensors, and its extents' starts."""
        starts, _ = payload.laid_out(self._store.catalog.extents_of(unit))
        return self._store.views.tensors(unit, self._blank, starts), starts

    def prepared(self, weight: Weight, columns: int, starts: list[int]) -> Any:
        """For a weight whose arrays are views of blank tensors."""
        places = [None if each is None else self._place(each, starts) for each in weight[1:]]
        return self._backend.prepare(PlacedWeight(weight, columns, places))

    def experts(self, units: range, split: Split, width: int, inner: int) -> list[Prepared]:
        """Each of a layer's. Those that are laid out alike, as nearly all are, share one."""
        catalog, known = self._store.catalog, dict[bytes, Prepared]()
        first, end = catalog.units["piece"][[units.start, units.stop]]
        layouts = catalog.pieces[first:end].view(np.uint8).reshape(len(units), -1)
        keys = [layout.tobytes() for layout in layouts]
        for unit, key in zip(units, keys, strict=True):
            if key not in known:
                tensors, starts = self.laid_out(unit)
                gate, up, down = split(tensors)
                known[key] = (
                    self.prepared(gate, width, starts),
                    up and self.prepared(up, width, starts),
                    self.prepared(down, inner, starts),
                )
        return [known[key] for key in keys]

    def _place(self, view: Array, starts: list[int]) -> tuple[int, int]:
        offset = view.ctypes.data - self._base
        extent = bisect.bisect_right(starts, offset) - 1
        return extent, offset - starts[extent]
