"""Finds an expert's three matrices under the names that most checkpoints give them."""

from collections.abc import Mapping

from deltafin.client.kernels.backend import Expert
from deltafin.client.leases import Array
from deltafin.client.stored import weight_in
from deltafin.tiers.layouts.layout import GLU


def named(tensors: Mapping[str, Array]) -> Expert:
    is_numbered = any(name.startswith("w1.") for name in tensors)
    gate, up, down = ("w1", "w3", "w2") if is_numbered else GLU
    return Expert(weight_in(tensors, gate), weight_in(tensors, up), weight_in(tensors, down))
