"""From a router's logits to the best experts and their softmax weights."""

from collections.abc import Callable

import numpy as np

from deltafin.client.arrays import Array
from deltafin.client.blocks.experts import best


def softmax_top(
    top_k: int, renormalizes: bool, backend: str
) -> Callable[[Array], tuple[Array, Array]]:
    """The softmax is over the chosen experts if it `renormalizes`, and else over all."""

    def in_numpy(logits: Array) -> tuple[Array, Array]:
        ids = best(logits, top_k)
        chosen = np.take_along_axis(logits, ids, axis=-1)
        weights = np.exp(chosen - chosen[:, :1])
        shares = weights if renormalizes else np.exp(logits - chosen[:, :1])
        return ids, weights / shares.sum(axis=-1, keepdims=True)

    if backend != "native":
        return in_numpy
    # Imported here, since the native kernels may be missing.
    from deltafin.client.kernels import _native

    def in_one_call(logits: Array) -> tuple[Array, Array]:
        shape = len(logits), top_k
        ids, weights = np.empty(shape, np.int64), np.empty(shape, np.float32)
        _native.softmax_top(logits, renormalizes, ids, weights)
        return ids, weights

    return in_one_call
