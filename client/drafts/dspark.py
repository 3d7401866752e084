"""DSpark, K3's own drafter: it reads K3's hidden states, and drafts a block of tokens at once.

This follows a description of the model. No run with its real weights has confirmed it.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import mlx.core as mx
import msgspec
import numpy as np
from mlx_lm.models.rope_utils import initialize_rope

from deltafin.client.drafts.drafter import DraftToken
from deltafin.client.drafts.resident import ResidentMatrix, load_tensors
from deltafin.client.drafts.small_model import likeliest
from deltafin.client.engine.engine import Engine
from deltafin.client.footprint import Footprint
from deltafin.client.kernels.backend import Activation
from deltafin.client.kernels.kv_cache import KVCache
from deltafin.tiers.catalog.layouts.layout import GLU

MODEL_TYPE = "k3_dspark"
BLOCK = 7

_Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]
_Index = Annotated[int, msgspec.Meta(ge=0)]


class _Yarn(msgspec.Struct):
    rope_type: Literal["yarn"]
    rope_theta: Annotated[float, msgspec.Meta(gt=1)]
    factor: Annotated[float, msgspec.Meta(ge=1)]
    original_max_position_embeddings: _Size
    beta_fast: float
    beta_slow: float
    mscale: float
    mscale_all_dim: float


class Config(msgspec.Struct):
    hidden_size: _Size
    intermediate_size: _Size
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=1000)]
    num_attention_heads: _Size
    q_lora_rank: _Size
    kv_lora_rank: _Size
    qk_nope_head_dim: _Size
    qk_rope_head_dim: _Size
    v_head_dim: _Size
    vocab_size: _Size
    rms_norm_eps: float
    target_num_hidden_layers: _Size
    target_layer_ids: Annotated[list[_Index], msgspec.Meta(min_length=1)]
    mask_token_id: _Index
    markov_rank: _Size
    rope_parameters: _Yarn

    def __post_init__(self) -> None:
        if max(self.target_layer_ids) >= self.target_num_hidden_layers:
            raise ValueError("target_layer_ids names a layer that there is not")
        if self.mask_token_id >= self.vocab_size:
            raise ValueError("mask_token_id is outside the vocabulary")

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the tensors that are used. The main model's embedding stands in for DSpark's."""
        hidden, heads, latent = self.hidden_size, self.num_attention_heads, self.kv_lora_rank
        plain, turned = self.qk_nope_head_dim, self.qk_rope_head_dim
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm": (hidden,),
            "self_attn.q_a_proj": (self.q_lora_rank, hidden),
            "self_attn.q_a_layernorm": (self.q_lora_rank,),
            "self_attn.q_b_proj": (heads * (plain + turned), self.q_lora_rank),
            "self_attn.kv_a_proj_with_mqa": (latent + turned, hidden),
            "self_attn.kv_a_layernorm": (latent,),
            "self_attn.kv_b_proj": (heads * (plain + self.v_head_dim), latent),
            "self_attn.o_proj": (hidden, heads * self.v_head_dim),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (self.intermediate_size, hidden),
            "mlp.up_proj": (self.intermediate_size, hidden),
            "mlp.down_proj": (hidden, self.intermediate_size),
        }
        shapes: dict[str, tuple[int, ...]] = {
            "context_proj": (hidden, hidden * len(self.target_layer_ids)),
            "context_norm": (hidden,),
            "final_norm": (hidden,),
            "markov_head.markov_w1": (self.vocab_size, self.markov_rank),
            "markov_head.markov_w2": (self.vocab_size, self.markov_rank),
            "confidence_head.proj": (1, hidden + self.markov_rank),
        }
        for number in range(self.num_hidden_layers):
            shapes |= {f"layers.{number}.{name}": shape for name, shape in layer.items()}
        weights = {f"{name}.weight": shape for name, shape in shapes.items()}
        return weights | {"confidence_head.proj.bias": (1,)}


class DSpark:
    def __init__(self, config: Config, folder: Path, engine: Engine) -> None:
        self.config, self.backend, self._network = config, engine.backend, engine.network
        files = sorted(folder.glob("*.safetensors"))
        stamps = [(str(file), (s := file.stat()).st_size, s.st_mtime_ns) for file in files]
        self.name = f"dspark {config} {stamps}"
        self.taps: Sequence[int] = config.target_layer_ids
        cached = config.num_hidden_layers * (config.kv_lora_rank + config.qk_rope_head_dim)
        self.footprint = Footprint(
            state=8 * BLOCK * config.vocab_size,
            per_position=4 * (cached + 2 * BLOCK * config.num_attention_heads),
            per_row=4 * (2 * len(self.taps) + 3) * config.hidden_size,
        )
        self._tensors = tensors = load_tensors(folder, config.shapes())
        self._matrices = {
            name.removesuffix(".weight"): ResidentMatrix(
                self.backend, tensor, tensors.get(name.replace(".weight", ".bias"))
            )
            for name, tensor in tensors.items()
            if tensor.ndim == 2
        }
        yarn = config.rope_parameters
        self._rope: Any = initialize_rope(
            config.qk_rope_head_dim, yarn.rope_theta, True, msgspec.structs.asdict(yarn)
        )
        sharpening = 1 + 0.1 * yarn.mscale_all_dim * math.log(yarn.factor)
        self._scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5 * sharpening**2

    def start(self) -> "_Drafting":
        return _Drafting(self)

    def close(self) -> None:
        self._tensors.clear()
        self._matrices.clear()

    def remember(self, residuals: Sequence[mx.array], histories: Sequence[KVCache]) -> None:
        joined = mx.concatenate(list(residuals), axis=-1)
        context = self._norm("context_norm", self._matrices["context_proj"](joined))
        for number, history in enumerate(histories):
            # Evaluated, or a prompt's every residual would be held until the first draft.
            mx.eval(self._cache(f"layers.{number}.self_attn", context, history))

    def block(self, newest: int, histories: Sequence[KVCache]) -> mx.array:
        """The final hidden states [BLOCK, hidden] of the positions after the histories."""
        ids = mx.array([[newest] + [self.config.mask_token_id] * (BLOCK - 1)])
        x = self._network.embed(ids)[0]
        for number, history in enumerate(histories):
            layer = f"layers.{number}"
            h = self._norm(f"{layer}.input_layernorm", x)
            x = x + self._attention(f"{layer}.self_attn", h, copy.copy(history))
            h = self._norm(f"{layer}.post_attention_layernorm", x)
            gate, up, down = (self._matrices[f"{layer}.mlp.{name}"] for name in GLU)
            x = x + down(self.backend.glu(gate(h), up(h), Activation()))
            mx.eval(x)
        return self._norm("final_norm", x)

    def draft_tokens(self, newest: int, histories: Sequence[KVCache]) -> Iterator[DraftToken]:
        hidden, matrices = self.block(newest, histories), self._matrices
        # All rows at once, since each call reads the main model's whole head.
        logits, token = np.array(self._network.head(hidden[None]))[0], newest
        for row in range(BLOCK):
            previous = matrices["markov_head.markov_w1"].look_up(mx.array([token]))
            bias = np.array(matrices["markov_head.markov_w2"](previous))[0]
            token = likeliest(logits[row] + bias).token
            both = mx.concatenate([hidden[row : row + 1], previous], axis=-1)
            yield DraftToken(token, float(mx.sigmoid(matrices["confidence_head.proj"](both))[0, 0]))

    def _attention(self, name: str, x: mx.array, history: KVCache) -> mx.array:
        """In the absorbed form, which never expands the cache."""
        config, matrices = self.config, self._matrices
        heads, width = config.num_attention_heads, config.kv_lora_rank
        plain = config.qk_nope_head_dim
        q = self._norm(f"{name}.q_a_layernorm", matrices[f"{name}.q_a_proj"](x))
        q = matrices[f"{name}.q_b_proj"](q).reshape(BLOCK, heads, -1).swapaxes(0, 1)
        expand = self._tensors[f"{name}.kv_b_proj.weight"].reshape(heads, -1, width)
        turned = self._rope(q[None, ..., plain:], offset=history.offset)[0]
        q = mx.concatenate([q[..., :plain] @ expand[:, :plain], turned], axis=-1)
        keys = self._cache(name, x, history)
        # Every row sees every position, so the rows are just more heads of the last one.
        q = q.reshape(1, heads * BLOCK, -1)
        mixed = self.backend.attend_last(q, keys, keys[..., :width], self._scale)
        values = mixed.reshape(heads, BLOCK, width) @ expand[:, plain:].swapaxes(1, 2)
        out: mx.array = matrices[f"{name}.o_proj"](values.swapaxes(0, 1).reshape(BLOCK, -1))
        return out

    def _cache(self, name: str, x: mx.array, history: KVCache) -> Any:
        """Adds the rows to the history, and gives all of it as [1, positions, latent + rotary]."""
        both, width = self._matrices[f"{name}.kv_a_proj_with_mqa"](x), self.config.kv_lora_rank
        latent = self._norm(f"{name}.kv_a_layernorm", both[:, :width])
        turned = self._rope(both[None, None, :, width:], offset=history.offset)[0, 0]
        return history.extend(mx.concatenate([latent, turned], axis=-1)[:, None])[0]

    def _norm(self, name: str, x: mx.array) -> mx.array:
        return mx.fast.rms_norm(x, self._tensors[f"{name}.weight"], self.config.rms_norm_eps)


class _Drafting:
    def __init__(self, dspark: DSpark) -> None:
        self._dspark = dspark
        self.histories: Sequence[KVCache] = [
            dspark.backend.make_history() for _ in range(dspark.config.num_hidden_layers)
        ]

    def observe(self, residuals: Sequence[mx.array]) -> None:
        self._dspark.remember(residuals, self.histories)

    def draft_tokens(self, ids: Sequence[int]) -> Iterator[DraftToken]:
        # After ids that were forced, the main model has more than the newest yet to see.
        if self.histories[0].offset == len(ids) - 1:
            yield from self._dspark.draft_tokens(ids[-1], self.histories)
