"""Plans tiny checkpoints of Mixtral, OLMoE, Qwen3-MoE, gpt-oss and Kimi Linear as the hub has them.

Each config has the keys of a published one. Every width divides by 64, so that MLX can quantize it.
"""

import math
from collections.abc import Iterator

from support import k3_plan
from support.shards import Tensor, centred, matrix, norm

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

_COMMON = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "hidden_act": "silu",
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "eos_token_id": 0,
}
_KIMI_LAYERS = {"kda_layers": [1, 2], "full_attn_layers": [3]}
CONFIGS = {
    "mixtral": _COMMON | {"num_local_experts": 6, "sliding_window": None},
    "olmoe": _COMMON
    | {"num_experts": 6, "num_key_value_heads": 4, "norm_topk_prob": False}
    | {"attention_bias": False, "clip_qkv": None, "rope_scaling": None},
    "qwen3_moe": _COMMON
    | {"num_experts": 6, "norm_topk_prob": True, "moe_intermediate_size": 64, "head_dim": 32}
    | {"decoder_sparse_step": 1, "mlp_only_layers": [], "attention_bias": False}
    | {"rope_scaling": None, "sliding_window": None, "use_sliding_window": False},
    "gpt_oss": _COMMON
    | {"num_local_experts": 6, "head_dim": 32, "attention_bias": True, "swiglu_limit": 7.0}
    | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
    | {"quantization_config": {"quant_method": "mxfp4"}, "rope_theta": 150000}
    | {
        # The published one says False, which mlx-lm ignores. That has a test of its own.
        "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "truncate": True}
        | {"beta_fast": 32.0, "beta_slow": 1.0, "original_max_position_embeddings": 128}
    },
    "kimi_linear": {key: _COMMON[key] for key in ("hidden_size", "intermediate_size", "hidden_act")}
    | {"vocab_size": 768, "num_hidden_layers": 3, "model_max_length": 4096, "dtype": "bfloat16"}
    | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "mla_use_nope": True}
    | {"q_lora_rank": None, "kv_lora_rank": 64, "qk_nope_head_dim": 64, "qk_rope_head_dim": 8}
    | {"v_head_dim": 32, "rope_theta": 10000.0, "rope_scaling": None, "rms_norm_eps": 1e-5}
    | {"num_experts": 6, "num_experts_per_token": 2, "num_shared_experts": 1}
    | {"moe_intermediate_size": 64, "moe_renormalize": True, "routed_scaling_factor": 2.446}
    | {"first_k_dense_replace": 1, "moe_layer_freq": 1, "num_expert_group": 1, "topk_group": 1}
    | {"moe_router_activation_func": "sigmoid", "tie_word_embeddings": False}
    | {"linear_attn_config": {"num_heads": 2, "head_dim": 64, "short_conv_kernel_size": 4}}
    | {"eos_token_id": 514},
}
CONFIGS["kimi_linear"]["linear_attn_config"] |= _KIMI_LAYERS


def plan(config: dict) -> list[Tensor]:
    return list(_kimi_linear(config) if config["model_type"] == "kimi_linear" else _rotary(config))


def _kimi_linear(config: dict) -> Iterator[Tensor]:
    kda = config["linear_attn_config"]
    absent = {"attn_res_block_size": None, "routed_expert_hidden_size": None}
    absent |= {"mla_use_output_gate": False}
    text = config | absent | {"linear_attn_config": kda | {"use_full_rank_gate": False}}
    for tensor in (tensor for shard in k3_plan.plan_shards(text) for tensor in shard.tensors):
        name = tensor.name.removeprefix("language_model.")
        shape = (1, 1, kda["num_heads"], 1) if name.endswith("A_log") else tensor.shape
        dtype = tensor.dtype if name.endswith(("A_log", "dt_bias")) else "BF16"
        if name != tensor.name:
            yield Tensor(name, dtype, shape, tensor.low, tensor.high)


def _rotary(config: dict) -> Iterator[Tensor]:
    width = config["hidden_size"]
    yield centred(EMBEDDING, "BF16", (config["vocab_size"], width), 1.0)
    if config["tie_word_embeddings"]:
        # Of both signs: otherwise a tied head answers every token with itself.
        yield matrix("model.norm.weight", "BF16", (width,), 2.0)
    else:
        yield norm("model.norm.weight", "BF16", width)
        yield matrix(HEAD, "BF16", (config["vocab_size"], width), 2.0)
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}"
        yield norm(f"{prefix}.input_layernorm.weight", "BF16", width)
        yield norm(f"{prefix}.post_attention_layernorm.weight", "BF16", width)
        yield from _attention(f"{prefix}.self_attn", config)
        if layer in config.get("mlp_only_layers", ()):
            yield from _glu(f"{prefix}.mlp", width, config["intermediate_size"])
        elif config["model_type"] == "gpt_oss":
            yield from _stacked(f"{prefix}.mlp", config)
        else:
            yield from _numbered(prefix, config)


def _linear(name: str, rows: int, columns: int, gain=1.0, bias=False) -> Iterator[Tensor]:
    yield matrix(f"{name}.weight", "BF16", (rows, columns), gain)
    if bias:
        yield centred(f"{name}.bias", "BF16", (rows,), 0.3)


def _attention(prefix: str, config: dict) -> Iterator[Tensor]:
    width, heads, kind = config["hidden_size"], config["num_attention_heads"], config["model_type"]
    head, bias = config.get("head_dim", width // heads), config.get("attention_bias", False)
    rows = {"q": heads * head} | dict.fromkeys("kv", config["num_key_value_heads"] * head)
    for name in "qkv":
        yield from _linear(f"{prefix}.{name}_proj", rows[name], width, bias=bias)
    yield from _linear(f"{prefix}.o_proj", width, rows["q"], 1.5, bias)
    for name in "qk" if kind in ("olmoe", "qwen3_moe") else "":
        yield norm(f"{prefix}.{name}_norm.weight", "BF16", rows[name] if kind == "olmoe" else head)
    if kind == "gpt_oss":
        yield Tensor(f"{prefix}.sinks", "BF16", (heads,), 0.0, 3.0)


def _glu(prefix: str, width: int, inner: int, numbered=False) -> Iterator[Tensor]:
    gate, up, down = ("w1", "w3", "w2") if numbered else ("gate_proj", "up_proj", "down_proj")
    yield from _linear(f"{prefix}.{gate}", inner, width)
    yield from _linear(f"{prefix}.{up}", inner, width)
    yield from _linear(f"{prefix}.{down}", width, inner, 2.0)


def _numbered(prefix: str, config: dict) -> Iterator[Tensor]:
    is_mixtral = config["model_type"] == "mixtral"
    prefix += ".block_sparse_moe" if is_mixtral else ".mlp"
    width, experts = config["hidden_size"], config.get("num_experts") or config["num_local_experts"]
    inner = config.get("moe_intermediate_size", config["intermediate_size"])
    yield from _linear(f"{prefix}.gate", experts, width)
    for expert in range(experts):
        yield from _glu(f"{prefix}.experts.{expert}", width, inner, is_mixtral)


def _stacked(prefix: str, config: dict) -> Iterator[Tensor]:
    width, inner = config["hidden_size"], config["intermediate_size"]
    experts = config["num_local_experts"]
    yield from _linear(f"{prefix}.router", experts, width, bias=True)
    # The first gain is large enough for the activation's limit to be reached.
    parts = ("gate_up_proj", 2 * inner, width, 4.0), ("down_proj", width, inner, 0.1)
    for part, rows, columns, gain in parts:
        name, shape = f"{prefix}.experts.{part}", (experts, rows, columns // 32)
        scale = 127 - round(math.log2(k3_plan.MXFP4_DEVIATION * math.sqrt(columns) / gain))
        yield Tensor(f"{name}_blocks", "U8", (*shape, 16), 0, 255)
        yield Tensor(f"{name}_scales", "U8", shape, scale - 1, scale + 1)
        yield centred(f"{name}_bias", "BF16", (experts, rows), 0.3)
