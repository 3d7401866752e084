"""A drafter's own weights, which the client holds whole, and the products that use them."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from deltafin.client.arrays import Array
from deltafin.client.kernels.backend import Backend
from deltafin.client.kernels.conversions import on_host
from deltafin.tiers.catalog import safetensors
from deltafin.tiers.errors import ModelError
from deltafin.tiers.folders.folder import Folder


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
    """Stands in for a linear layer or an embedding. As `StoredLinear`, it answers in kind."""

    def __init__(self, backend: Backend, weight: mx.array, bias: mx.array | None = None) -> None:
        self.width = len(weight)
        self._times, self._weight, self._bias = backend.resident(weight), weight, bias

    @staticmethod
    def fused(linears: list["ResidentMatrix"]) -> Callable[[Array], Array]:
        return lambda x: np.concatenate([linear(x) for linear in linears], axis=-1)

    def __call__(self, x: Any) -> Any:
        y = self._times(x)
        if self._bias is None:
            return y
        return y + (on_host(self._bias) if isinstance(x, np.ndarray) else self._bias)

    def look_up(self, ids: mx.array) -> mx.array:
        return self._weight[ids].astype(mx.float32)
