"""Finds an expert's three matrices under the names that most checkpoints give them."""

from collections.abc import Mapping

from deltafin.client.arrays import Array
from deltafin.client.kernels.backend import Expert
from deltafin.client.kernels.formats import float_weight, weight_in
from deltafin.tiers.catalog.layouts.layout import GLU

# The gate's rows above the up projection's, and then down: in Granite, and in transformers 5.
_FUSED = {"input_linear.weight": "output_linear.weight", "gate_up_proj": "down_proj"}


def named(tensors: Mapping[str, Array]) -> Expert:
    for first, second in _FUSED.items():
        if (both := tensors.get(first)) is not None:
            half = len(both) // 2
            return Expert(*map(float_weight, (both[:half], both[half:], tensors[second])))
    is_numbered = next(iter(tensors)).startswith(("w1.", "w2.", "w3."))
    gate, up, down = ("w1", "w3", "w2") if is_numbered else GLU
    return Expert(weight_in(tensors, gate), weight_in(tensors, up), weight_in(tensors, down))
