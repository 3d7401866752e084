"""Finds an expert's three matrices under the names that most checkpoints give them."""

from collections.abc import Mapping

from deltafin.client.arrays import Array
from deltafin.client.kernels.backend import Expert
from deltafin.client.kernels.formats import Weight, float_weight, rows_of, weight_in
from deltafin.tiers.catalog.layouts.layout import GLU

# The gate's rows above the up projection's, and then down: in Granite, and in transformers 5.
_FUSED = {"input_linear": "output_linear", "gate_up_proj": "down_proj"}


def named(tensors: Mapping[str, Array]) -> Expert:
    for first, second in _FUSED.items():
        if any(name.startswith(first) for name in tensors):
            both = matrix_in(tensors, first)
            half, rows = len(both.data) // 2, len(both.data)
            gating, raising = rows_of(both, 0, half), rows_of(both, half, rows)
            return Expert(gating, raising, matrix_in(tensors, second))
    is_numbered = next(iter(tensors)).startswith(("w1.", "w2.", "w3."))
    gate, up, down = ("w1", "w3", "w2") if is_numbered else GLU
    return Expert(weight_in(tensors, gate), weight_in(tensors, up), weight_in(tensors, down))


def matrix_in(tensors: Mapping[str, Array], name: str) -> Weight:
    """transformers gives fused experts no `.weight`."""
    is_bare = name in tensors and f"{name}_scale_inv" not in tensors
    return float_weight(tensors[name]) if is_bare else weight_in(tensors, name)
