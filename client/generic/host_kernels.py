"""Gives mlx-lm's norms, rotations, causal attention and routers to the native kernels.

On the CPU, MLX makes a dozen operations of a norm, and multiplies slowly and on one core.
"""

import sys
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.normalization import RMSNorm
from mlx_lm.models.base import scaled_dot_product_attention

from deltafin.client.blocks.norms import HostNorm
from deltafin.client.blocks.rotary_attention import is_known_rope, rotation
from deltafin.client.generic.frame import Frame
from deltafin.client.kernels.backend import Backend, HostKernels
from deltafin.client.kernels.conversions import on_host

_ROPE_FILES = ("mlx.nn.layers.positional_encoding", "mlx_lm.models.rope_utils")
"""A model's own class of the same name may do something else."""


class _Norm:
    def __init__(self, stock: Any, kernels: HostKernels) -> None:
        self.weight, self.eps, self._norm = stock.weight, stock.eps, HostNorm(stock, kernels)

    def __call__(self, x: mx.array) -> mx.array:
        return mx.array(self._norm(on_host(x)))


class _Rotation:
    def __init__(self, stock: Any, kernels: HostKernels) -> None:
        self._stock, self._rotate = stock, rotation(stock, kernels)

    def __call__(self, x: mx.array, offset: int = 0) -> Any:
        if x.ndim != 4 or x.shape[-1] != self._stock.dims:
            return self._stock(x, offset=offset)
        by_row = np.array(np.asarray(x)[0].swapaxes(0, 1), order="C")
        self._rotate(by_row, offset)
        return mx.array(by_row.swapaxes(0, 1)[None])


class _Linear:
    def __init__(self, stock: Any, backend: Backend) -> None:
        self.weight, self.bias = stock.weight, stock.get("bias")
        self._times = backend.resident(stock.weight)

    def __call__(self, x: mx.array) -> Any:
        return self._times(x) if self.bias is None else self._times(x) + self.bias


def _attention(
    queries: Any, keys: Any, values: Any, cache: Any, scale: float, mask: Any, sinks: Any = None
) -> Any:
    """Every model of a file calls this one, so it is mlx-lm's own for any cache but ours."""
    kernels: HostKernels | None = getattr(cache, "host_kernels", None)
    is_causal = queries.shape[2] == 1 if mask is None else isinstance(mask, str)
    if not (kernels and is_causal and keys is cache.keys and values is cache.values):
        return scaled_dot_product_attention(queries, keys, values, cache, scale, mask, sinks)
    mx.eval(queries, keys, values)
    q, k, v = (np.asarray(each)[0] for each in (queries, keys, values))
    sinks = None if sinks is None else on_host(sinks.astype(mx.float32))
    mixed = kernels.attend(on_host(q.swapaxes(0, 1)), k, v, scale, None, sinks)
    return mx.array(mixed.swapaxes(0, 1)[None])


def use_host_kernels(frame: Frame, backend: Backend) -> None:
    if not (kernels := backend.host):
        return
    for layer in frame.layers:
        layer.cache.host_kernels, whole = kernels, layer.port.module
        for name, module in list(whole.items()):
            if type(module) is RMSNorm:
                setattr(whole, name, _Norm(module, kernels))
        for parent in whole.modules():
            names = vars(sys.modules[type(parent).__module__])
            if names.get("scaled_dot_product_attention") is scaled_dot_product_attention:
                names["scaled_dot_product_attention"] = _attention
            for name, module in list(parent.items()):
                if type(module).__module__ in _ROPE_FILES and is_known_rope(module):
                    setattr(parent, name, _Rotation(module, kernels))
        for parent in layer.block.module.modules() if layer.block else ():
            for name, module in list(parent.items()):
                if type(module) is Linear:
                    setattr(parent, name, _Linear(module, backend))
