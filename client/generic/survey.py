"""Works out a checkpoint's layout from mlx-lm's model and the headers."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from deltafin.client.blocks.parameters import Shape, check_parameters
from deltafin.client.generic.frame import Frame, FrameLayer
from deltafin.client.generic.refusals import NeedsConversionError, UnsupportedError
from deltafin.client.generic.sanitizing import RowRun, Sanitized, follow, take, whole_matrices
from deltafin.client.generic.tensors import float_shapes
from deltafin.tiers.catalog.layouts.surveyed import VERSION, ExpertRows, SurveyedLayout
from deltafin.tiers.catalog.units import Tensor

_NUMBERED = re.compile(r"(.*?\.)(\d+)\.(.+)")
_ROWS = "mlx-lm transposes or changes {} as it loads them"


def survey(config: dict[str, Any], tensors: Iterable[Tensor]) -> SurveyedLayout:
    frame = Frame(config)
    layers, every = len(frame.layers), float_shapes(tensors, config, frame.shapes)
    first = next(layer for layer in frame.layers if layer.experts)
    # Layers beyond the config's predict further tokens, and not every `sanitize` drops them.
    places = {name: _NUMBERED.fullmatch(name) for name in every}
    layer_prefix = _layer_prefix(every)
    shapes = {
        name: every[name]
        for name, place in places.items()
        if not (place and place[1] == layer_prefix and int(place[2]) >= layers)
    }
    found = follow(frame.model, shapes)
    check_parameters(found.shapes, frame.shapes)
    sources = stored_sources(frame, found, shapes)
    ends = [sources.get(port.path, []) for port in (frame.embedding, frame.head)]
    if any(len(names) != 1 for names in ends):
        raise UnsupportedError(_ROWS.format("the weights of its head or its embedding"))
    mixtures = [layer for layer in frame.layers if layer.experts]
    described = [_experts(layer, found, shapes, layer_prefix) for layer in mixtures]
    if any(each != described[0] for each in described):
        raise UnsupportedError("its layers differ in the number, size or names of their experts")
    return SurveyedLayout(
        version=VERSION,
        layers=layers,
        expert_layers=tuple(layer.number for layer in mixtures),
        top_k=first.top_k,
        matrices=_in_order(frame, sources, layer_prefix),
        embedding=ends[0][0],
        head=ends[1][0],
        skipped=_prefixes(shapes.keys() - found.used, found.used),
        layer_prefix=layer_prefix,
        **described[0],
    )


def _layer_prefix(shapes: Mapping[str, Shape]) -> str:
    """That of the most parameters. A tower or a predicting layer may have more tensors."""
    sizes = Counter[str]()
    for name, shape in shapes.items():
        if place := _NUMBERED.fullmatch(name):
            sizes[place[1]] += math.prod(shape)
    return max(sizes, key=sizes.__getitem__, default="")


def stored_sources(
    frame: Frame, found: Sanitized, shapes: Mapping[str, Shape]
) -> dict[str, list[str]]:
    """By module, the whole matrices that it consists of. The others must be resident."""
    uses = Counter(run.tensor for runs in found.rows.values() for run in runs or ())
    by_path = {
        port.path: whole_matrices(found.rows.get(f"{port.path}.weight"), shapes)
        for port in frame.linears
    }
    return {
        path: names
        for path, names in by_path.items()
        if names and all(uses[name] == 1 for name in names)
    }


def _experts(
    layer: FrameLayer, found: Sanitized, shapes: Mapping[str, Shape], layer_prefix: str
) -> dict[str, Any]:
    """The fields of a `SurveyedLayout` that tell of experts."""
    start, parameters = f"{layer_prefix}{layer.number}.", dict[str, list[RowRun]]()
    for path, module in layer.projections():
        count, rows, _ = module.weight.shape
        ranges = [(number * rows, rows) for number in range(count)]
        parts = take(each, ranges) if (each := found.rows[f"{path}.weight"]) else [[]]
        if any(len(own) != 1 or not own[0].tensor.startswith(start) for own in parts):
            raise NeedsConversionError(_ROWS.format("its experts"))
        parameters[path] = [own[0] for own in parts]
    is_stacked = all(len(shapes[runs[0].tensor]) == 3 for runs in parameters.values())
    names = [run.tensor for runs in parameters.values() for run in runs]
    head = max(set(_starts(min(names))) & set(_starts(max(names))), key=len)
    tensors, matrices = {}, []
    for (path, runs), (_, module) in zip(parameters.items(), layer.projections(), strict=True):
        tensor, first, rows = runs[0]
        name, shape = tensor.removeprefix(head if is_stacked else f"{head}0."), shapes[tensor][-2:]
        for number, run in enumerate(runs):
            stacked = tensor, first + number * shape[0], rows
            if run != (stacked if is_stacked else (f"{head}{number}.{name}", first, rows)):
                raise NeedsConversionError(f"the tensors of {path} are not in the experts' order")
        if is_stacked and shapes[tensor][0] != count:
            raise UnsupportedError("its shared expert is stacked with the routed ones")
        tensors[name] = shape
        if "bias" in module:
            tensors[f"{name.removesuffix('.weight')}.bias"] = shape[:1]
        matrices.append(ExpertRows(name, first, rows))
    return {
        "experts": count,
        "expert_prefix": head.removeprefix(start),
        "is_stacked": is_stacked,
        "expert_tensors": tensors,
        "expert_matrices": tuple(matrices),
    }


def _in_order(frame: Frame, sources: dict[str, list[str]], layer_prefix: str) -> tuple[str, ...]:
    """One order of names within a layer, which agrees with each layer's order of use."""
    order: list[str] = []
    for layer in frame.layers:
        start, place = f"{layer_prefix}{layer.number}.", len(order)
        names = [name for port in layer.linears for name in sources.get(port.path, ())]
        for rest in reversed(
            [name.removeprefix(start) for name in names if name.startswith(start)]
        ):
            if rest in order:
                place = order.index(rest)
            else:
                order.insert(place, rest)
    return tuple(order)


def _prefixes(dropped: Iterable[str], used: Iterable[str]) -> tuple[str, ...]:
    """The shortest that cover all of the first names, with their scales, and none of the others."""
    taken = {start for name in used for start in _starts(name)}
    return tuple(sorted({next((s for s in _starts(n) if s not in taken), n) for n in dropped}))


def _starts(name: str) -> list[str]:
    return [name[: dot.end()] for dot in re.finditer(r"\.", name)]
