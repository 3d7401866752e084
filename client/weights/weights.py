"""A model's weights as its layers need them: copied once, looked up, or leased in turn."""

import bisect
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

import numpy as np

from deltafin.client.arrays import DTYPES, Array
from deltafin.client.kernels.backend import Rows
from deltafin.client.kernels.formats import (
    COMPANIONS,
    Weight,
    floats_of,
    formats_among,
    stand_in,
    weight_in,
)
from deltafin.client.profile import Meter, Phase
from deltafin.client.store.client import StoreClient, Take
from deltafin.client.store.leases import Lease
from deltafin.client.weights.access import HostAccess
from deltafin.daemon.protocol import Urgency
from deltafin.tiers.catalog.units import Kind, Tensor

HORIZON = 96
"""Spine units announced ahead. The daemon reads as many of them as it has room for."""
SLOTS_PER_STEP = 2
"""A spine unit whose last matrix is still to come, and one expert."""


@dataclass
class Matrix:
    """A large matrix, cut by rows. In a pool, it lists only this host's units."""

    tensor: Tensor
    form: Weight
    """Stand-ins for the whole of its arrays."""
    name: str
    """Of its module."""
    units: list[int] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    """The first row in each unit."""
    ends_last_unit: bool = False


class Weights:
    def __init__(self, store: StoreClient) -> None:
        self.store = store
        self.access = HostAccess(store)
        """A GPU has one of its own."""
        self.meter = Meter()
        self.matrices: dict[str, Matrix] = {}
        catalog = store.catalog
        for unit in catalog.of_kind(Kind.LOOKUP, Kind.MATRIX).tolist():
            pieces = [p for p in catalog.pieces_of(unit) if not p.tensor.name.endswith(COMPANIONS)]
            for piece in pieces:
                if (matrix := self.matrices.get(piece.tensor.name)) is None:
                    name = piece.tensor.name.removesuffix(".weight")
                    form = weight_in(self.stand_ins(unit), name)
                    matrix = self.matrices[piece.tensor.name] = Matrix(piece.tensor, form, name)
                if store.owned[unit]:
                    matrix.units.append(unit)
                    matrix.rows.append(piece.row)
                    matrix.ends_last_unit = piece is pieces[-1]
        spine = catalog.of_kind(Kind.MATRIX)
        self._order: list[int] = spine[store.owned[spine]].tolist()
        self._places = {unit: place for place, unit in enumerate(self._order)}
        self._reach = min(HORIZON, len(self._order) - 1)
        self._joins = self._kept_in_a_row = 0
        self._place: int | None = None
        self._current: Lease | None = None

    def stand_ins(self, unit: int) -> dict[str, Array]:
        """For the whole of each tensor that the unit has a part of."""
        return {p.tensor.name: stand_in(p.tensor) for p in self.store.catalog.pieces_of(unit)}

    def formats(self) -> set[str]:
        """Those of the large matrices and the experts."""
        found = {matrix.form.format for matrix in self.matrices.values()}
        for units in self.store.catalog.expert_ranges.values():
            found |= formats_among(self.stand_ins(units[0]))
        return found

    def resident(self, on_bytes: Callable[[int], None]) -> Iterator[tuple[Tensor, Array]]:
        """A copy of each resident tensor, as soon as it is whole."""
        catalog = self.store.catalog
        arrays: dict[Tensor, Array] = {}
        filled: dict[Tensor, int] = defaultdict(int)
        for leases in self.store.arrivals(catalog.of_kind(Kind.RESIDENT).tolist()):
            for lease in leases:
                for tensor, row, rows, _, _ in catalog.pieces_of(lease.unit):
                    if tensor not in arrays:
                        arrays[tensor] = np.empty(tensor.shape or 1, DTYPES[tensor.dtype])
                    arrays[tensor][row : row + rows] = lease.tensors[tensor.name]
                    filled[tensor] += rows
                    if filled[tensor] == len(arrays[tensor]):
                        yield tensor, arrays.pop(tensor).reshape(tensor.shape)
                on_bytes(self.store.sizes[lease.unit])

    def look_up(self, matrix: Matrix, columns: int, ids: Array) -> Array:
        """Some rows as float32. Only the units that hold them are read."""
        found = np.empty((len(ids), columns), np.float32)
        wanted: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for position, row in enumerate(ids.tolist()):
            index = bisect.bisect_right(matrix.rows, row) - 1
            wanted[matrix.units[index]].append((position, row - matrix.rows[index]))
        # Past `access`, since the host reads these.
        self.access.settle()
        take = functools.partial(self._take, self.store.take, Phase.SPINE_WAIT)
        for leases in self.store.arrivals(wanted, take):
            for lease in leases:
                positions, rows = map(list, zip(*wanted[lease.unit], strict=True))
                found[positions] = floats_of(_weight(lease, matrix), columns, rows)
        return found

    def rows(self, matrices: list[Matrix]) -> Iterator[Rows]:
        """The rows of matrices laid end to end. Each is good until the next is asked for."""
        for matrix in matrices:
            for unit in matrix.units:
                lease = self._current
                if lease is None or lease.unit != unit:
                    lease = self._advance(unit)
                weight = _weight(lease, matrix)
                self.meter.count(weight.data.nbytes)
                yield Rows(weight, lease.slot)
            if matrix.ends_last_unit:
                self._let_go()

    def arrivals(self, units: Collection[int], waiting: Phase) -> Iterator[list[Lease]]:
        """As `HostAccess.arrivals`, with the waits and the bytes on the meter."""
        if kept := self.access.take_kept(units):
            try:
                yield kept
            finally:
                self.access.finish(kept)
        else:
            take = functools.partial(self._take, self.access.take, waiting)
            yield from self.access.arrivals(units, take)

    def end_pass(self) -> None:
        self._let_go()
        self.access.settle()

    def rest(self) -> None:
        """Stops reading ahead."""
        self.end_pass()
        if self._place is not None:
            self.access.drop(self._horizon(self._place))
            self._place = None

    def abandon(self) -> None:
        """After an exception in a pass, whose results nobody will see."""
        self._current = self._place = None
        try:
            self.access.abandon()
        finally:
            self.store.reset()

    def _take(self, take: Take, waiting: Phase, units: Collection[int]) -> list[Lease]:
        delivered = self.store.delivered
        working = self.meter.switch(waiting)
        before = delivered["drive"] + delivered["remote"]
        leases = take(units)
        self.meter.count(delivered["drive"] + delivered["remote"] - before)
        self.meter.switch(working)
        return leases

    def _advance(self, unit: int) -> Lease:
        self._let_go()
        before, place, count = self._place, self._places[unit], len(self._order)
        self._place = place
        # With the whole spine kept, there is nothing to read ahead.
        if self._kept_in_a_row >= count:
            if kept := self.access.take_kept((unit,)):
                (self._current,) = kept
                return self._current
            self._kept_in_a_row = self._joins = 0
        joins = self.store.joins
        if before is not None and place == (before + 1) % count and joins == self._joins:
            ahead = self._horizon(place, skip=self._reach - 1)
        else:
            ahead = self._horizon(place)
            if before is not None:
                self.access.drop(set(self._horizon(before)) - {unit, *ahead})
            self._joins = joins
        self.access.announce(ahead, Urgency.AHEAD, at_once=False)
        (self._current,) = self._take(self.access.take, Phase.SPINE_WAIT, [unit])
        self._kept_in_a_row = self._kept_in_a_row + 1 if self._current.keep else 0
        return self._current

    def _horizon(self, place: int, skip: int = 0) -> list[int]:
        """It wraps around, so the drive works on the next pass while this one ends."""
        steps = range(max(0, skip) + 1, self._reach + 1)
        return [self._order[(place + step) % len(self._order)] for step in steps]

    def _let_go(self) -> None:
        if lease := self._current:
            self._current = None
            self.access.finish([lease])


def _weight(lease: Lease, matrix: Matrix) -> Weight:
    found: dict[str, Weight] = lease.prepared or {}
    if matrix.name not in found:
        found[matrix.name] = weight_in(lease.tensors, matrix.name)
        lease.prepared = found
    return found[matrix.name]
