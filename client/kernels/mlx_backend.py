"""The MLX back end: for Metal and CUDA, and on the CPU the reference."""

from collections.abc import Callable, Iterable

import mlx.core as mx
import numpy as np
from mlx_lm.models.activations import swiglu, swiglu_oai
from mlx_lm.models.kimi_k3 import SiTU

from deltafin.client.arrays import Array, MappedSlot
from deltafin.client.kernels import backend
from deltafin.client.kernels.backend import Activation, ExpertWork, HostKernels, Rows
from deltafin.client.kernels.conversions import to_mlx
from deltafin.client.kernels.formats import FLOAT_FORMATS, Weight
from deltafin.client.kernels.gpu_queue import GpuQueue
from deltafin.client.kernels.kv_cache import KVCache
from deltafin.client.kernels.mlx_cores import MlxAttention, MlxRecurrence
from deltafin.tiers.sizes import MIB

Product = Callable[[mx.array, mx.array, str], mx.array | None]
"""Of activations, a matrix's data and its format."""
PIECE = 32 * MIB
"""Of a resident matrix, which MLX converts to float32 before it multiplies."""

_DTYPES = {"uint16": mx.bfloat16, "float16": mx.float16, "float32": mx.float32}
_DTYPES |= {"uint8": mx.uint8, "uint32": mx.uint32, "int8": mx.int8}
_FLOAT_FORMATS = {mx.bfloat16: "bf16", mx.float16: "f16", mx.float32: "f32"}


class MlxBackend:
    name = "mlx"
    host: HostKernels | None = None

    def __init__(
        self,
        device: mx.Device,
        description: str,
        adopt: Callable[[Array], mx.array | None] | None = None,
        product: Product = lambda x, w, format: None,
        pending: GpuQueue | None = None,
    ) -> None:
        """`adopt` wraps a whole slot in place. Where it is or gives None, weights are copied.

        `product` goes before MLX's own, and `pending` takes the work on the slots that it is lent.
        """
        self.device = device
        self.description = description
        # On the CPU a longer pass is no faster, and Ctrl-C would have to wait for it.
        self.most_rows = 4096 if device == mx.gpu else 64
        self._adopt = adopt
        self._own_product = product
        self._pending = pending
        self._temporaries = 0
        """Bytes of the copies and conversions in the graph that is being built."""

    def linear(self, x: mx.array, pieces: Iterable[Rows], width: int) -> mx.array:
        parts = []
        for weight, slot in pieces:
            parts.append(self._multiply(x, weight, slot))
            self._submit(parts[-1], slot)
        return parts[0] if len(parts) == 1 else mx.concatenate(parts, axis=-1)

    def experts(
        self,
        x: mx.array,
        batches: Iterable[list[ExpertWork]],
        weights: Array,
        activation: Activation,
    ) -> mx.array:
        rows, top_k = weights.shape
        flat = x.reshape(rows, -1)
        outputs, positions = [], []
        for works in batches:
            for (gate, up, down), where, slot in works:
                own = flat if rows == 1 else flat[mx.array((where // top_k).astype(np.uint32))]
                gated = self._multiply(own, gate, slot)
                if up is None:
                    gated, raised = gated[..., ::2], gated[..., 1::2]
                else:
                    raised = self._multiply(own, up, slot)
                outputs.append(self._multiply(self.glu(gated, raised, activation), down, slot))
                positions.append(where)
                self._submit(outputs[-1], slot)
        order = mx.array(np.argsort(np.concatenate(positions)).astype(np.uint32))
        y = mx.concatenate(outputs)[order].reshape(rows, top_k, -1)
        mixed = self.mix(y, weights).reshape(*x.shape[:-1], -1)
        # Or it would keep every expert's output alive for as long as its rows wait.
        (self._pending.add if self._pending else mx.eval)(mixed)
        return mixed

    def mix(self, outputs: Array | mx.array, weights: Array) -> mx.array:
        y = outputs if isinstance(outputs, mx.array) else mx.array(outputs)
        return (y * mx.array(weights)[..., None]).sum(axis=1)

    def glu(self, gate: mx.array, up: mx.array, activation: Activation) -> mx.array:
        result: mx.array
        if activation.limit:
            result = swiglu_oai(gate, up, activation.alpha, activation.limit)
        elif activation.beta:
            result = SiTU(activation.beta, activation.linear_beta or None)(up, gate)
        else:
            result = swiglu(gate, up)
        return result

    def router(self, weight: mx.array) -> backend.Router:
        def logits(x: mx.array) -> Array:
            found = np.array(self.times(x.reshape(-1, x.shape[-1]), weight))
            if self._pending:
                self._pending.settle()  # Free after that sync, and the experts need the slots.
            return found

        return logits

    def softmax_top(self, logits: Array, top_k: int, renormalizes: bool) -> tuple[Array, Array]:
        ids = backend.best(logits, top_k)
        chosen = np.take_along_axis(logits, ids, axis=-1)
        weights = np.exp(chosen - chosen[:, :1])
        terms = weights if renormalizes else np.exp(logits - chosen[:, :1])
        return ids, weights / terms.sum(axis=-1, keepdims=True)

    def resident(self, weight: mx.array) -> Callable[[mx.array], mx.array]:
        def in_pieces(x: mx.array) -> mx.array:
            parts = []
            for rows in backend.row_slices(len(weight), len(weight) * PIECE // weight.nbytes):
                parts.append(x @ weight[rows].T)
                mx.eval(parts[-1])
            return mx.concatenate(parts, axis=-1)

        return in_pieces if weight.nbytes > PIECE else lambda x: x @ weight.T

    def make_history(self) -> KVCache:
        return KVCache(mx.zeros)

    def attend_last(
        self, queries: mx.array, keys: mx.array, values: mx.array, scale: float
    ) -> mx.array:
        _, heads, width = queries.shape
        scores = (queries.reshape(len(keys), -1, width) * scale) @ keys.swapaxes(1, 2)
        return (mx.softmax(scores, axis=-1, precise=True) @ values).reshape(1, heads, -1)

    def recurrence(self, delta: backend.KdaWeights) -> MlxRecurrence:
        return MlxRecurrence(delta)

    def latent_attention(self, latent: backend.MlaWeights) -> MlxAttention:
        return MlxAttention(latent, self.times)

    def times(self, x: mx.array, w: mx.array, format: str | None = None) -> mx.array:
        """[..., rows, in] times a matrix [..., out, in] that is in MLX, by default of floats."""
        if (y := self._own_product(x, w, format or _FLOAT_FORMATS[w.dtype])) is not None:
            return y
        self._temporaries += 4 * w.size * (w.dtype != mx.float32)
        return x @ w.astype(mx.float32).swapaxes(-1, -2)

    def _submit(self, result: mx.array, slot: MappedSlot) -> None:
        """Until the result is evaluated, its graph reads the slot."""
        temporaries, self._temporaries = self._temporaries, 0
        if self._pending and slot in self._pending.lent:
            self._pending.add(result, temporaries=temporaries)
        else:
            mx.eval(result)

    def _multiply(self, x: mx.array, weight: Weight, slot: MappedSlot) -> mx.array:
        y = self._PRODUCTS[weight.format](self, x, weight, slot)
        return y if weight.bias is None else y + self._array(weight.bias, slot)

    def _times_floats(self, x: mx.array, weight: Weight, slot: MappedSlot) -> mx.array:
        return self.times(x, self._array(weight.data, slot), weight.format)

    def _times_affine(self, x: mx.array, weight: Weight, slot: MappedSlot) -> mx.array:
        codes, scales = self._array(weight.data, slot), self._array(weight.scales, slot)
        offsets = self._array(weight.offsets, slot)
        return _affine(x, codes, scales, offsets, *weight.grouping(x.shape[-1]))

    def _times_mxfp4(self, x: mx.array, weight: Weight, slot: MappedSlot) -> mx.array:
        codes = self._array(weight.data.view(np.uint32), slot)
        scales = self._array(weight.scales, slot)
        return mx.quantized_matmul(x, codes, scales, group_size=32, bits=4, mode="mxfp4")

    def _times_int8(self, x: mx.array, weight: Weight, slot: MappedSlot) -> mx.array:
        rows, columns = weight.data.shape
        scale = self._array(weight.scales, slot).astype(mx.float32)
        codes = self._array(weight.data, slot)
        if (y := self._own_product(x, codes, weight.format)) is not None:
            return y * scale
        group = next((size for size in (128, 64, 32) if columns % size == 0), None)
        if group is None:
            # MLX has no kernel for such a width, so the unit is converted, as one of floats is.
            return self.times(x, codes, weight.format) * scale
        # MLX's 8-bit codes are unsigned. Flipping a sign bit adds 128, which the bias takes back.
        unsigned = codes.view(mx.uint32) ^ mx.array(0x80808080, mx.uint32)
        self._temporaries += weight.data.nbytes
        scale = mx.contiguous(mx.broadcast_to(scale[:, None], (rows, columns // group)))
        return _affine(x, unsigned, scale, -128 * scale, group, 8)

    _PRODUCTS = dict.fromkeys(FLOAT_FORMATS, _times_floats) | {
        "affine": _times_affine,
        "mxfp4": _times_mxfp4,
        "int8": _times_int8,
    }

    def _array(self, view: Array | None, slot: MappedSlot) -> mx.array:
        assert view is not None
        if self._adopt and slot.wrapped is None:
            slot.wrapped = self._adopt(slot.bytes)
        whole, start = slot.wrapped, view.ctypes.data - slot.bytes.ctypes.data
        if isinstance(whole, dict):  # Copies of the unit's tensors, by where each starts.
            first = start if start in whole else max(each for each in whole if each < start)
            whole, start = whole[first], start - first
        if not isinstance(whole, mx.array):
            self._temporaries += view.nbytes
            return to_mlx(view)
        inside = whole if whole.size == view.nbytes else whole[start : start + view.nbytes]
        return inside.view(_DTYPES[view.dtype.name]).reshape(view.shape)


def _affine(
    x: mx.array, codes: mx.array, scales: mx.array, offsets: mx.array, group: int, bits: int
) -> mx.array:
    # For rows of one group, an H100 gets a tensor-core kernel, which the check at load does not
    # reach, and which needs a header that MLX's wheels lack.
    if group == x.shape[-1] > 32:
        group //= 2
        # Repeating one column gives a broadcast view, which no CUDA kernel takes.
        scales, offsets = (mx.contiguous(mx.repeat(each, 2, 1)) for each in (scales, offsets))
    return mx.quantized_matmul(x, codes, scales, offsets, group_size=group, bits=bits)
