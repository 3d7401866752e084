"""Leases the spine a matrix at a time, in the order of its use, and has it read ahead."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from deltafin.client.kernels.backend import Backend, Piece
from deltafin.client.kernels.formats import weight_in
from deltafin.client.store.access import Access
from deltafin.client.store.client import StoreClient
from deltafin.client.store.leases import Binding, Lease
from deltafin.client.weights.matrices import Matrix
from deltafin.client.weights.places import Places
from deltafin.daemon.protocol import Urgency
from deltafin.tiers.catalog.units import Kind

HORIZON = 96
"""Spine units announced ahead. The daemon reads as many of them as it has room for."""

ByUnit = dict[int, list[tuple[Any, int]]]


@dataclass(eq=False, slots=True)
class Stack:
    """Matrices that take the same input, one below the other. `Spine` fills in the rest."""

    matrices: list[Matrix]
    parts: dict[int, list[tuple[str, int]]] = field(default_factory=dict)
    """By unit, its matrices' names, each with its first row there among this host's rows."""
    prepared: tuple[ByUnit, ByUnit] = field(default_factory=lambda: ({}, {}))
    """The same with the back end's weights for names: for plain units, and for packed ones."""
    open_unit: int | None = None
    """The last unit, if it also holds the start of the next matrix."""
    binding: Binding | None = None


class Spine:
    def __init__(
        self, store: StoreClient, access: Access, backend: Backend, places: Places
    ) -> None:
        self._store, self._access, self._backend, self._places = store, access, backend, places
        units = store.catalog.of_kind(Kind.MATRIX)
        order: list[int] = units[store.owned[units]].tolist()
        self._positions = {unit: position for position, unit in enumerate(order)}
        # Twice, so that the drive works on the next pass while this one ends.
        self._ring = order * 2
        self._announced: set[int] = set()
        self._open_unit: int | None = None
        self._joins = self._bound_in_a_row = 0
        self._copies: dict[int, Lease] | None = None
        self._repeated: set[Stack] = set()

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """For a layer that runs once for each chunk: what is streamed is copied, and read once."""
        self._copies, self._repeated = {}, set()
        try:
            yield
        finally:
            self._copies = None

    def tables(self, stack: Stack, columns: int) -> Iterator[Any]:
        """The back end's tables of the rows, as they come. Each is good until the next."""
        access, binding, parts = self._access, stack.binding, stack.parts
        if not parts:
            parts = self._divide(stack)
        if self._copies is not None:
            yield from self._held_tables(stack, columns, self._copies)
            return
        if binding and (table := access.take_bound(binding)) is not None:
            self._store.meter.count(binding.size)
            # With the whole spine bound, there is nothing to read ahead.
            if self._bound_in_a_row <= len(self._positions):
                self._bound_in_a_row += len(parts) - (stack.open_unit is not None)
                self._read_ahead(stack)
                self._store.flush_if_due()
            yield table
            access.finish_bound(binding)
            return
        self._bound_in_a_row, stack.binding = 0, None
        self._read_ahead(stack)
        for leases in access.arrivals(parts):
            pieces, size = [], 0
            for lease in leases:
                lease.goes_on = lease.unit == stack.open_unit
                size += 0 if lease.goes_on else lease.size
                weights = stack.prepared[lease.is_packed].get(lease.unit)
                for weight, first in weights or self._prepare(stack, columns, lease):
                    pieces.append((weight, first, lease.slot, lease.starts))
            self._store.meter.count(size)
            table = self._backend.table(pieces)
            if len(leases) == len(parts) and self._backend.may_bind(table):
                stack.binding = access.bind(leases, table, size)
            yield table

    def rest(self) -> None:
        """Stops reading ahead."""
        announced, self._announced = self._announced, set()
        self._access.drop(announced)

    def _held_tables(self, stack: Stack, columns: int, copies: dict[int, Lease]) -> Iterator[Any]:
        access, backend = self._access, self._backend
        if stack not in self._repeated:
            self._repeated.add(stack)
            self._bound_in_a_row = 0
            self._read_ahead(stack)
        for leases in access.arrivals(unit for unit in stack.parts if unit not in copies):
            for lease in leases:
                if not access.is_kept(lease):
                    copies[lease.unit] = replace(lease, slot=backend.copy_of(lease.slot))
            if kept := [lease for lease in leases if lease.unit not in copies]:
                yield backend.table(self._pieces(stack, columns, kept))
        if copied := [copies[unit] for unit in stack.parts if unit in copies]:
            yield backend.table(self._pieces(stack, columns, copied))

    def _pieces(self, stack: Stack, columns: int, leases: list[Lease]) -> list[Piece]:
        self._store.meter.count(sum(it.size for it in leases if it.unit != stack.open_unit))
        return [
            (weight, first, lease.slot, lease.starts)
            for lease in leases
            for weight, first in stack.prepared[lease.is_packed].get(lease.unit)
            or self._prepare(stack, columns, lease)
        ]

    def _divide(self, stack: Stack) -> dict[int, list[tuple[str, int]]]:
        parts: dict[int, list[tuple[str, int]]] = {}
        rows = 0
        for matrix in stack.matrices:
            for unit in matrix.units:
                parts.setdefault(unit, []).append((matrix.name, rows))
                rows += len(weight_in(self._places.tensors(unit), matrix.name).data)
                stack.open_unit = None if matrix.ends_last_unit else unit
        stack.parts = parts
        return parts

    def _prepare(self, stack: Stack, columns: int, lease: Lease) -> list[tuple[Any, int]]:
        unit, places = lease.unit, self._places
        tensors = places.tensors(unit)
        weights = stack.prepared[lease.is_packed][unit] = [
            (places.prepared(unit, weight_in(tensors, name), columns, lease.is_packed), first)
            for name, first in stack.parts[unit]
        ]
        return weights

    def _read_ahead(self, stack: Stack) -> None:
        access, announced = self._access, self._announced
        if self._joins != self._store.joins:
            self._joins = self._store.joins
            announced.clear()
        if self._open_unit is not None and self._open_unit not in stack.parts:
            # It may hold a slot of the reserve, which the stack's own units need.
            access.drop([self._open_unit])
            announced.discard(self._open_unit)
        first = self._positions[next(iter(stack.parts))]
        window = self._ring[first : first + min(len(self._positions), len(stack.parts) + HORIZON)]
        if stale := announced.difference(window):
            access.drop(stale)
        access.announce([unit for unit in window if unit not in announced], Urgency.AHEAD)
        self._announced, self._open_unit = set(window).difference(stack.parts), stack.open_unit
        if stack.open_unit is not None:
            self._announced.add(stack.open_unit)
