"""Plans a Kimi K3 checkpoint of any dimensions: its config, tensors and files."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from support.shards import Shard, Tensor, centred, draw, matrix, norm, write_index, write_json
from support.vocabularies import K3_CONTROL_IDS, write_k3_tokenizer

EMBEDDING = "language_model.model.embed_tokens.weight"
HEAD = "language_model.lm_head.weight"

REAL = {
    "vocab_size": 163840,
    "hidden_size": 7168,
    "intermediate_size": 33792,
    "num_hidden_layers": 93,
    "attn_res_block_size": 12,
    "num_attention_heads": 96,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "linear_attn_config": {"num_heads": 96, "head_dim": 128},
    "num_experts": 896,
    "num_experts_per_token": 16,
    "moe_intermediate_size": 3072,
    "routed_expert_hidden_size": 3584,
}

# Every layer and expert of the real one, and about as many units, in 1/900 of its bytes.
THIN = REAL | {
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 1056,
    "num_attention_heads": 3,
    "q_lora_rank": 64,
    "kv_lora_rank": 32,
    "linear_attn_config": {"num_heads": 3, "head_dim": 128},
    "moe_intermediate_size": 96,
    "routed_expert_hidden_size": 128,
}

# Widths differ from one another where they can, so that a mix-up does not pass.
TINY = {
    "vocab_size": 768,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 5,
    "attn_res_block_size": 2,
    "num_attention_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "linear_attn_config": {"num_heads": 3, "head_dim": 32},
    "num_experts": 8,
    "num_experts_per_token": 2,
    "moe_intermediate_size": 96,
    "routed_expert_hidden_size": 32,
}

REAL_INDEXER = {"index_topk": 2048, "index_num_heads": 32, "index_head_dim": 128}
TINY_INDEXER = {"index_topk": 11, "index_num_heads": 7, "index_head_dim": 20}
_INDEXER = {
    "index_rope_dim": 0,
    "index_k_norm_type": "layernorm",
    "index_topk_freq": 1,
    "index_skip_topk_offset": 1,
}

_ARCHITECTURE = {
    "model_type": "kimi_linear",
    "dtype": "bfloat16",
    "hidden_act": "situ",
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 1048576,
    "tie_word_embeddings": False,
    "mla_use_nope": True,
    "mla_use_output_gate": True,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "moe_router_activation_func": "sigmoid",
    "moe_renormalize": True,
    "routed_scaling_factor": 1.0,
    "use_grouped_topk": True,
    "num_expert_group": 1,
    "topk_group": 1,
    "num_shared_experts": 2,
    "latent_moe_use_norm": True,
}
_KDA = {"short_conv_kernel_size": 4, "gate_lower_bound": -5.0, "use_full_rank_gate": True}

_MXFP4_GROUP = 32
MXFP4_DEVIATION = 2.93  # Of the sixteen values that a code stands for.
_MXFP4_FORMAT = "mxfp4-pack-quantized"
_QUANTIZATION = {
    "quant_method": "compressed-tensors",
    "format": _MXFP4_FORMAT,
    "config_groups": {
        "group_0": {
            "format": _MXFP4_FORMAT,
            "targets": ["Linear"],
            "weights": {"type": "float", "num_bits": 4, "group_size": _MXFP4_GROUP},
        }
    },
}


def plan_config(dimensions: dict, *, mxfp4: bool = True, **overrides) -> dict:
    """The whole `text_config`. An override of `linear_attn_config` may give only some keys.

    A `dsa_config` makes it K3.1's, by default with an indexer in every MLA layer.
    """
    text = _ARCHITECTURE | dimensions | overrides
    kda = _KDA | dimensions["linear_attn_config"] | overrides.get("linear_attn_config", {})
    layers = range(1, text["num_hidden_layers"] + 1)  # These lists count from 1.
    full = kda.get("full_attn_layers", [n for n in layers if n % 4 == 0 or n == layers[-1]])
    kda.setdefault("kda_layers", [n for n in layers if n not in full])
    kda.setdefault("full_attn_layers", [n for n in layers if n not in kda["kda_layers"]])
    if "dsa_config" in text:
        text["dsa_config"] = _INDEXER | {"dsa_layers": kda["full_attn_layers"]} | text["dsa_config"]
    first_control = text["vocab_size"] - K3_CONTROL_IDS
    derived = {
        "num_key_value_heads": text["num_attention_heads"],
        "bos_token_id": first_control,
        "eos_token_id": first_control + 2,
        "pad_token_id": text["vocab_size"] - 1,
    }
    if mxfp4:
        derived["quantization_config"] = _QUANTIZATION
    return derived | text | {"linear_attn_config": kda}


def plan_shards(text: dict) -> list[Shard]:
    """A shard for each layer, one for the embedding and head, and two small ones for vision."""
    groups = [_layer(text, layer) for layer in range(text["num_hidden_layers"])]
    groups.append(_ends(text))
    groups.append([matrix("mm_projector.proj.0.weight", "BF16", (32, 32))])
    groups.append([matrix("vision_tower.encoder.blocks.0.wo.weight", "BF16", (16, 16))])
    return [
        Shard(f"model-{number:05}-of-{len(groups):06}.safetensors", tensors)
        for number, tensors in enumerate(groups, 1)
    ]


def draw_tensor(rng: np.random.Generator, tensor: Tensor, text: dict) -> np.ndarray:
    """Random values for `tensor`, with zeros where K3 pads it."""
    values = draw(rng, tensor)
    if tensor.name.endswith(".A_log"):
        values[text["linear_attn_config"]["num_heads"] :] = 0
    return values


def write_small_files(folder: Path, text: dict, shards: list[Shard]) -> None:
    """Writes everything but the shards: the configs, the index and the tokenizer."""
    repeated = ("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "tie_word_embeddings")
    version = "31" if "dsa_config" in text else "3"
    config = {
        "architectures": [f"KimiK{version}ForConditionalGeneration"],
        "model_type": f"kimi_k{version}",
        **{key: text[key] for key in repeated},
        "text_config": text,
        "vision_config": {"text_hidden_size": text["hidden_size"]},
    }
    write_k3_tokenizer(folder, text["vocab_size"])
    write_index(folder, shards)
    write_json(folder / "generation_config.json", {"eos_token_id": text["eos_token_id"]})
    write_json(folder / "config.json", config)


def _linear(name: str, rows: int, columns: int, gain: float = 1.0) -> Tensor:
    return matrix(f"{name}.weight", "BF16", (rows, columns), gain)


def _norm(name: str, width: int) -> Tensor:
    return norm(f"{name}.weight", "BF16", width)


def _ends(text: dict) -> Iterator[Tensor]:
    table = (text["vocab_size"], text["hidden_size"])
    yield centred(EMBEDDING, "BF16", table, 1.0)
    if not text["tie_word_embeddings"]:
        yield matrix(HEAD, "BF16", table, 2.0)
    yield _norm("language_model.model.norm", text["hidden_size"])
    yield from _attn_res("language_model.model.output_attn_res", text)


def _layer(text: dict, layer: int) -> Iterator[Tensor]:
    prefix = f"language_model.model.layers.{layer}"
    yield _norm(f"{prefix}.input_layernorm", text["hidden_size"])
    yield _norm(f"{prefix}.post_attention_layernorm", text["hidden_size"])
    yield from _attn_res(f"{prefix}.self_attention_res", text)
    yield from _attn_res(f"{prefix}.mlp_res", text)
    attention = _kda if layer + 1 in text["linear_attn_config"]["kda_layers"] else _mla
    yield from attention(f"{prefix}.self_attn", text)
    if layer + 1 in text.get("dsa_config", {}).get("dsa_layers", ()):
        yield from _indexer(f"{prefix}.self_attn.indexer", text)
    routed = layer >= text["first_k_dense_replace"] and layer % text["moe_layer_freq"] == 0
    if routed and text["num_experts"]:
        yield from _moe(f"{prefix}.block_sparse_moe", text)
    else:
        yield from _ffn(f"{prefix}.mlp", text["hidden_size"], text["intermediate_size"])


def _attn_res(prefix: str, text: dict) -> Iterator[Tensor]:
    if text["attn_res_block_size"] is not None:
        yield _norm(f"{prefix}_norm", text["hidden_size"])
        yield _linear(f"{prefix}_proj", 1, text["hidden_size"], 0.5)


def _kda(prefix: str, text: dict) -> Iterator[Tensor]:
    width, kda = text["hidden_size"], text["linear_attn_config"]
    heads, head = kda["num_heads"], kda["head_dim"]
    inner = heads * head
    for part in "qkv":
        yield _linear(f"{prefix}.{part}_proj", inner, width)
        taps = (inner, 1, kda["short_conv_kernel_size"])
        yield matrix(f"{prefix}.{part}_conv1d.weight", "F32", taps)
    yield _linear(f"{prefix}.f_a_proj", head, width)
    yield _linear(f"{prefix}.f_b_proj", inner, head)
    yield _linear(f"{prefix}.b_proj", heads, width)
    if kda["use_full_rank_gate"]:
        yield _linear(f"{prefix}.g_proj", inner, width)
    else:
        yield _linear(f"{prefix}.g_a_proj", head, width)
        yield _linear(f"{prefix}.g_b_proj", inner, head)
    yield Tensor(f"{prefix}.A_log", "F32", (max(heads, head),), -0.4, 0.4)
    # Negative, so that the state lasts for many tokens and an error in it shows.
    yield Tensor(f"{prefix}.dt_bias", "F32", (inner,), -7.0, -2.0)
    yield norm(f"{prefix}.o_norm.weight", "F32", head)
    yield _linear(f"{prefix}.o_proj", width, inner)


def _mla(prefix: str, text: dict) -> Iterator[Tensor]:
    width, heads = text["hidden_size"], text["num_attention_heads"]
    key, shared_key, value = text["qk_nope_head_dim"], text["qk_rope_head_dim"], text["v_head_dim"]
    query_rank, rank = text["q_lora_rank"], text["kv_lora_rank"]
    queries = heads * (key + shared_key)
    if query_rank is None:
        yield _linear(f"{prefix}.q_proj", queries, width, 1.5)
    else:
        yield _linear(f"{prefix}.q_a_proj", query_rank, width)
        yield _norm(f"{prefix}.q_a_layernorm", query_rank)
        yield _linear(f"{prefix}.q_b_proj", queries, query_rank, 1.5)
    yield _linear(f"{prefix}.kv_a_proj_with_mqa", rank + shared_key, width)
    yield _norm(f"{prefix}.kv_a_layernorm", rank)
    yield _linear(f"{prefix}.kv_b_proj", heads * (key + value), rank)
    if text["mla_use_output_gate"]:
        yield _linear(f"{prefix}.g_proj", heads * value, width)
    yield _linear(f"{prefix}.o_proj", width, heads * value, 2.0)


def _indexer(prefix: str, text: dict) -> Iterator[Tensor]:
    heads, width = (text["dsa_config"][f"index_{key}"] for key in ("num_heads", "head_dim"))
    yield _linear(f"{prefix}.wq_b", heads * width, text["q_lora_rank"])
    yield _linear(f"{prefix}.wk", width, text["hidden_size"])
    yield _linear(f"{prefix}.weights_proj", heads, text["hidden_size"])
    yield _norm(f"{prefix}.k_norm", width)
    yield centred(f"{prefix}.k_norm.bias", "BF16", (width,), 0.2)


def _ffn(prefix: str, width: int, inner: int) -> Iterator[Tensor]:
    yield _linear(f"{prefix}.gate_proj", inner, width)
    yield _linear(f"{prefix}.up_proj", inner, width)
    yield _linear(f"{prefix}.down_proj", width, inner)


def _moe(prefix: str, text: dict) -> Iterator[Tensor]:
    width, inner, experts = text["hidden_size"], text["moe_intermediate_size"], text["num_experts"]
    latent = text["routed_expert_hidden_size"]
    yield _linear(f"{prefix}.gate", experts, width)
    yield centred(f"{prefix}.gate.e_score_correction_bias", "F32", (experts,), 0.03)
    if latent is not None:
        yield _linear(f"{prefix}.routed_expert_down_proj", latent, width)
        yield _linear(f"{prefix}.routed_expert_up_proj", width, latent, 0.7)
        if text["latent_moe_use_norm"]:
            yield _norm(f"{prefix}.routed_expert_norm", latent)
    if text["num_shared_experts"]:
        yield from _ffn(f"{prefix}.shared_experts", width, inner * text["num_shared_experts"])
    outer = latent or width
    for expert in range(experts):
        for part, shape in (("w1", (inner, outer)), ("w2", (outer, inner)), ("w3", (inner, outer))):
            name = f"{prefix}.experts.{expert}.{part}"
            if "quantization_config" in text:
                yield from _mxfp4(name, *shape)
            else:
                yield _linear(name, *shape)


def _mxfp4(name: str, rows: int, columns: int) -> Iterator[Tensor]:
    if columns % _MXFP4_GROUP:
        raise ValueError(f"MXFP4 needs widths that divide by {_MXFP4_GROUP}, not {columns}.")
    scale = 127 - round(math.log2(MXFP4_DEVIATION * math.sqrt(columns)))
    groups = columns // _MXFP4_GROUP
    yield Tensor(f"{name}.weight_packed", "U8", (rows, columns // 2), 0, 255)
    yield Tensor(f"{name}.weight_scale", "U8", (rows, groups), scale - 1, scale + 1)
