"""Writes tiny random draft models, and makes a loaded model take every draft token."""

import itertools
import json
from pathlib import Path

import numpy as np

from deltafin.client.drafts.length import Draft, DraftLength
from support.internals import shared_of
from support.shards import Shard, centred, draw, encode, matrix, norm, write_json
from support.vocabularies import write_granite_tokenizer

DENSE = {
    "vocab_size": 600,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": True,
}
_GRANITE = {
    "attention_bias": False,
    "mlp_bias": False,
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
}
_OWN = {"granite": _GRANITE, "qwen3": {"head_dim": 16}}

# The real rotary width and settings, which decide where the frequencies bend.
DSPARK = {
    "model_type": "k3_dspark",
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "q_lora_rank": 40,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 64,
    "v_head_dim": 20,
    "rms_norm_eps": 1e-5,
    "markov_rank": 12,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 32768,
        "rope_theta": 50000.0,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}


def make_dense(folder, model_type="llama", dtype="BF16", **changes) -> Path:
    config = {"model_type": model_type} | DENSE | _OWN.get(model_type, {}) | changes
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    width = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, keys = (width * config[f"num_{kind}_heads"] for kind in ("attention", "key_value"))
    table = config["vocab_size"], hidden
    matrices, norms, biases = {"model.embed_tokens": table}, {"model.norm": hidden}, []
    if not config["tie_word_embeddings"]:
        matrices["lm_head"] = table
    for number in range(config["num_hidden_layers"]):
        layer = f"model.layers.{number}"
        for name, rows in zip("qkv", (queries, keys, keys), strict=True):
            matrices[f"{layer}.self_attn.{name}_proj"] = rows, hidden
            if model_type == "qwen2":
                biases.append(centred(f"{layer}.self_attn.{name}_proj.bias", dtype, (rows,), 0.5))
        matrices[f"{layer}.self_attn.o_proj"] = hidden, queries
        matrices |= _mlp(layer, hidden, inner)
        norms |= {f"{layer}.{name}_layernorm": hidden for name in ("input", "post_attention")}
        if model_type == "qwen3":
            norms |= {f"{layer}.self_attn.{name}_norm": width for name in "qk"}
    folder = _write(folder, config, matrices, norms, biases, dtype)
    write_granite_tokenizer(folder, config["vocab_size"])
    return folder


def make_dspark(folder, target: Path, **changes) -> Path:
    """For the checkpoint in `target`."""
    main = json.loads((target / "config.json").read_text())
    main = main.get("text_config", main)
    hidden, words, layers = main["hidden_size"], main["vocab_size"], main["num_hidden_layers"]
    config = DSPARK | {
        "hidden_size": hidden,
        "vocab_size": words,
        "target_num_hidden_layers": layers,
        "target_layer_ids": [0, layers // 2, layers - 1],
        "mask_token_id": words - 3,
    }
    config |= changes
    heads, rank, latent = (
        config[k] for k in ("num_attention_heads", "q_lora_rank", "kv_lora_rank")
    )
    key, rotary, value = (config[f"{k}_head_dim"] for k in ("qk_nope", "qk_rope", "v"))
    matrices = {
        "embed_tokens": (words, hidden),
        "context_proj": (hidden, len(config["target_layer_ids"]) * hidden),
        "markov_head.markov_w1": (words, config["markov_rank"]),
        "markov_head.markov_w2": (words, config["markov_rank"]),
        "confidence_head.proj": (1, hidden + config["markov_rank"]),
    }
    norms = {"context_norm": hidden, "final_norm": hidden}
    for number in range(config["num_hidden_layers"]):
        layer, attention = f"layers.{number}", f"layers.{number}.self_attn"
        matrices |= _mlp(layer, hidden, config["intermediate_size"]) | {
            f"{attention}.q_a_proj": (rank, hidden),
            f"{attention}.q_b_proj": (heads * (key + rotary), rank),
            f"{attention}.kv_a_proj_with_mqa": (latent + rotary, hidden),
            f"{attention}.kv_b_proj": (heads * (key + value), latent),
            f"{attention}.o_proj": (hidden, heads * value),
        }
        norms |= {f"{layer}.{name}_layernorm": hidden for name in ("input", "post_attention")}
        norms |= {f"{attention}.q_a_layernorm": rank, f"{attention}.kv_a_layernorm": latent}
    bias = centred("confidence_head.proj.bias", "BF16", (1,), 1.0)
    return _write(folder, config, matrices, norms, [bias], "BF16")


class Eager(DraftLength):
    """Takes so many draft tokens, whatever they cost."""

    def __init__(self, count):
        super().__init__()
        self._count = count

    def draft(self, proposed, most, tally):
        taken = list(itertools.islice(proposed, max(0, min(most, self._count))))
        return Draft([drafted.token for drafted in taken], taken)


def eager(model, count=4):
    shared_of(model).lengths = Eager(count)
    return model


def _mlp(layer, hidden, inner):
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    return {f"{layer}.mlp.{name}_proj": shape for name, shape in shapes.items()}


def _write(folder, config, matrices, norms, others, dtype) -> Path:
    folder, rng = Path(folder), np.random.default_rng(1)
    folder.mkdir(parents=True, exist_ok=True)
    tensors = [matrix(f"{name}.weight", dtype, shape, 1.5) for name, shape in matrices.items()]
    tensors += [norm(f"{name}.weight", dtype, width) for name, width in norms.items()]
    shard = Shard("model.safetensors", [*tensors, *others])
    data = (encode(draw(rng, tensor), dtype) for tensor in shard.tensors)
    (folder / shard.file).write_bytes(shard.preamble + b"".join(data))
    write_json(folder / "config.json", config)
    return folder
