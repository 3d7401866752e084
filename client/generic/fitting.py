"""Gives a frame its tensors: the resident ones through `sanitize`, and the store for the rest."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.models.activations import swiglu

from deltafin.client.arrays import Array
from deltafin.client.blocks.linear import StoredEmbedding, StoredLinear
from deltafin.client.blocks.parameters import Shape, check_parameters, mismatch
from deltafin.client.blocks.products import OwnActivation
from deltafin.client.blocks.runtime import Runtime
from deltafin.client.families.assembly import CODES, unpack
from deltafin.client.families.splitting import matrix_in, named
from deltafin.client.generic.frame import Frame, FrameLayer
from deltafin.client.generic.graphs import blank
from deltafin.client.generic.runs import PortKind
from deltafin.client.generic.sanitizing import follow, sanitize
from deltafin.client.generic.survey import stored_sources
from deltafin.client.generic.tensors import float_shapes
from deltafin.client.kernels.backend import Activation, Expert
from deltafin.client.kernels.formats import fits, rows_of
from deltafin.client.weights.places import Split
from deltafin.tiers.catalog.layouts.surveyed import ExpertRows, SurveyedLayout
from deltafin.tiers.catalog.units import Tensor

SMALL = 1 << 16
"""A resident matrix of more numbers keeps its type. MLX widens it at each use, as is exact."""


def fit(
    frame: Frame,
    survey: SurveyedLayout | None,
    resident: dict[str, mx.array],
    runtime: Runtime,
    reads: bool,
) -> None:
    """Empties `resident`. Unless it `reads` them, it only checks their names and shapes.

    Without a `survey`, the catalog is a tuned family's.
    """
    matrices = runtime.weights.matrices
    floats = functools.partial(float_shapes, config=frame.config, parameters=frame.shapes)
    small = floats(Tensor(name, CODES.get(a.dtype, ""), a.shape) for name, a in resident.items())
    large = floats(matrix.tensor for matrix in matrices.values())
    shapes = small | large | (_expert_shapes(survey) if survey else {})
    # Some models' `sanitize` tells by the experts' names whether the norms have been shifted.
    found = follow(frame.model, shapes, {f"{port.path}.weight" for port in frame.linears})
    within = tuple(f"{layer.experts.path}." for layer in frame.layers if layer.experts)
    expected = {
        name: s for name, s in frame.shapes.items() if survey or not name.startswith(within)
    }
    check_parameters(found.shapes, expected)
    sources = stored_sources(frame, found, shapes)
    sources = {path: names for path, names in sources.items() if large.keys() >= set(names)}
    if unused := large.keys() - {name for names in sources.values() for name in names}:
        raise mismatch(f"{min(unused)} is not a linear layer's whole matrix")
    for port in frame.linears:
        if port.path not in sources:
            frame.keep_resident(port)
        elif not all(fits(matrices[name].form, *large[name]) for name in sources[port.path]):
            raise mismatch(f"{sources[port.path][0]} or its scales have the wrong shape")
    if not reads:
        return
    blanks = {shape: blank(shape) for shape in set(shapes.values())}
    given = {name: blanks[shape] for name, shape in shapes.items()}
    given |= {name: _as_floats(resident, name, shape) for name, shape in small.items()}
    resident.clear()
    weights = sanitize(frame.model, given)
    del given
    for path in sources:
        del weights[f"{path}.weight"]
    weights = {name: array for name, array in weights.items() if not name.startswith(within)}
    for array in weights.values():
        mx.eval(array)  # One by one, so that what each is made of is freed at once.
    frame.model.load_weights(list(weights.items()), strict=False)
    for port in frame.linears:
        own = [matrices[name] for name in sources[port.path]]
        if port.kind is PortKind.EMBEDDING:
            port.stored = StoredEmbedding(runtime, own[0], port.shape[1])
        else:
            port.stored = StoredLinear(runtime, own, port.module.get("bias"))
        # Code that read it after all would fail, and not compute on random numbers.
        del port.module["weight"]


def _as_floats(resident: dict[str, mx.array], name: str, shape: Shape) -> mx.array:
    unpack(resident, name, shape[-1] if shape else 1)
    array = resident.pop(name)
    # Or a norm's 1 + weight in `sanitize`, and Mamba's exp(A_log), would be rounded to BF16.
    is_factor = name.endswith(".weight") and array.ndim > 1 and math.prod(shape) > SMALL
    is_float = mx.issubdtype(array.dtype, mx.floating)
    return array.astype(mx.float32) if is_float and not is_factor else array


def _expert_shapes(survey: SurveyedLayout) -> dict[str, Shape]:
    """By the checkpoint's own names, which the catalog does not keep."""
    numbers = [""] if survey.is_stacked else [f"{number}." for number in range(survey.experts)]
    stack = (survey.experts,) * survey.is_stacked
    return {
        f"{survey.layer_prefix}{layer}.{survey.expert_prefix}{number}{name}": (*stack, *shape)
        for layer in survey.expert_layers
        for number in numbers
        for name, shape in survey.expert_tensors.items()
    }


def split_for(survey: SurveyedLayout | None) -> Split:
    return functools.partial(_split, survey.expert_matrices) if survey else named


def _split(matrices: tuple[ExpertRows, ...], tensors: Mapping[str, Array]) -> Expert:
    found = []
    for each in matrices:
        whole = matrix_in(tensors, each.tensor.removesuffix(".weight"))
        is_whole = each.rows == len(whole.data)
        found.append(whole if is_whole else rows_of(whole, each.first, each.first + each.rows))
    return Expert(found[0], found[1] if len(found) == 3 else None, found[-1])


def activation_of(layer: FrameLayer) -> Activation | OwnActivation:
    """The back ends' own where it gives the same values, since they then make a whole expert."""
    assert layer.experts
    function, projections = layer.experts.module.activation, layer.projections()
    inner: Any = projections[0][1].weight.shape[1]
    if len(projections) == 3 and not tree_flatten(getattr(function, "parameters", dict)()):
        powers = 4.0 ** np.arange(-3, 9)
        gate, up = (mx.array(a, mx.float32) for a in np.meshgrid(*[[*powers, *-powers]] * 2))
        if mx.allclose(function(up, gate), swiglu(gate, up), rtol=1e-6, atol=1e-30):
            return Activation()
    return OwnActivation(function, inner)
