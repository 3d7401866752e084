"""The MLX back end: for Metal and CUDA, and on the CPU the reference."""

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from operator import itemgetter

import mlx.core as mx
import numpy as np
from mlx_lm.models.activations import swiglu, swiglu_oai
from mlx_lm.models.kimi_k3 import SiTU

from deltafin.client.arrays import Array, MappedSlot
from deltafin.client.kernels import backend, mlx_cores
from deltafin.client.kernels.backend import Activation, ExpertWork, HostKernels, Piece, PlacedWeight
from deltafin.client.kernels.conversions import concatenated
from deltafin.client.kernels.gpu_product import MOST_ROWS, GpuProduct
from deltafin.client.kernels.gpu_queue import GpuQueue
from deltafin.client.kernels.kv_cache import PLAIN, KVCache, KVSteps
from deltafin.client.kernels.mlx_products import Adopt, MlxProducts, Prepared, Table, prepare
from deltafin.tiers.sizes import MIB

PIECE = 32 * MIB
"""Of a resident matrix, which MLX converts to float32 before it multiplies."""


class MlxBackend:
    name = "mlx"
    host: HostKernels | None = None
    choose = staticmethod(backend.choose_experts)

    def __init__(
        self,
        device: mx.Device,
        description: str,
        adopt: Adopt | None = None,
        product: GpuProduct | None = None,
        pending: GpuQueue | None = None,
        kv_steps: KVSteps = PLAIN,
    ) -> None:
        """See `MlxProducts`. Without `pending`, each product is evaluated at once."""
        self.kv_steps = kv_steps
        self.device = device
        self.description = description
        # On the CPU a longer pass is no faster, and Ctrl-C would have to wait for it.
        self.most_rows = 4096 if device == mx.gpu else 64
        self._products = MlxProducts(adopt, product)
        self._pending = pending
        self._busy_s = 0.0

    def busy_s(self) -> float:
        return self._pending.waited_s if self._pending else self._busy_s

    def temporaries(self, formats: Collection[str], unit_size: int) -> int:
        # A queue has two groups under way, and each ends with the unit that fills it.
        units = 2 if self._pending else 1
        return units * int(unit_size * max(map(self._products.growth, formats)))

    def prepare(self, weight: PlacedWeight) -> Prepared:
        return prepare(weight)

    def table(self, pieces: list[Piece]) -> Table:
        return self._products.table(pieces)

    def may_bind(self, table: Table) -> bool:
        return table.is_in_place

    def copy_of(self, slot: MappedSlot) -> MappedSlot:
        if isinstance(slot.wrapped, list):  # It is a copy on a device already.
            return slot
        return MappedSlot(np.empty(0, np.uint8), mx.array(slot.bytes))

    def linear(self, x: mx.array, tables: Iterable[Table], width: int) -> mx.array:
        parts, rows = [], x.size // x.shape[-1]
        for table in tables:
            for first, step in self._products.steps(table, rows):
                parts.append((first, self._submit(step(x))))
        return concatenated([part for _, part in sorted(parts, key=itemgetter(0))], -1)

    def experts(
        self,
        x: mx.array,
        batches: Iterable[list[ExpertWork]],
        weights: Array,
        activation: Activation,
    ) -> mx.array:
        outputs, positions, (rows, top_k) = [], [], weights.shape
        glu = functools.partial(self.glu, activation=activation)
        for works in batches:
            for where, output in self._outputs(x, works, rows, top_k, glu):
                positions += where
                outputs.append(self._submit(output))
        y = concatenated(outputs, 0)
        if positions != sorted(positions):
            y = y[mx.array(np.argsort(positions).astype(np.uint32))]
        mixed = self.mix(y.reshape(rows, top_k, -1), weights).reshape(x.shape)
        # Or it would keep every expert's output alive for as long as its rows wait.
        return self._submit(mixed)

    def mix(self, outputs: Array | mx.array, weights: Array) -> mx.array:
        y = outputs if isinstance(outputs, mx.array) else mx.array(outputs)
        return mlx_cores.weighted_sum(y, mx.array(weights[..., None]))

    def glu(self, gate: mx.array, up: mx.array, activation: Activation) -> mx.array:
        result: mx.array
        if activation.limit:
            result = swiglu_oai(gate, up, activation.alpha, activation.limit)
        elif activation == backend.GATE:
            result = mlx_cores.gated(gate, up)
        elif activation.beta:
            result = _situ(activation)(up, gate)
        else:
            result = swiglu(gate, up)
        return result

    def router(self, weight: mx.array) -> backend.Router:
        times = self._products.resident(weight)
        return lambda x: times(x.reshape(-1, x.shape[-1]))

    def residual_mix(self, scorer: mx.array, epsilon: float) -> backend.ResidualMix:
        return lambda blocks, x: mlx_cores.mix_residuals(blocks, x, scorer, epsilon)

    def resident(self, weight: mx.array) -> Callable[[mx.array], mx.array]:
        def in_pieces(x: mx.array) -> mx.array:
            parts = []
            for rows in backend.row_slices(len(weight), len(weight) * PIECE // weight.nbytes):
                parts.append(x @ weight[rows].T)
                mx.eval(parts[-1])
            return mx.concatenate(parts, axis=-1)

        return in_pieces if weight.nbytes > PIECE else lambda x: x @ weight.T

    def make_history(self) -> KVCache:
        return KVCache(mx.zeros, self.kv_steps)

    def attend_last(
        self, queries: mx.array, keys: mx.array, values: mx.array, scale: float
    ) -> mx.array:
        _, heads, width = queries.shape
        scores = (queries.reshape(len(keys), -1, width) * scale) @ keys.swapaxes(1, 2)
        return (mx.softmax(scores, axis=-1, precise=True) @ values).reshape(1, heads, -1)

    def recurrence(self, delta: backend.KdaWeights) -> mlx_cores.MlxRecurrence:
        return mlx_cores.MlxRecurrence(delta, self._pending.add if self._pending else mx.eval)

    def latent_attention(self, latent: backend.MlaWeights) -> mlx_cores.MlxAttention:
        return mlx_cores.MlxAttention(latent, self._products.resident)

    def _outputs(
        self,
        x: mx.array,
        works: list[ExpertWork],
        rows: int,
        top_k: int,
        glu: Callable[..., mx.array],
    ) -> Iterator[tuple[list[int], mx.array]]:
        """Which kernel an expert gets depends on the pass alone, never on what came with it."""
        products, is_taken = self._products, dict[Prepared, bool]()
        together = defaultdict[str, list[ExpertWork]](list)
        for work in works:
            gate, up, down, where, slot, starts = work
            if gate not in is_taken:
                is_taken[gate] = rows <= MOST_ROWS and products.takes_expert(gate, up, down)
            if is_taken[gate]:
                together[gate.form.format + down.form.format].append(work)
                continue
            own = x.reshape(rows, -1)
            own = own if rows == 1 else own[mx.array(np.array(where, np.uint32) // top_k)]
            gated = products.product(gate, slot, starts)(own)
            if up is None:
                gated, raised = gated[..., ::2], gated[..., 1::2]
            else:
                raised = products.product(up, slot, starts)(own)
            yield where, products.product(down, slot, starts)(glu(gated, raised))
        for alike in together.values():  # Some of a layer's may be packed, and others not.
            yield from products.experts_at_once(x, alike, top_k, glu)

    def _submit(self, result: mx.array) -> mx.array:
        """Until the result is evaluated, its graph reads the slots."""
        temporaries, self._products.temporaries = self._products.temporaries, 0
        if self._pending:
            self._pending.add(result, temporaries=temporaries)
        else:
            started = time.perf_counter()
            mx.eval(result)
            self._busy_s += time.perf_counter() - started
        return result


@functools.cache
def _situ(activation: Activation) -> SiTU:
    return SiTU(activation.beta, activation.linear_beta or None)
