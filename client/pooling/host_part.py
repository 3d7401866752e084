"""One host's part of a product. The leader and the workers compute theirs alike."""

from collections import defaultdict

import mlx.core as mx
import numpy as np

from deltafin.client.arrays import Array
from deltafin.client.blocks.runtime import Runtime
from deltafin.client.pooling.messages import Apply, LookUp, Multiply
from deltafin.client.weights.spine import Stack
from deltafin.daemon.protocol.routes import ID
from deltafin.tiers.catalog.owners import owners
from deltafin.tiers.catalog.units import Indices, Kind

Product = Multiply | LookUp | Apply


class HostPart:
    def __init__(self, runtime: Runtime) -> None:
        store = runtime.weights.store
        self._matrices = list(runtime.weights.matrices.values())
        self._runtime = runtime
        self._host = store.host_share.host
        self._owners = owners(store.catalog, store.host_share.hosts)
        self._expert_units = store.catalog.expert_ranges
        self._pieces: dict[str, list[tuple[int, int]]] = defaultdict(list)
        """By tensor, the host and the count of rows of each piece."""
        for unit in store.catalog.of_kind(Kind.LOOKUP, Kind.MATRIX).tolist():
            for piece in store.catalog.pieces_of(unit):
                self._pieces[piece.tensor.name].append((self._owners[unit], piece.rows))
        self._stacks: dict[tuple[int, ...], Stack] = {}
        self._row_hosts: dict[tuple[int, ...], Indices] = {}

    def hosts_of(self, product: Product) -> Indices:
        """The host of each matrix row, looked-up row or chosen expert."""
        if isinstance(product, Apply):
            first = self._expert_units[product.layer].start
            return self._owners[first + np.frombuffer(product.ids, ID).astype(np.int64)]
        if isinstance(product, LookUp):
            return self._hosts_of_rows((product.matrix,))[product.ids]
        return self._hosts_of_rows(tuple(product.matrices))

    def size_of(self, product: Product, x: Array) -> int:
        """About the bytes of the activations that go in and come out here."""
        count = int(np.count_nonzero(self.hosts_of(product) == self._host))
        if isinstance(product, LookUp):
            return 4 * count * product.columns
        return x.nbytes + 4 * count * (len(x) if isinstance(product, Multiply) else x.shape[1])

    def compute(self, product: Product, x: Array) -> Array:
        values = self._compute(product, x)
        self._runtime.weights.give_back()
        return values

    def _compute(self, product: Product, x: Array) -> Array:
        runtime, places = self._runtime, np.flatnonzero(self.hosts_of(product) == self._host)
        if isinstance(product, LookUp):
            matrix = self._matrices[product.matrix]
            return runtime.weights.look_up(matrix, product.columns, np.array(product.ids)[places])
        if isinstance(product, Multiply):
            if (numbers := tuple(product.matrices)) not in self._stacks:
                self._stacks[numbers] = Stack([self._matrices[number] for number in numbers])
            return np.asarray(runtime.local.linear(mx.array(x), self._stacks[numbers], len(places)))
        ids = np.frombuffer(product.ids, ID)
        inputs = mx.array(x[places // (len(ids) // len(x))])
        # Each output by itself, times one, so that the leader can add them in router order.
        ones = np.ones((len(places), 1), np.float32)
        return np.asarray(runtime.local.experts(product.layer, inputs, ids[places, None], ones))

    def _hosts_of_rows(self, matrices: tuple[int, ...]) -> Indices:
        if matrices not in self._row_hosts:
            names = [self._matrices[number].tensor.name for number in matrices]
            hosts, counts = np.array([piece for name in names for piece in self._pieces[name]]).T
            self._row_hosts[matrices] = np.repeat(hosts.astype(np.uint8), counts)
        return self._row_hosts[matrices]
