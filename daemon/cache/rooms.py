"""How large a slot each of a model's units needs, and the size of its common slots. No I/O."""

import numpy as np

from deltafin.daemon.cache.budget import margins_for
from deltafin.daemon.models.open_model import OpenModel
from deltafin.tiers.catalog.packed_rows import can_pack
from deltafin.tiers.catalog.spread import spread
from deltafin.tiers.catalog.units import Indices, Kind

STEADINESS = 1.05
"""A change of the common size empties those slots, so it must gain this much."""


class Rooms:
    """Whether a unit packs is sure only once it has been read, so these are expectations."""

    def __init__(self, model: OpenModel, packs: bool) -> None:
        self._model, self._packing = model, model.source.packing
        self._may_pack = (self._packing.sizes > 0) & packs
        spine = model.own(Kind.MATRIX)
        # What is pinned is spread evenly over a pass, so that the drive never idles.
        self.spine = spine[spread(len(spine))]
        self.plain: list[int] = self._packing.plain_rooms.tolist()
        self.packed_sizes: list[int] = self._packing.sizes.tolist()
        self.wide = model.slot_size
        experts = self._packing.rooms_if(packs)[model.catalog.of_kind(Kind.EXPERT)]
        self.narrow = int(experts.max()) if len(experts) else self.wide
        """Of a slot that takes any expert that packs."""
        self.look()

    def look(self) -> None:
        """At how the units are stored now."""
        model, packing = self._model, self._packing
        stored = model.source.packed() & self._may_pack
        is_pinnable = model.catalog.is_of(Kind.MATRIX) & can_pack()
        # A pinned unit is read once, so it is worth packing even where it is stored plain.
        pinned = stored | (self._may_pack & is_pinnable)
        self.comes_packed: list[bool] = stored.tolist()
        self.pins_packed: list[bool] = pinned.tolist()
        self.fitted = packing.rooms_if(pinned)
        self._oversize = np.flatnonzero((packing.rooms_if(stored) > self.narrow) & model.owned)

    def note_plain(self, unit: int) -> None:
        """It has turned out not to pack."""
        self._may_pack[unit] = self.comes_packed[unit] = self.pins_packed[unit] = False
        self.fitted[unit] = self.plain[unit]
        if self.plain[unit] > self.narrow and self._model.owned[unit]:
            self._oversize = np.union1d(self._oversize, [unit])

    def oversize(self, common: int) -> Indices:
        """The units that cannot do without a fitted slot, if the common ones have that size."""
        return self._oversize[:0] if common == self.wide else self._oversize

    def common_size(self, quota: int, reserved: int, now: int, pins: bool) -> int:
        """Narrow, unless the oversize units' own slots would take more than that saves."""
        spine, oversize = int(self.fitted[self.spine].sum()), self._oversize
        margins = margins_for(quota // self.wide, reserved)
        if pins and spine + (reserved + margins.window + margins.spare) * self.wide <= quota:
            # It has slots of its own either way.
            quota, oversize = quota - spine, oversize[~np.isin(oversize, self.spine)]
        narrow = (quota - int(self.fitted[oversize].sum())) // self.narrow
        wide = quota // self.wide
        if narrow < reserved:
            return self.wide
        if now == self.wide:
            return self.narrow if narrow > wide * STEADINESS else self.wide
        return self.wide if wide > narrow * STEADINESS else self.narrow
