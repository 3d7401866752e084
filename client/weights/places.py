"""Works out once where a weight lies in its unit, so that no use of it has to build a view."""

import bisect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from deltafin.client.arrays import Array
from deltafin.client.kernels.backend import Backend, Expert, PlacedWeight
from deltafin.client.kernels.formats import PACKED, Weight
from deltafin.client.store.client import StoreClient
from deltafin.tiers.catalog import payload
from deltafin.tiers.catalog.packed_rows import PackedRows

Split = Callable[[Mapping[str, Array]], Expert]
"""Finds the three matrices among an expert's tensors, as views."""
Prepared = tuple[Any, Any, Any]
"""An expert's gate, up and down, as the back end has prepared them."""
Variants = list[Prepared]
"""For its unit when that is plain, and then for when it is packed, if it can be."""


class Places:
    """Lays a unit out in blank memory, and notes where views of its tensors come to lie."""

    def __init__(self, store: StoreClient, backend: Backend) -> None:
        self._store, self._backend = store, backend
        self._blank = np.zeros(store.model.slot_size, np.uint8)  # Never touched, so never resident.
        self._blank.flags.writeable = False
        self._base: int = self._blank.ctypes.data

    def tensors(self, unit: int) -> dict[str, Array]:
        """Blank ones."""
        return self._store.views.tensors(unit, self._blank, self._starts(unit))

    def prepared(self, unit: int, weight: Weight, columns: int, is_packed: bool) -> Any:
        """For a weight whose arrays are views of the unit's blank tensors."""
        starts = [0] if is_packed else self._starts(unit)
        weight = self.packed(unit, weight, self._blank) if is_packed else weight
        places = [None if each is None else self._place(each, starts) for each in weight[1:]]
        return self._backend.prepare(PlacedWeight(weight, columns, places))

    def packed(self, unit: int, weight: Weight, memory: Array) -> Weight:
        """The same weight as views of `memory`, which holds the unit packed."""
        layout, starts = self._store.packing.layout(unit), self._starts(unit)
        firsts = [starts[each.piece.extent] + each.piece.offset for each in layout.pieces]

        def moved(view: Array) -> Array | PackedRows:
            offset = view.ctypes.data - self._base
            number = bisect.bisect_right(firsts, offset) - 1
            each, offset = layout.pieces[number], offset - firsts[number]
            if each.index_start is None:
                return np.ndarray(view.shape, view.dtype, memory, each.start + offset)
            groups, index, side = layout.rows_of(each, memory)
            rows = slice(first := offset // view[0].nbytes, first + len(view))
            return PackedRows(groups[rows], index[rows], side)

        data, *others = (None if view is None else moved(view) for view in weight[1:])
        arrays: Any = [*data, others[-1]] if isinstance(data, PackedRows) else [data, *others]
        return Weight(PACKED if isinstance(data, PackedRows) else weight.format, *arrays)

    def experts(self, units: range, split: Split, width: int, inner: int) -> list[Variants]:
        """Each of a layer's. Those that are laid out alike, as nearly all are, share one."""
        catalog, known = self._store.catalog, dict[bytes, Variants]()
        first, end = catalog.units["piece"][[units.start, units.stop]]
        layouts = catalog.pieces[first:end].view(np.uint8).reshape(len(units), -1)
        keys = [layout.tobytes() for layout in layouts]
        for unit, key in zip(units, keys, strict=True):
            if key not in known:
                gate, up, down = split(self.tensors(unit))
                known[key] = [
                    (
                        self.prepared(unit, gate, width, is_packed),
                        up and self.prepared(unit, up, width, is_packed),
                        self.prepared(unit, down, inner, is_packed),
                    )
                    for is_packed in ([False, True] if self._store.packing.sizes[unit] else [False])
                ]
        return [known[key] for key in keys]

    def _starts(self, unit: int) -> list[int]:
        return payload.laid_out(self._store.catalog.extent_rows(unit))[0]

    def _place(self, view: Array, starts: list[int]) -> tuple[int, int]:
        offset = view.ctypes.data - self._base
        extent = bisect.bisect_right(starts, offset) - 1
        return extent, offset - starts[extent]
