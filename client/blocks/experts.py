"""Checks a layer's routed experts, and hands them to `Runtime.products`."""

from collections.abc import Mapping
from typing import Any

from deltafin.client.arrays import Array
from deltafin.client.blocks.products import ExpertLayer, OwnActivation
from deltafin.client.blocks.runtime import Runtime
from deltafin.client.kernels.backend import Activation, Expert
from deltafin.client.kernels.formats import fits
from deltafin.client.weights.matrices import stand_ins
from deltafin.client.weights.places import Split
from deltafin.tiers.catalog.units import Catalog
from deltafin.tiers.errors import ModelError


def add_experts(
    runtime: Runtime, layer: int, stock: Any, split: Split, activation: Activation | OwnActivation
) -> None:
    """`stock` is the `SwitchGLU` or `SwitchMLP` that they replace."""
    catalog = runtime.weights.store.catalog
    check_experts(catalog, layer, stock, split)
    units, (_, inner, outer) = catalog.expert_ranges[layer], _first(stock).weight.shape
    experts = runtime.weights.places.experts(units, split, outer, inner)
    runtime.local.expert_layers[layer] = ExpertLayer(units.start, experts, activation)


def check_experts(catalog: Catalog, layer: int, stock: Any, split: Split) -> None:
    # The catalog has seen to it that all of a layer's experts are like the first.
    tensors = stand_ins(catalog, catalog.expert_ranges[layer][0])
    try:
        is_usable = _is_usable(split(tensors), stock) and _uses_all(split, tensors)
    except (KeyError, ValueError, TypeError):
        is_usable = False
    if not is_usable:
        found = ", ".join(f"{name} {list(array.shape)}" for name, array in tensors.items())
        raise ModelError(
            f"The experts ({found}) are in an unsupported format, or do not match "
            "config.json: use the original checkpoint."
        )


def _first(stock: Any) -> Any:
    return stock.gate_proj if "gate_proj" in stock else stock.fc1


def _is_usable(expert: Expert, stock: Any) -> bool:
    _, inner, outer = _first(stock).weight.shape
    is_interleaved = "gate_proj" in stock and not expert.up
    expected = [(expert.down, outer, inner), (expert.gate, inner * (1 + is_interleaved), outer)]
    expected += [(expert.up, inner, outer)] if expert.up else []
    has_bias = "bias" in _first(stock)
    return all(fits(*each) and (each[0].bias is not None) == has_bias for each in expected)


def _uses_all(split: Split, tensors: Mapping[str, Array]) -> bool:
    """A tensor that makes no difference would be ignored in silence."""

    def size_without(absent: str | None) -> int:
        try:
            expert = split({name: array for name, array in tensors.items() if name != absent})
        except (KeyError, ValueError, TypeError):
            return 0
        return sum(weight.nbytes for weight in expert if weight)

    return size_without(None) not in map(size_without, tensors)
