"""K3.1's attention in float64, as its definition reads: nothing absorbed, cached or in blocks."""

import json

import mlx.core as mx
import numpy as np
from mlx_lm.utils import load_model

from support.stock import uncompiled


def best_positions(queries, weights, keys, top_k):
    """For queries [rows, heads, width] and weights [rows, heads] of all positions."""
    queries, weights, keys = (np.asarray(each, np.float64) for each in (queries, weights, keys))
    chosen = []
    for row in range(len(keys)):
        scores = (weights[row, :, None] * np.maximum(0, queries[row] @ keys[: row + 1].T)).sum(0)
        chosen.append(sorted(sorted(range(row + 1), key=lambda s: (-scores[s], s))[:top_k]))
    return chosen


def attended(queries, keys, values, chosen, scale):
    """Each is [rows, heads, width], and row t sees only the positions in chosen[t]."""
    out = []
    for query, seen in zip(queries, chosen, strict=True):
        scores = np.einsum("hd,shd->hs", query, keys[seen]) * scale
        shares = np.exp(scores - scores.max(1, keepdims=True))
        out.append(np.einsum("hs,shd->hd", shares / shares.sum(1, keepdims=True), values[seen]))
    return np.array(out).reshape(len(queries), -1)


def _normed(x, epsilon):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)


class _Attention:
    def __init__(self, tensors, layer, text):
        prefix = f"language_model.model.layers.{layer}.self_attn."
        self._text, self.chosen = text, None
        self._weights = {
            name.removeprefix(prefix).removesuffix(".weight"): np.float64(each.astype(mx.float32))
            for name, each in tensors.items()
            if name.startswith(prefix)
        }

    def __call__(self, x, *_, **__):
        w, text, x = self._weights, self._text, np.array(x[0], np.float64)
        rows, heads, dsa = len(x), text["num_attention_heads"], text["dsa_config"]
        lowered = _normed(x @ w["q_a_proj"].T, 1e-6) * w["q_a_layernorm"]
        keys = x @ w["indexer.wk"].T
        keys = _normed(keys - keys.mean(-1, keepdims=True), text["rms_norm_eps"])
        self.chosen = best_positions(
            (lowered @ w["indexer.wq_b"].T).reshape(rows, dsa["index_num_heads"], -1),
            x @ w["indexer.weights_proj"].T / np.sqrt(len(w["indexer.wq_b"])),
            keys * w["indexer.k_norm"] + w["indexer.k_norm.bias"],
            dsa["index_topk"],
        )
        latent, shared = np.split(x @ w["kv_a_proj_with_mqa"].T, [text["kv_lora_rank"]], -1)
        expanded = (_normed(latent, 1e-6) * w["kv_a_layernorm"]) @ w["kv_b_proj"].T
        keys, values = np.split(expanded.reshape(rows, heads, -1), [text["qk_nope_head_dim"]], -1)
        keys = np.concatenate([keys, shared[:, None].repeat(heads, 1)], -1)
        queries = (lowered @ w["q_b_proj"].T).reshape(rows, heads, -1)
        out = attended(queries, keys, values, self.chosen, keys.shape[-1] ** -0.5)
        if "g_proj" in w:
            out = out / (1 + np.exp(-x @ w["g_proj"].T))
        return mx.array(np.float32(out @ w["o_proj"].T))[None]


def reference_pass(folder, ids):
    """Stock mlx-lm's K3 around that attention: all logits, and each indexed layer's choices."""
    text = json.loads((folder / "config.json").read_text())["text_config"]
    tensors = {k: v for path in folder.glob("*.safetensors") for k, v in mx.load(path).items()}
    model, _ = load_model(folder, lazy=True, strict=False, model_config={"model_type": "kimi_k3"})
    model.set_dtype(mx.float32)
    indexed = {n - 1: _Attention(tensors, n - 1, text) for n in text["dsa_config"]["dsa_layers"]}
    for layer, attention in indexed.items():
        model.layers[layer].self_attn = attention
    with uncompiled(), mx.stream(mx.cpu):
        logits = np.array(model(mx.array([ids]))[0])
    return logits, [indexed[layer].chosen for layer in sorted(indexed)]
