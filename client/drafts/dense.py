"""A small dense model as a drafter: mlx-lm's, with its products on the engine's back end."""

import importlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.linear import Linear
from mlx.utils import tree_flatten

from deltafin.client.arrays import Array
from deltafin.client.blocks.dense import dense
from deltafin.client.blocks.rotary_attention import attention_for, stays_on_host
from deltafin.client.blocks.sequence_rows import SequenceRows
from deltafin.client.drafts.resident import ResidentMatrix, load_tensors
from deltafin.client.families.configs import with_rotary_keys
from deltafin.client.footprint import Footprint
from deltafin.client.kernels.backend import Activation, Backend
from deltafin.client.kernels.kv_cache import Cache
from deltafin.client.text.tokenizers.base import load_tokenizer
from deltafin.tiers.catalog.layouts.layout import count

MODULES = {name: name for name in ("granite", "llama", "qwen2", "qwen3")} | {"mistral": "llama"}
"""By `model_type`, the module of mlx-lm. All have one shape of attention."""


def dense_frame(config: dict[str, Any]) -> Any:
    """mlx-lm's model, whose weights are lazy and never evaluated."""
    if config.keys() & {"quantization", "quantization_config"}:
        raise ValueError("its weights are quantized")
    count(config, "num_hidden_layers", most=1000)
    module = importlib.import_module(f"mlx_lm.models.{MODULES[config['model_type']]}")
    return module.Model(module.ModelArgs.from_dict(with_rotary_keys(config)))


class DenseModel:
    def __init__(self, frame: Any, folder: Path, backend: Backend) -> None:
        self.tokenizer = load_tokenizer(folder)
        self.stop_ids: Collection[int] = ()
        self.vocabulary: int = frame.args.vocab_size
        self.context: int = frame.args.max_position_embeddings or 2048
        self._frame = frame
        initial: dict[str, mx.array] = dict(tree_flatten(frame.parameters()))
        tensors = load_tensors(folder, {name: array.shape for name, array in initial.items()})
        frame.load_weights(list(tensors.items()))
        self.footprint = _footprint(frame)
        self._head = self._embedding = ResidentMatrix(backend, frame.model.embed_tokens.weight)
        if "lm_head" in frame:
            self._head = ResidentMatrix(backend, frame.lm_head.weight)
        first = frame.layers[0]
        self._place: Any = np.array if stays_on_host(first, backend) else mx.array
        width = len(first.self_attn.k_proj.weight) // first.self_attn.n_kv_heads
        for layer in frame.layers:
            for block in (layer.self_attn, layer.mlp):
                for name, module in block.children().items():
                    if isinstance(module, Linear):
                        matrix = ResidentMatrix(backend, module.weight, module.get("bias"))
                        setattr(block, name, matrix)
            layer.mlp = dense(layer.mlp, backend, Activation())
            layer.self_attn = attention_for(layer, backend, width)

    def make_cache(self) -> list[Cache]:
        return [layer.self_attn.make_cache() for layer in self._frame.layers]

    def run(
        self, ids: Sequence[int], caches: list[Cache], scored: int
    ) -> tuple[Array, list[Cache]]:
        frame, spans = self._frame, [SequenceRows(slice(0, len(ids)), cache) for cache in caches]
        x = self._place(self._embedding.look_up(mx.array([ids])))
        x = x * getattr(frame.args, "embedding_multiplier", 1.0)
        for layer, span in zip(frame.layers, spans, strict=True):
            x = layer(x, None, [span])
        caches = [span.after(len(ids)) for span in spans]
        logits = self._head(frame.model.norm(mx.array(x[0, -scored:])))
        return np.array(logits) / getattr(frame.args, "logits_scaling", 1.0), caches

    def close(self) -> None:
        del self._frame, self._embedding, self._head


def _footprint(frame: Any) -> Footprint:
    args, keys = frame.args, len(frame.layers[0].self_attn.k_proj.weight)
    return Footprint(
        state=0,
        per_position=4 * args.num_hidden_layers * 2 * keys,
        per_row=4 * (16 * args.hidden_size + 4 * args.intermediate_size),
        per_score=4 * 2 * args.num_attention_heads,
    )
