"""Linear layers and embeddings whose matrices stay in the store."""

from collections.abc import Iterator

import mlx.core as mx
import numpy as np

from deltafin.client.blocks.parts import Parts
from deltafin.client.kernels.backend import Rows
from deltafin.client.weights import Matrix


class StoredLinear:
    """Several matrices act as one, where mlx-lm fuses them."""

    def __init__(self, parts: Parts, matrices: list[Matrix], bias: mx.array | None = None) -> None:
        self.bias = bias
        self.width = sum(matrix.tensor.shape[0] for matrix in matrices)
        self._parts = parts
        self._matrices = matrices

    def rows(self) -> Iterator[Rows]:
        return self._parts.weights.rows(self._matrices)

    def __call__(self, x: mx.array) -> mx.array:
        y = self._parts.backend.linear(x, self.rows(), self.width)
        return y if self.bias is None else y + self.bias


class StoredEmbedding:
    def __init__(self, parts: Parts, matrix: Matrix) -> None:
        self.as_linear = StoredLinear(parts, [matrix])
        self._weights = parts.weights
        self._matrix = matrix

    def __call__(self, ids: mx.array) -> mx.array:
        """In float32, which makes every activation after it float32."""
        rows = self._weights.look_up(self._matrix, np.array(ids).reshape(-1))
        return mx.array(rows.reshape(*ids.shape, -1))
