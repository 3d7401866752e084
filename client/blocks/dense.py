"""A gated feed-forward block whose matrices are in the spine."""

from typing import Any

from deltafin.client.blocks.layer import Dense
from deltafin.client.kernels.backend import Activation, Backend


def dense(stock: Any, backend: Backend, activation: Activation) -> Dense:
    return lambda x: stock.down_proj(backend.glu(stock.gate_proj(x), stock.up_proj(x), activation))
