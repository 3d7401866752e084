"""Gives an mlx-lm model its resident weights, and store-backed modules for the rest."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx.utils import tree_flatten

from deltafin.client.blocks.linear import StoredEmbedding, StoredLinear
from deltafin.client.blocks.parameters import check_parameters, mismatch
from deltafin.client.blocks.runtime import Runtime
from deltafin.client.kernels.conversions import on_host
from deltafin.client.kernels.formats import fits, floats_of, weight_in
from deltafin.tiers.catalog.quantized import FP8_CODES, INT4_CODES, MLX_CODES, companions_of

Sources = Callable[[str], list[str]]
"""The checkpoint's matrices that make up the module at a path, one below the other."""
CODES = {mx.uint32: MLX_CODES, mx.uint8: FP8_CODES, mx.int32: INT4_CODES}
"""The checkpoint's names for the types that hold quantized codes."""
_PER_ITEM = {mx.uint8: 1, mx.int32: 8}
"""The weights in an item of FP8's codes, and of INT4's."""


def assemble(model: Any, resident: dict[str, mx.array], runtime: Runtime, sources: Sources) -> None:
    """Empties `resident`. Afterwards only the experts are left for the family to replace."""
    # mlx-lm knows only its own formats: it would leave others' scales behind, or round to BF16.
    for name, array in list(resident.items()):
        if array.dtype in _PER_ITEM and name.endswith(".weight") and array.ndim > 1:
            unpack(resident, name, array.shape[-1] * _PER_ITEM[array.dtype])
    try:
        weights = model.sanitize(dict(resident))
    except (KeyError, ValueError) as error:
        raise mismatch(str(error)) from error
    resident.clear()
    unused = dict(runtime.weights.matrices)
    modules = dict(model.named_modules())
    for path, module in modules.items():
        if not isinstance(module, Linear | Embedding):
            continue
        # A checkpoint that mlx-lm saved has its names, whatever the original's were.
        names = [f"{path}.weight"] if f"{path}.weight" in unused else sources(path)
        if not all(name in unused for name in names):
            continue
        matrices = [unused.pop(name) for name in names]
        rows, columns = module.weight.shape
        if sum(len(each.form.data) for each in matrices) != rows or not all(
            fits(each.form, len(each.form.data), columns) for each in matrices
        ):
            raise mismatch(f"{names[0]} has the wrong shape")
        stored: object
        if isinstance(module, Embedding):
            stored = StoredEmbedding(runtime, matrices[0], columns)
        else:
            bias = _take(weights, {f"{path}.bias": module.bias} if "bias" in module else {})
            stored = StoredLinear(runtime, matrices, bias.get(f"{path}.bias"))
        parent, _, name = path.rpartition(".")
        setattr(modules[parent], name, stored)
    initial: dict[str, mx.array] = dict(tree_flatten(model.parameters()))
    names = [name for name in initial if ".switch_mlp." not in name and ".experts." not in name]
    loaded = _take(weights, {name: initial[name] for name in names})
    if left := [name for name in (*unused, *weights) if not name.endswith("inv_freq")]:
        raise mismatch(f"it has no use for {left[0]}")
    model.load_weights(list(loaded.items()), strict=False)
    model.eval()


def _take(weights: dict[str, mx.array], initial: dict[str, mx.array]) -> dict[str, mx.array]:
    """Moves out the tensors that replace those parameters, and evaluates them."""
    taken = {}
    for name in [name for name in initial if name in weights]:
        unpack(weights, name, initial[name].shape[-1])
        taken[name] = weights.pop(name)
    check_parameters(*({name: a.shape for name, a in each.items()} for each in (taken, initial)))
    for name, array in taken.items():
        if not mx.issubdtype(array.dtype, mx.floating):
            raise mismatch(f"{name} has the wrong type")
        # A vector would be converted at every use, and is small.
        taken[name] = array.astype(mx.float32) if array.ndim == 1 else array
        mx.eval(taken[name])
    return taken


def unpack(weights: dict[str, mx.array], name: str, columns: int) -> None:
    """Makes a small quantized matrix, or a stack of them, float32. Any other tensor stays."""
    if (codes := weights[name]).dtype not in CODES or codes.ndim < 2:
        return
    names = [each for each in companions_of(name, CODES[codes.dtype]) if each in weights]
    arrays = {each: on_host(weights.pop(each)) for each in (name, *names)}
    stack, floats = codes.shape[:-2], np.empty((*codes.shape[:-1], columns), np.float32)
    misshapen = mismatch(f"{name} or its scales have the wrong shape")
    if not names or any(array.shape[: len(stack)] != stack for array in arrays.values()):
        raise misshapen
    for index in np.ndindex(stack):  # One at a time, since a block of rows ends with its matrix.
        own = {each: np.asarray(array[index]) for each, array in arrays.items()}
        weight = weight_in(own, name.removesuffix(".weight"))
        if not fits(weight, len(weight.data), columns):
            raise misshapen
        floats[index] = floats_of(weight, columns)
    weights[name] = mx.array(floats)
