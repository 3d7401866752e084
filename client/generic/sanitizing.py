"""Follows the rows of a checkpoint's matrices through mlx-lm's `sanitize`, without reading any."""

import bisect
import math
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.models.switch_layers import SwitchLinear

from deltafin.client.blocks.parameters import Shape, mismatch
from deltafin.client.generic.graphs import Operation, blank, graph_of
from deltafin.client.generic.refusals import FAULTS

_RESHAPES = {"AsType", "Copy", "ExpandDims", "Flatten", "Reshape", "Squeeze", "Unflatten"}


class RowRun(NamedTuple):
    """Rows that follow each other in a tensor, whose axes but the last count as one."""

    tensor: str
    first: int
    rows: int


class Sanitized(NamedTuple):
    shapes: dict[str, Shape]
    """Of all that `sanitize` gives."""
    rows: dict[str, list[RowRun] | None]
    """Of those that were followed. None where it does more to them than move whole rows."""
    used: set[str]
    """The tensors that those are made of."""


def sanitize(model: Any, weights: dict[str, mx.array]) -> dict[str, mx.array]:
    try:
        found = model.sanitize(weights) if hasattr(model, "sanitize") else weights
    except KeyError as error:
        raise mismatch(f"it lacks {error.args[0]}") from error
    except FAULTS as error:
        raise mismatch(f"{error!s:.200}") from error
    found = {name: array for name, array in found.items() if not name.endswith("inv_freq")}
    for path, module in model.named_modules():
        if isinstance(module, SwitchLinear) and f"{path}.weight" not in found:
            # Where mlx-lm knows only fused experts, FP8 and transformers have them one by one.
            block, _, matrix = path.rsplit(".", 2)
            names = [f"{block}.experts.{n}.{matrix}.weight" for n in range(module.num_experts)]
            if all(name in found for name in names):
                found[f"{path}.weight"] = mx.stack([found.pop(name) for name in names])
    return found


def follow(
    model: Any, tensors: Mapping[str, Shape], followed: Collection[str] | None = None
) -> Sanitized:
    """`followed` are the parameters whose rows are wanted, by default all."""
    shapes: dict[str, Shape] = {}
    names: list[str] = []

    def run(*arrays: mx.array) -> list[mx.array]:
        found = sanitize(model, dict(zip(tensors, arrays, strict=True)))
        shapes.update({name: array.shape for name, array in found.items()})
        names.extend(name for name in found if followed is None or name in followed)
        return [found[name] for name in names]

    blanks = {shape: blank(shape) for shape in set(tensors.values())}
    graph = graph_of(run, [blanks[shape] for shape in tensors.values()])
    inputs = {value[0]: name for value, name in zip(graph.inputs, tensors, strict=True)}
    known: dict[str, list[RowRun] | None] = {
        key: [RowRun(name, 0, math.prod(tensors[name][:-1]))] for key, name in inputs.items()
    }
    for operation in graph.operations:
        given = [known.get(value[0]) for value in operation.inputs]
        if given and None not in given:
            outputs = (value[0] for value in operation.outputs)
            known.update(zip(outputs, _moved(operation, given), strict=False))
    read = [*graph.outputs, *(value for each in graph.operations for value in each.inputs)]
    rows = {name: known.get(value[0]) for name, value in zip(names, graph.outputs, strict=True)}
    return Sanitized(shapes, rows, {inputs[key] for key, _, _ in read if key in inputs})


def _moved(operation: Operation, given: list[Any]) -> list[list[RowRun]]:
    """Each output's rows, or nothing if the operation does more than move them."""
    name, inputs, outputs, arguments = operation
    shape = inputs[0][1]
    if len(shape) < 2 or any(value[1][-1:] != shape[-1:] for value in (*inputs, *outputs)):
        return []
    if name in _RESHAPES:
        return [given[0]]
    if name == "Concatenate":
        outer = math.prod(shape[: arguments[0]])
        sizes = [math.prod(value[1][:-1]) // outer for value in inputs]
        blocks = [
            take(runs, [(block * size, size) for block in range(outer)])
            for runs, size in zip(given, sizes, strict=True)
        ]
        return [[run for block in zip(*blocks, strict=True) for runs in block for run in runs]]
    if name == "Split":
        cuts, axis = arguments
        return [_sliced(given[0], shape, axis, *ends) for ends in pairwise([0, *cuts, shape[axis]])]
    if name == "Slice" and set(arguments[2]) == {1}:
        runs, sizes = given[0], list(shape)
        for axis, (start, size) in enumerate(zip(arguments[0], outputs[0][1], strict=True)):
            if size != sizes[axis]:
                runs, sizes[axis] = _sliced(runs, sizes, axis, start, start + size), size
        return [runs]
    return []


def _sliced(
    runs: list[RowRun], shape: Sequence[int], axis: int, start: int, stop: int
) -> list[RowRun]:
    inner = math.prod(shape[axis + 1 : -1])
    firsts = ((block * shape[axis] + start) * inner for block in range(math.prod(shape[:axis])))
    parts = take(runs, [(first, (stop - start) * inner) for first in firsts])
    return [run for part in parts for run in part]


def take(runs: list[RowRun], ranges: list[tuple[int, int]]) -> list[list[RowRun]]:
    """For each first row and count among those of `runs`, where they come from."""
    starts, found = list(accumulate((run.rows for run in runs), initial=0)), []
    for first, count in ranges:
        part, index = [], bisect.bisect_right(starts, first) - 1
        while count:
            run, skipped = runs[index], first - starts[index]
            rows = min(count, run.rows - skipped)
            part.append(RowRun(run.tensor, run.first + skipped, rows))
            first, count, index = first + rows, count - rows, index + 1
        found.append(part)
    return found


def whole_matrices(runs: list[RowRun] | None, tensors: Mapping[str, Shape]) -> list[str]:
    """Their names, if the rows are those of whole matrices, one below the other."""
    is_whole = all(tensors[run.tensor][:-1] == (run.rows,) for run in runs or ())
    return [run.tensor for run in runs] if runs and is_whole else []
