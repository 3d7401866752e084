"""The norms for layers that stay in NumPy."""

from typing import Any

import mlx.core as mx
import numpy as np

from deltafin.client.arrays import Array
from deltafin.client.kernels.backend import Backend, HostKernels
from deltafin.client.kernels.conversions import on_host


class HostNorm:
    def __init__(self, stock: Any, kernels: HostKernels) -> None:
        self.weight = on_host(stock.weight.astype(mx.float32))
        self._epsilon = stock.eps
        self._normalize = kernels.normalize
        self._shape = -1, 1, len(self.weight)

    def __call__(self, x: Array) -> Array:
        out = np.empty(x.shape, np.float32)
        shape = self._shape
        self._normalize(x.reshape(shape), self.weight, self._epsilon, out.reshape(shape))
        return out

    def in_place(self, x: Array) -> None:
        """Of x [rows, heads, width]: by head or over all heads, as wide as the weight is."""
        x = x.reshape(len(x), -1, len(self.weight))
        self._normalize(x, self.weight, self._epsilon, x)


def norm_for(stock: Any, backend: Backend) -> Any:
    """mlx-lm's norm, or one like it in NumPy if the back end works there."""
    return HostNorm(stock, backend.host) if backend.host else stock


def layer_norm_for(stock: Any, backend: Backend) -> Any:
    """As `norm_for`, for a LayerNorm: the RMS norm of what differs from the mean, and a bias."""
    if not backend.host:
        return stock
    norm, bias = HostNorm(stock, backend.host), on_host(stock.bias)
    return lambda x: norm(x - x.mean(axis=-1, keepdims=True)) + bias
