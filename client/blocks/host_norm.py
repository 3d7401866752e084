"""An RMS norm on the native kernels, for layers that stay in NumPy."""

from typing import Any

import mlx.core as mx
import numpy as np

from deltafin.client.arrays import Array
from deltafin.client.kernels import _native
from deltafin.client.kernels.native_cores import on_host


class HostNorm:
    def __init__(self, stock: Any) -> None:
        self.weight = on_host(stock.weight.astype(mx.float32))
        self._epsilon = stock.eps

    def __call__(self, x: Array) -> Array:
        """Of x [1, rows, width]."""
        out = np.empty(x.shape, np.float32)
        _native.normalize(x, self.weight, self._epsilon, out)
        return out

    def in_place(self, x: Array) -> None:
        """Of x [rows, heads, width]: by head or over all heads, as wide as the weight is."""
        x = x.reshape(len(x), -1, len(self.weight))
        _native.normalize(x, self.weight, self._epsilon, x)
