"""A gated feed-forward block whose matrices are in the spine."""

from typing import Any

from deltafin.client.blocks.metered import Block
from deltafin.client.kernels.backend import Activation, Backend


def dense(stock: Any, backend: Backend, activation: Activation) -> Block:
    return lambda x: stock.down_proj(backend.glu(stock.gate_proj(x), stock.up_proj(x), activation))
