"""The weights of K3.1's indexer, under the checkpoint's names."""

from typing import Any

from mlx.nn.layers.base import Module
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.normalization import LayerNorm


class Indexer(Module):
    def __init__(self, args: Any, heads: int, width: int, top_k: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.heads, self.width, self.top_k = heads, width, top_k
        self.wq_b = Linear(args.q_lora_rank, heads * width, bias=False)
        self.wk = Linear(args.hidden_size, width, bias=False)
        self.weights_proj = Linear(args.hidden_size, heads, bias=False)
        self.k_norm = LayerNorm(width, args.rms_norm_eps)
