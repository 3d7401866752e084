"""Linear layers and embeddings whose matrices stay in the store."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import mlx.core as mx
import numpy as np

from deltafin.client.blocks.runtime import Runtime
from deltafin.client.weights.matrices import Matrix
from deltafin.client.weights.spine import Stack


class StoredLinear:
    """Several matrices act as one. It answers in the kind of array that it is given."""

    def __init__(
        self, runtime: Runtime, matrices: list[Matrix], bias: mx.array | None = None
    ) -> None:
        self.bias = bias
        self.width = sum(matrix.tensor.shape[0] for matrix in matrices)
        self._runtime = runtime
        self._stack = Stack(matrices)
        self._host_bias = None if bias is None else np.array(bias.astype(mx.float32))

    @staticmethod
    def fused(linears: list["StoredLinear"]) -> "StoredLinear":
        """One that gives their outputs side by side."""
        bias = None
        if any(each.bias is not None for each in linears):
            biases = [mx.zeros(each.width) if each.bias is None else each.bias for each in linears]
            bias = mx.concatenate(biases)
        matrices = [matrix for each in linears for matrix in each._stack.matrices]
        return StoredLinear(linears[0]._runtime, matrices, bias)

    def __call__(self, x: Any) -> Any:
        y = self._runtime.products.linear(x, self._stack, self.width)
        if self.bias is None:
            return y
        return y + (self._host_bias if isinstance(x, np.ndarray) else self.bias)


def side_by_side(*linears: StoredLinear) -> Callable[[Any], list[Any]]:
    """Gives each one's output for the same input, from one product."""
    fused, ends = StoredLinear.fused(list(linears)), [*accumulate(each.width for each in linears)]
    columns = [(..., slice(start, end)) for start, end in pairwise([0, *ends])]

    def call(x: Any) -> Any:
        y = fused(x)
        return mx.split(y, ends[:-1], -1) if isinstance(y, mx.array) else [y[c] for c in columns]

    return call if len(linears) > 1 else lambda x: [fused(x)]


class StoredEmbedding:
    def __init__(self, runtime: Runtime, matrix: Matrix, width: int) -> None:
        self.as_linear = StoredLinear(runtime, [matrix])
        self._runtime = runtime
        self._matrix = matrix
        self._width = width

    def __call__(self, ids: mx.array) -> mx.array:
        """In float32, which makes every activation after it float32."""
        rows = self._runtime.products.look_up(self._matrix, self._width, np.array(ids).reshape(-1))
        return mx.array(rows.reshape(*ids.shape, -1))
