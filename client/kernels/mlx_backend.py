"""The MLX back end: for Metal and CUDA, and on the CPU the reference."""

from collections.abc import Callable, Iterable

import mlx.core as mx
import numpy as np
from mlx_lm.models.activations import swiglu, swiglu_oai
from mlx_lm.models.kimi_k3 import SiTU

from deltafin.client.kernels.backend import (
    Activation,
    Delta,
    Job,
    Latent,
    Router,
    Rows,
    Weight,
    to_mlx,
)
from deltafin.client.kernels.mlx_cores import MlxAttention, MlxRecurrence
from deltafin.client.leases import Array, Slot
from deltafin.tiers.sizes import MIB

BYTES_PER_SYNC = 24 * MIB
"""Of experts: few syncs for small ones, and a bound on their copies and conversions."""

_DTYPES = {"uint16": mx.bfloat16, "float16": mx.float16, "float32": mx.float32}
_DTYPES |= {"uint8": mx.uint8, "uint32": mx.uint32, "int8": mx.int8}


class MlxBackend:
    name = "mlx"

    def __init__(
        self,
        device: mx.Device,
        description: str,
        adopt: Callable[[Array], mx.array | None] | None = None,
    ) -> None:
        """`adopt` wraps a whole slot in place. Where it is or gives None, weights are copied."""
        self.device = device
        self.description = description
        # On the CPU a longer pass is no faster, and Ctrl-C would have to wait for it.
        self.most_rows = 4096 if device == mx.gpu else 64
        self._adopt = adopt

    def linear(self, x: mx.array, pieces: Iterable[Rows], width: int) -> mx.array:
        parts = []
        for _, weight, slot in pieces:
            parts.append(self._multiply(x, weight, slot))
            # Released only after eval: until then the graph still reads this slot.
            mx.eval(parts[-1])
        return parts[0] if len(parts) == 1 else mx.concatenate(parts, axis=-1)

    def experts(
        self, x: mx.array, batches: Iterable[list[Job]], weights: Array, activation: Activation
    ) -> mx.array:
        rows, top_k = weights.shape
        flat = x.reshape(rows, -1)
        outputs, positions, evaluated = [], [], 0
        for jobs in batches:
            unevaluated = 0
            for (gate, up, down), where, slot in jobs:
                own = flat if rows == 1 else flat[mx.array((where // top_k).astype(np.uint32))]
                gated = self._multiply(own, gate, slot)
                if up is None:
                    gated, raised = gated[..., ::2], gated[..., 1::2]
                else:
                    raised = self._multiply(own, up, slot)
                outputs.append(self._multiply(self.glu(gated, raised, activation), down, slot))
                positions.append(where)
                unevaluated += 3 * down.data.nbytes
                if unevaluated > BYTES_PER_SYNC or where is jobs[-1].positions:
                    mx.eval(outputs[evaluated:])
                    evaluated, unevaluated = len(outputs), 0
        order = mx.array(np.argsort(np.concatenate(positions)).astype(np.uint32))
        y = mx.concatenate(outputs)[order].reshape(rows, top_k, -1)
        mixed = (y * mx.array(weights)[..., None]).sum(axis=1).reshape(*x.shape[:-1], -1)
        mx.eval(mixed)
        return mixed

    def mix(self, outputs: Array | mx.array, weights: Array) -> mx.array:
        """Experts' outputs [rows, top_k, width], summed by `weights` [rows, top_k]."""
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

    def router(self, weight: mx.array) -> Router:
        return lambda x: np.array(x.reshape(-1, x.shape[-1]) @ weight.T)

    def recurrence(self, delta: Delta) -> MlxRecurrence:
        return MlxRecurrence(delta)

    def latent_attention(self, latent: Latent) -> MlxAttention:
        return MlxAttention(latent)

    def _multiply(self, x: mx.array, weight: Weight, slot: Slot) -> mx.array:
        y = self._product(x, weight, slot)
        return y if weight.bias is None else y + self._array(weight.bias, slot)

    def _product(self, x: mx.array, weight: Weight, slot: Slot) -> mx.array:
        if weight.scales is None:
            # MLX converts the matrix to float32 first, a temporary of one unit.
            return x @ self._array(weight.data, slot).T
        if weight.data.dtype == np.int8:
            return self._multiply_int8(x, weight.data, weight.scales, slot)
        if weight.offsets is not None:
            group, bits = weight.grouping(x.shape[-1])
            codes, scales = self._array(weight.data, slot), self._array(weight.scales, slot)
            offsets = self._array(weight.offsets, slot)
            return mx.quantized_matmul(x, codes, scales, offsets, group_size=group, bits=bits)
        return mx.quantized_matmul(
            x,
            self._array(weight.data.view(np.uint32), slot),
            self._array(weight.scales, slot),
            transpose=True,
            group_size=32,
            bits=4,
            mode="mxfp4",
        )

    def _multiply_int8(self, x: mx.array, data: Array, scales: Array, slot: Slot) -> mx.array:
        rows, columns = data.shape
        scale = self._array(scales, slot).astype(mx.float32)
        group = next((size for size in (128, 64, 32) if columns % size == 0), None)
        if group is None:
            # MLX has no kernel for such a width, so the unit is converted, as one of floats is.
            return (x @ self._array(data, slot).T) * scale
        # MLX's 8-bit codes are unsigned. Flipping a sign bit adds 128, which the bias takes back.
        unsigned = self._array(data.view(np.uint32), slot) ^ mx.array(0x80808080, mx.uint32)
        scale = mx.contiguous(mx.broadcast_to(scale[:, None], (rows, columns // group)))
        return mx.quantized_matmul(
            x, unsigned, scale, -128 * scale, transpose=True, group_size=group, bits=8
        )

    def _array(self, view: Array, slot: Slot) -> mx.array:
        if self._adopt and slot.wrapped is None:
            slot.wrapped = self._adopt(slot.bytes)
        if slot.wrapped is None:
            return to_mlx(view)
        start = view.ctypes.data - slot.bytes.ctypes.data
        inside: mx.array = slot.wrapped[start : start + view.nbytes]
        return inside.view(_DTYPES[view.dtype.name]).reshape(view.shape)
