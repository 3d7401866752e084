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
        is_usable = _is_usable(split(tensors), stock, tensors)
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


def _is_usable(expert: Expert, stock: Any, tensors: Mapping[str, Array]) -> bool:
    _, inner, outer = _first(stock).weight.shape
    is_interleaved = "gate_proj" in stock and not expert.up
    expected = [(expert.down, outer, inner), (expert.gate, inner * (1 + is_interleaved), outer)]
    expected += [(expert.up, inner, outer)] if expert.up else []
    weights = [weight for weight, _, _ in expected]
    return (
        all(fits(*each) for each in expected)
        and all((weight.bias is not None) == ("bias" in _first(stock)) for weight in weights)
        # A tensor that is left over would be ignored in silence.
        and sum(weight.nbytes for weight in weights) == sum(a.nbytes for a in tensors.values())
    )
