"""Writes a Granite checkpoint's BF16 weights, unchanged, as the GGUF file that llama.cpp reads."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np


def map_tensors(folder: Path) -> dict[str, np.ndarray]:
    """Every tensor of the checkpoint, as the bits of its BF16 values."""
    tensors = {}
    for path in sorted(folder.glob("*.safetensors")):
        data = np.memmap(path, mode="r")
        start = 8 + int.from_bytes(data[:8].tobytes(), "little")
        header = json.loads(data[8:start].tobytes())
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if entry["dtype"] != "BF16":
                raise SystemExit(f"{name} is {entry['dtype']}. The comparison needs BF16 weights.")
            bits = data[start + entry["data_offsets"][0] :][: 2 * math.prod(entry["shape"])]
            tensors[name] = bits.view(np.uint16).reshape(entry["shape"])
    return tensors


def widen(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _paired(matrix: np.ndarray, heads: int) -> np.ndarray:
    """llama.cpp rotates neighbouring rows of a head, where the checkpoint rotates its halves."""
    return matrix.reshape(heads, 2, -1, matrix.shape[1]).swapaxes(1, 2).reshape(matrix.shape)


def _renamed(config: dict, tensors: dict[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    """Norms and routers are float32, as llama.cpp's own converter leaves them."""
    yield "token_embd", tensors["model.embed_tokens.weight"]
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}."
        own = {
            name.removeprefix(prefix).removesuffix(".weight"): tensor
            for name, tensor in tensors.items()
            if name.startswith(prefix)
        }
        gate, up = np.split(own["block_sparse_moe.input_linear"], 2, axis=1)
        parts = {
            "attn_norm": widen(own["input_layernorm"]),
            "attn_q": _paired(own["self_attn.q_proj"], config["num_attention_heads"]),
            "attn_k": _paired(own["self_attn.k_proj"], config["num_key_value_heads"]),
            "attn_v": own["self_attn.v_proj"],
            "attn_output": own["self_attn.o_proj"],
            "ffn_norm": widen(own["post_attention_layernorm"]),
            "ffn_gate_inp": widen(own["block_sparse_moe.router.layer"]),
            "ffn_gate_exps": gate,
            "ffn_up_exps": up,
            "ffn_down_exps": own["block_sparse_moe.output_linear"],
        }
        yield from ((f"blk.{layer}.{name}", tensor) for name, tensor in parts.items())
    yield "output_norm", widen(tensors["model.norm.weight"])
    if not config["tie_word_embeddings"]:
        yield "output", tensors["lm_head.weight"]


def _describe(writer, config: dict) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_expert_count(config["num_local_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])
    # Both engines are given ids, so the file needs no tokenizer.
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")


def write_gguf(gguf, folder: Path, target: Path) -> None:
    """`gguf` is llama.cpp's own package of that name."""
    config = json.loads((folder / "config.json").read_text())
    partial = target.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, "granitemoe")
    _describe(writer, config)
    tensors = list(_renamed(config, map_tensors(folder)))
    for name, tensor in tensors:
        kind = gguf.GGMLQuantizationType["BF16" if tensor.dtype == np.uint16 else "F32"]
        writer.add_tensor_info(f"{name}.weight", tensor.shape, tensor.dtype, tensor.nbytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for _, tensor in tensors:
        writer.write_tensor_data(np.ascontiguousarray(tensor))
    writer.close()
    partial.replace(target)
