"""Gives mlx-lm's norms and rotations to the native kernels.

On the CPU, MLX makes each of a dozen operations or more, which is half of a small layer's time.
"""

from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.normalization import RMSNorm

from deltafin.client.blocks.norms import HostNorm
from deltafin.client.blocks.rotary_attention import is_known_rope, rotation
from deltafin.client.generic.frame import Frame
from deltafin.client.kernels.backend import HostKernels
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


def use_host_kernels(frame: Frame, kernels: HostKernels) -> None:
    for layer in (each.port.module for each in frame.layers):
        for name, module in list(layer.items()):
            if type(module) is RMSNorm:
                setattr(layer, name, _Norm(module, kernels))
        for parent in layer.modules():
            for name, module in list(parent.items()):
                if type(module).__module__ in _ROPE_FILES and is_known_rope(module):
                    setattr(parent, name, _Rotation(module, kernels))
