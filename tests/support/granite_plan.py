"""Plans a Granite MoE checkpoint of any dimensions: its config, tensors and files."""

import math
from collections.abc import Iterator

from support.shards import Shard, Tensor, centred, matrix, norm

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

TINY = {
    "architectures": ["GraniteMoeForCausalLM"],
    "model_type": "granitemoe",
    "vocab_size": 515,  # Odd, as the real one is.
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "hidden_act": "silu",
    "attention_bias": False,
    "attention_multiplier": 0.0625,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "rope_scaling": None,
    "tie_word_embeddings": True,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}


def plan_shards(config: dict, dtype: str, count: int, odd_offsets: bool) -> list[Shard]:
    """The tensors in name order, cut into `count` files wherever the cuts fall."""
    tensors = sorted(_tensors(config, dtype), key=lambda tensor: tensor.name)
    if not 1 <= count <= len(tensors):
        raise ValueError(f"Cannot cut {len(tensors)} tensors into {count} shards.")
    shards = []
    for index in range(count):
        file = f"model-{index + 1:05}-of-{count:05}" if count > 1 else "model"
        file += ".safetensors"
        part = tensors[index * len(tensors) // count : (index + 1) * len(tensors) // count]
        shard = Shard(file, part, metadata={"format": "pt"}, padded=not odd_offsets)
        if odd_offsets and len(shard.header) % 2 == 0:
            # One letter longer, which makes the length odd without padding.
            shard = Shard(file, part, metadata={"format": "mlx"}, padded=False)
        shards.append(shard)
    return shards


def _tensors(config: dict, dtype: str) -> Iterator[Tensor]:
    """Each scale undoes the config's multiplier for it, so that every part moves the logits."""
    width = config["hidden_size"]
    table = (config["vocab_size"], width)
    deviation = 1 / config["embedding_multiplier"]
    yield centred(EMBEDDING, dtype, table, deviation)
    if not config["tie_word_embeddings"]:
        yield centred(HEAD, dtype, table, deviation)
    # Of both signs: otherwise a tied head answers every token with itself.
    gain = 2 * config["logits_scaling"] / deviation
    yield matrix("model.norm.weight", dtype, (width,), gain)
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}"
        yield norm(f"{prefix}.input_layernorm.weight", dtype, width)
        yield norm(f"{prefix}.post_attention_layernorm.weight", dtype, width)
        yield from _attention(f"{prefix}.self_attn", config, dtype)
        yield from _experts(f"{prefix}.block_sparse_moe", config, dtype)


def _attention(prefix: str, config: dict, dtype: str) -> Iterator[Tensor]:
    width = config["hidden_size"]
    head = width // config["num_attention_heads"]
    queries = head * config["num_attention_heads"]
    keys = head * config["num_key_value_heads"]
    sharpness = math.sqrt(1.5 / (config["attention_multiplier"] * math.sqrt(head)))
    for name, shape, gain in (
        ("q_proj", (queries, width), sharpness),
        ("k_proj", (keys, width), sharpness),
        ("v_proj", (keys, width), 1.0),
        ("o_proj", (width, queries), 0.6 / config["residual_multiplier"]),
    ):
        yield matrix(f"{prefix}.{name}.weight", dtype, shape, gain)
        if config["attention_bias"]:
            yield centred(f"{prefix}.{name}.bias", dtype, shape[:1], 0.2 * gain)


def _experts(prefix: str, config: dict, dtype: str) -> Iterator[Tensor]:
    width, inner = config["hidden_size"], config["intermediate_size"]
    experts = config["num_local_experts"]
    gain = 1.5 / config["residual_multiplier"]
    yield matrix(f"{prefix}.router.layer.weight", dtype, (experts, width))
    yield matrix(f"{prefix}.input_linear.weight", dtype, (experts, 2 * inner, width))
    yield matrix(f"{prefix}.output_linear.weight", dtype, (experts, width, inner), gain)
