"""A drafter's own weights, which the client holds whole, and the products that use them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from deltafin.client.arrays import MappedSlot
from deltafin.client.kernels.backend import Backend, Rows, Weight, row_slices, to_numpy
from deltafin.client.kernels.kv_cache import KVCache
from deltafin.tiers.catalog import safetensors
from deltafin.tiers.errors import ModelError
from deltafin.tiers.folders.folder import Folder
from deltafin.tiers.sizes import MIB

PIECE = 32 * MIB
"""Of a matrix, which MLX converts to float32 before it multiplies."""


def load_tensors(folder: Path, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, mx.array]:
    """The tensors of those names, with vectors in float32. No others are read."""
    checkpoint = Folder(folder)
    tensors: dict[str, mx.array] = {}
    for shard in safetensors.list_shards(checkpoint, shapes.__contains__):
        safetensors.read_header(checkpoint, shard, 0)  # MLX would not say what is wrong with it.
        loaded: Any = mx.load(str(folder / shard), format="safetensors")
        tensors |= loaded
    for name, shape in shapes.items():
        tensor = tensors.get(name)
        if tensor is None or tensor.shape != shape or not mx.issubdtype(tensor.dtype, mx.floating):
            why = f"it lacks {name}" if tensor is None else f"{name} has the wrong shape or type"
            raise ModelError(f"{folder} does not match its config.json ({why}): download it again.")
        tensors[name] = tensor.astype(mx.float32) if tensor.ndim == 1 else tensor
        mx.eval(tensors[name])  # One by one, so that Ctrl-C is heard.
    return {name: tensors[name] for name in shapes}


class ResidentMatrix:
    """Stands in for a linear layer or an embedding, with float32 activations."""

    def __init__(self, backend: Backend, weight: mx.array, bias: mx.array | None = None) -> None:
        self._backend, self._weight, self._bias = backend, weight, bias
        self._rows: list[Rows] = []
        if backend.name == "native":
            data = to_numpy(weight)
            self._rows = [Rows(0, Weight(data), MappedSlot(data))]

    def __call__(self, x: mx.array) -> mx.array:
        y = self._backend.linear(x, self._rows, len(self._weight)) if self._rows else self._mlx(x)
        return y if self._bias is None else y + self._bias

    def look_up(self, ids: mx.array) -> mx.array:
        return self._weight[ids].astype(mx.float32)

    def _mlx(self, x: mx.array) -> mx.array:
        # Not the back end's `linear`, which would copy the weights, since they are in no slot.
        weight, parts = self._weight, []
        if weight.nbytes <= PIECE:
            return x @ weight.T
        for rows in row_slices(len(weight), len(weight) * PIECE // weight.nbytes):
            parts.append(x @ weight[rows].T)
            mx.eval(parts[-1])
        return mx.concatenate(parts, axis=-1)


def new_history(backend: Backend) -> KVCache:
    return KVCache() if backend.name == "native" else KVCache(mx.zeros)


def extend(backend: Backend, history: KVCache, *arrays: mx.array) -> list[Any]:
    """`KVCache.extend`, wherever the back end keeps its histories."""
    if backend.name == "native":
        return history.extend(*map(np.asarray, arrays))
    return history.extend(*arrays)


def attend(backend: Backend, queries: mx.array, keys: Any, values: Any, scale: float) -> mx.array:
    """Causal attention of queries [rows, heads, width] to what `extend` gave."""
    if backend.name == "native":
        from deltafin.client.kernels import native_cores  # The native kernels may be missing.

        return mx.array(native_cores.attend(native_cores.on_host(queries), keys, values, scale))
    rows, heads, width = queries.shape
    if rows == 1:
        scores = (queries.reshape(len(keys), -1, width) * scale) @ keys.swapaxes(1, 2)
        mixed: mx.array = mx.softmax(scores, axis=-1, precise=True) @ values
        return mixed.reshape(1, heads, -1)
    mixed = mx.fast.scaled_dot_product_attention(
        queries.swapaxes(0, 1)[None], keys[None], values[None], scale=scale, mask="causal"
    )
    return mixed[0].swapaxes(0, 1)
