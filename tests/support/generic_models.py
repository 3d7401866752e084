"""Tiny random checkpoints of every mixture of experts in the installed mlx-lm."""

import copy
import importlib
import re
from pathlib import Path

import mlx.core as mx
import mlx_lm.models
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.utils import _get_classes

from support.chat_files import write_chat_files
from support.publishers import published
from support.shards import write_json

VOCABULARY, EXPERTS, LAYERS = 512, 8, 4
PROMPT = [(37 * place) % 251 + 1 for place in range(21)]
_CHATS = ("gpt_oss", "kimi_linear", "qwen3_moe", "mixtral")
_WINDOWED = ["sliding_attention", "full_attention"] * 2
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 512, "mscale": 1.0}
_YARN |= {"mscale_all_dim": 1.0, "beta_fast": 32, "beta_slow": 1}

BASE = {
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], EXPERTS),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "hidden_size"], 64),
    **dict.fromkeys(["n_shared_experts", "num_shared_experts", "first_k_dense_replace"], 1),
    **dict.fromkeys(["tie_word_embeddings", "attention_bias"], False),
    "vocab_size": VOCABULARY,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts_per_tok": 3,
    "shared_expert_intermediate_size": 32,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 2048,
    "rope_theta": 10000.0,
    "rope_scaling": None,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "n_group": 2,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "use_qk_norm": True,
    "partial_rotary_factor": 0.5,
    "sliding_window": 6,
}
_MLA = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 32}
_MLA |= {"v_head_dim": 32, "num_key_value_heads": 4}
_DSA = _MLA | {"index_head_dim": 16, "index_n_heads": 16, "index_topk": 8, "moe_layer_freq": 1}
_DELTA = {"linear_num_value_heads": 4, "linear_num_key_heads": 2, "linear_conv_kernel_dim": 4}
_DELTA |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "full_attention_interval": 2}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "logits_scaling": 2.0}
_GRANITE |= {"residual_multiplier": 0.22}
_BAILING = {"layer_group_size": 2, "group_norm_size": 2, "moe_shared_expert_intermediate_size": 32}
_GEMMA = {
    "enable_moe_block": True,
    "top_k_experts": 3,
    "layer_types": _WINDOWED,
    "global_head_dim": 32,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "tie_word_embeddings": True,
}
_KDA = {"kda_layers": [1, 3], "full_attn_layers": [2, 4], "num_heads": 2, "head_dim": 32}
_KIMI = _MLA | {"linear_attn_config": _KDA, "model_max_length": 2048, "num_experts_per_token": 3}
_KIMI |= {"mla_use_nope": True}
_LONGCAT = _MLA | {
    "attention_method": "MLA",
    "zero_expert_type": "identity",
    "zero_expert_num": 2,
    "ffn_hidden_size": 64,
    "expert_ffn_hidden_size": 64,
    "moe_topk": 3,
    "num_layers": 2,
    "mla_scale_q_lora": True,
    "mla_scale_kv_lora": True,
}
_MISTRAL = _MLA | {"rope_parameters": _YARN | {"rope_theta": 1e4, "llama_4_scaling_beta": 0.1}}


def _wrapped(model_type, changes):
    return {"text_config": BASE | changes | {"model_type": model_type}}


CHANGES = {
    "Klear": {},
    "afmoe": {"layer_types": _WINDOWED, "num_dense_layers": 1},
    "bailing_hybrid": _MLA | _BAILING,
    "bailing_moe": {"score_function": "sigmoid", "moe_router_enable_expert_bias": True},
    "bailing_moe_linear": _BAILING,
    "bailing_moe_v3": _MLA | _BAILING | {"head_dim": 32},
    "dbrx": {
        "d_model": 64,
        "n_layers": 2,
        "n_heads": 4,
        "ffn_config": {"ffn_hidden_size": 64, "moe_num_experts": EXPERTS, "moe_top_k": 3},
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 10000},
    },
    "deepseek": {},
    "deepseek_v2": _MLA | {"rope_scaling": _YARN, "topk_method": "group_limited_greedy"},
    "deepseek_v3": _MLA | {"rope_scaling": _YARN},
    "deepseek_v32": _DSA,
    "deepseek_v41": {
        "q_lora_rank": 32,
        "head_dim": 32,
        "qk_rope_head_dim": 8,
        "o_groups": 2,
        "o_lora_rank": 32,
        "compress_ratios": [0] * LAYERS,
        "scoring_func": "sqrtsoftplus",
    },
    "dots1": {},
    "ernie4_5_moe": {
        "use_bias": False,
        "moe_num_experts": EXPERTS,
        "moe_k": 3,
        "moe_layer_start_index": 1,
        "moe_num_shared_experts": 1,
    },
    "exaone_moe": {"layer_types": _WINDOWED, "is_moe_layer": [False, True, True, True]},
    "gemma4": _wrapped("gemma4_text", _GEMMA),
    "gemma4_text": _GEMMA,
    "glm4_moe": {"attention_bias": True},
    "glm4_moe_lite": _MLA,
    "glm_moe_dsa": _DSA | {"rope_parameters": _ROPE},
    "gpt_oss": {"layer_types": _WINDOWED, "partial_rotary_factor": 1},
    "granitemoe": _GRANITE | {"tie_word_embeddings": True, "partial_rotary_factor": 1},
    "granitemoehybrid": _GRANITE
    | {
        "layer_types": ["mamba", "attention", "mamba", "mamba"],
        "shared_intermediate_size": 32,
        "mamba_n_heads": 4,
        "mamba_d_head": 32,
        "mamba_d_state": 32,
        "mamba_d_conv": 4,
        "mamba_n_groups": 1,
        "mamba_conv_bias": True,
        "mamba_proj_bias": False,
        "position_embedding_type": "nope",
        "tie_word_embeddings": True,
    },
    "hunyuan": {
        "moe_topk": 3,
        "num_shared_expert": 1,
        "use_mixed_mlp_moe": True,
        "use_cla": False,
        "cla_share_factor": 2,
        "rope_scaling": {"type": "dynamic", "alpha": 1000.0, "factor": 1.0},
    },
    "jamba": {
        "attn_layer_offset": 1,
        "attn_layer_period": 2,
        "expert_layer_offset": 0,
        "expert_layer_period": 2,
        "mamba_d_conv": 4,
        "mamba_d_state": 8,
        "mamba_expand": 2,
    },
    "kimi_k25": _wrapped("kimi_k2", _MLA | {"rope_scaling": _YARN}),
    "kimi_k3": None,
    "kimi_linear": _KIMI,
    "kimi_vl": _wrapped("deepseek_v3", _MLA),
    "laguna": {
        "layer_types": _WINDOWED,
        "mlp_layer_types": ["dense", *["sparse"] * 3],
        "moe_routed_scaling_factor": 2.5,
    },
    "lfm2_moe": {
        "use_expert_bias": True,
        "num_dense_layers": 1,
        "norm_eps": 1e-5,
        "conv_bias": False,
        "conv_L_cache": 3,
        "layer_types": ["conv", "full_attention"] * 2,
    },
    "llama4": _wrapped(
        "llama4_text",
        {
            "attention_chunk_size": 8,
            "interleave_moe_layer_step": 2,
            "intermediate_size_mlp": 64,
            "num_experts_per_tok": 1,
        },
    ),
    "longcat_flash": _LONGCAT,
    "longcat_flash_ngram": _LONGCAT | {"ngram_vocab_size_ratio": 2, "emb_neighbor_num": 3},
    "mellum": {"layer_types": _WINDOWED, "rope_parameters": dict.fromkeys(_WINDOWED, _ROPE)},
    "mimo_v2_flash": {
        "hybrid_layer_pattern": [0, 1, 1, 0],
        "moe_layer_freq": [0, 1, 1, 1],
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
        "sliding_window_size": 6,
        "layernorm_epsilon": 1e-5,
        "swa_rope_theta": 1000.0,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
        **dict.fromkeys(["v_head_dim", "swa_head_dim", "swa_v_head_dim"], 16),
    },
    "minimax": {"model_type": "minimax_m2", "shared_intermediate_size": 0, "rotary_dim": 8},
    "minimax_m3_vl": _wrapped(
        "minimax_m3",
        {
            "dense_intermediate_size": 64,
            "shared_intermediate_size": 32,
            "mlp_layer_types": ["dense", *["sparse"] * 3],
            "layer_types": ["full_attention", "minimax_m3_sparse"] * 2,
            "index_n_heads": 2,
            "index_head_dim": 16,
            "index_block_size": 4,
            "index_topk_blocks": 3,
        },
    ),
    "mistral3": _wrapped("mistral4", _MISTRAL),
    "mistral4": _MISTRAL,
    "mixtral": {"partial_rotary_factor": 1, "sliding_window": None},
    "muse_spark": _wrapped(
        "muse_spark_text",
        {
            "post_norm_eps": 1e-5,
            "rope_parameters": _ROPE,
            "layer_rope_theta": [10000.0] * LAYERS,
            "layer_types": _WINDOWED,
            "final_logit_softcapping": 20.0,
            "output_multiplier": 1.0,
            "moe_hidden_size": 32,
            "num_shared_experts": 0,
        },
    ),
    "nemotron_h": {
        "hybrid_override_pattern": list("ME*E"),
        "mamba_num_heads": 4,
        "mamba_head_dim": 32,
        "ssm_state_size": 32,
        "conv_kernel": 4,
        "n_groups": 2,
        "layer_norm_epsilon": 1e-5,
        "use_conv_bias": True,
        "moe_shared_expert_intermediate_size": 32,
        "moe_latent_size": 32,
        **dict.fromkeys(["mamba_proj_bias", "mlp_bias", "use_bias"], False),
    },
    "olmoe": {"partial_rotary_factor": 1},
    "phimoe": {
        "num_experts_per_tok": 2,
        "rope_scaling": {
            "type": "longrope",
            **dict.fromkeys(["long_factor", "short_factor"], [1.5] * 8),
            **dict.fromkeys(["long_mscale", "short_mscale"], 1.2),
        },
    },
    "phixtral": {
        "num_vocab": VOCABULARY,
        "model_dim": 64,
        "num_heads": 4,
        "num_layers": 2,
        "rotary_dim": 8,
    },
    "prism_hadamard_qwen35": _wrapped("qwen3_5_text", _DELTA | {"hidden_size": 128})
    | {
        "modules": [
            {"path": "model.embed_tokens", "embedding": True, "dtype": "float16", "block": 0}
        ],
        "tensor_namespace": "mlx-vlm-qwen3_5",
        "quantization": {"bits": 2, "group_size": 128, "mode": "affine"},
    },
    "qwen2_moe": {},
    "qwen3_5": _wrapped("qwen3_5_text", _DELTA),
    "qwen3_5_moe": _wrapped("qwen3_5_moe_text", _DELTA),
    "qwen3_moe": {"partial_rotary_factor": 1},
    "qwen3_next": _DELTA,
    "qwen3_vl_moe": _wrapped("qwen3_vl_moe_text", {}),
    "solar_open": {},
    "step3p5": {
        "num_attention_groups": 2,
        "layer_types": _WINDOWED,
        "moe_num_experts": EXPERTS,
        "moe_top_k": 3,
        "share_expert_dim": 32,
        "moe_layers_enum": "1,2,3",
        "swiglu_limits": [0, 0, 0.5, 0],
    },
}
"""By file of mlx_lm.models, what its config has beyond `BASE`. None where `make_k3` has it."""


def moe_files() -> list[str]:
    """The models that have experts, and those that import a block, a layer or a model that does."""
    sources = {path.stem: path.read_text() for path in Path(mlx_lm.models.__path__[0]).glob("*.py")}
    sources = {name: text for name, text in sources.items() if name != "switch_layers"}
    found = {name for name, text in sources.items() if re.search(r"Switch(GLU|MLP)|MoeBlock", text)}
    for _ in range(2):
        imports = re.compile(rf"^from \.(?: import .*)?\b({'|'.join(found)})\b", re.MULTILINE)
        found |= {name for name, text in sources.items() if imports.search(text)}
    modules = {name: importlib.import_module(f"mlx_lm.models.{name}") for name in found}
    return sorted(name for name, module in modules.items() if hasattr(module, "Model"))


def config_of(name, **changes):
    config = {"model_type": name} | CHANGES[name]
    if "text_config" in config:
        return config | {"text_config": config["text_config"] | changes, "vocab_size": VOCABULARY}
    return BASE | config | changes


def stock_of(config):
    model, args = _get_classes(config)
    return model(args.from_dict(copy.deepcopy(config)))


def draw(random, name, shape):
    """No parameter keeps a value at which a mistake would not show."""
    if len(shape) > 1:
        return random.normal(0, max(shape[1:]) ** -0.5 if "conv" not in name else 0.4, shape)
    is_gain = name.endswith(("weight", "scale", "scalar"))
    return random.normal(float(is_gain), 0.2, shape)


def make_published(folder, name, *, is_converted=False, **changes) -> Path:
    """In BF16, in the publisher's names or in those of `mlx_lm.convert`.

    Beside it, FOLDER-f32 has the same in float32, since `sanitize` rounds what it computes in BF16.
    """
    folder, config = Path(folder), config_of(name, **changes)
    model, random = stock_of(config), np.random.default_rng(0)
    tensors = {
        key: mx.array(draw(random, key, array.shape), mx.float32)
        for key, array in tree_flatten(model.parameters())
    }
    tensors = tensors if is_converted else published(name, model, tensors)
    tensors = {key: array.astype(mx.bfloat16) for key, array in tensors.items()}
    wide = {key: array.astype(mx.float32) for key, array in tensors.items()}
    for place, own in ((folder, tensors), (twin_of(folder), wide)):
        place.mkdir(parents=True, exist_ok=True)
        mx.save_safetensors(str(place / "model.safetensors"), own)
        write_chat_files(place, name if name in _CHATS else "olmoe", VOCABULARY)
        write_json(place / "config.json", config)
    return folder


def twin_of(folder):
    return folder.with_name(f"{folder.name}-f32")


def close_to(logits, expected):
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-4 * np.ptp(expected))
