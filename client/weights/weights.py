"""A model's weights as its layers need them: copied once, looked up, or leased in turn."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator

import mlx.core as mx
import numpy as np

from deltafin.client.arrays import DTYPES, Array
from deltafin.client.kernels.choice import Choice
from deltafin.client.kernels.formats import Weight, floats_of, weight_in
from deltafin.client.store.client import StoreClient
from deltafin.client.store.leases import Lease
from deltafin.client.weights.gpu_access import DeviceCopyAccess, QueuedAccess
from deltafin.client.weights.matrices import Matrix
from deltafin.client.weights.places import Places
from deltafin.client.weights.spine import Spine
from deltafin.tiers.catalog.units import Kind, Tensor

SLOTS_PER_STEP = 2
"""A spine unit whose last matrix is still to come, and one more unit."""


class Weights:
    def __init__(self, store: StoreClient, matrices: dict[str, Matrix], choice: Choice) -> None:
        self.store, self.matrices, self.meter = store, matrices, store.meter
        store.takes_announced = True
        self._gpu: QueuedAccess | None = None
        if choice.pending and choice.card:
            self._gpu = DeviceCopyAccess(store, choice.pending, choice.card)
        elif choice.pending:
            self._gpu = QueuedAccess(store, choice.pending)
        self.access = self._gpu or store
        self.keep = self._gpu.keep if self._gpu else None
        """What stays on a GPU that has memory of its own."""
        self._pending, self._is_in_doubt = choice.pending, False
        self.places = Places(store, choice.backend)
        self.spine = Spine(store, self.access, choice.backend, self.places)

    def resident(self, on_bytes: Callable[[int], None]) -> Iterator[tuple[Tensor, Array]]:
        """A copy of each resident tensor, as soon as it is whole."""
        catalog = self.store.catalog
        arrays: dict[Tensor, Array] = {}
        filled: dict[Tensor, int] = defaultdict(int)
        for leases in self.store.arrivals(catalog.of_kind(Kind.RESIDENT).tolist()):
            for lease in leases:
                views = self.store.tensors(lease)
                for tensor, row, rows, _, _ in catalog.pieces_of(lease.unit):
                    if tensor not in arrays:
                        arrays[tensor] = np.empty(tensor.shape or 1, DTYPES[tensor.dtype])
                    arrays[tensor][row : row + rows] = views[tensor.name]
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
        self.settle()
        for leases in self.store.arrivals(wanted):
            for lease in leases:
                positions, rows = map(list, zip(*wanted[lease.unit], strict=True))
                found[positions] = floats_of(self._weight(matrix, lease), columns, rows)
        return found

    def _weight(self, matrix: Matrix, lease: Lease) -> Weight:
        if not lease.is_packed:
            return weight_in(self.store.tensors(lease), matrix.name)
        blank = weight_in(self.places.tensors(lease.unit), matrix.name)
        return self.places.packed(lease.unit, blank, lease.slot.bytes)

    def settle(self, *arrays: mx.array | Array) -> None:
        """On a GPU, waits for these and all that was computed from leases, and ends the latter."""
        if self._gpu:
            self._gpu.settle(*arrays)

    def end_layer(self) -> None:
        if self._pending:
            self._pending.go_on()

    def give_back(self) -> None:
        """Before a pause, so that the drive can use every slot that is no longer needed."""
        self.settle()
        self.store.flush()

    def rest(self) -> None:
        """Stops reading ahead."""
        self.begin()
        self.settle()
        self.spine.rest()
        self.store.flush()

    @property
    def faults(self) -> int:
        """When it goes up, the layers that rows have been through must be computed again."""
        return self._pending.faults if self._pending else 0

    def abandon(self, error: BaseException | None = None) -> None:
        """After an exception in a pass."""
        self._is_in_doubt = True
        if self._pending and isinstance(error, RuntimeError):
            self._pending.faults += 1
        if self._gpu:
            self._gpu.abandon()
        self.store.reset()
        self._is_in_doubt = False

    def begin(self) -> None:
        if self._is_in_doubt:  # A second interrupt has cut `abandon` short.
            self.abandon()

    def close(self) -> None:
        if self.keep:
            self.keep.resize(0)
            mx.clear_cache()
