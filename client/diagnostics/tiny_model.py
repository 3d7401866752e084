"""Runs a tiny Granite or K3 through a daemon of its own, and compares with stock mlx-lm."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import tokenizers
from mlx.utils import tree_flatten
from mlx_lm.models import granitemoe, kimi_k3

from deltafin.client.diagnostics.finding import Finding, Warnings
from deltafin.client.model import load_with
from deltafin.daemon.settings import Settings
from deltafin.tiers.catalog.layouts.layout import GLU
from deltafin.tiers.home import Home
from deltafin.tiers.sizes import KIB

PROMPT = list(range(3, 90, 4))
"""More rows than the GPU's kernel takes, so that MLX's run too."""
TOKENS = 24
MEMORY = 384 * KIB  # Less than the experts take, so that slots are used again.
_MULTIPLIERS = ("logits_scaling", "embedding_multiplier", "residual_multiplier")
GRANITE = dict.fromkeys(_MULTIPLIERS, 1.0) | {
    "model_type": "granitemoe",
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_local_experts": 16,
    "num_experts_per_tok": 2,
    "attention_bias": False,
    "attention_multiplier": 0.2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
}
_K3_MARKERS = ["<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"]
_MXFP4: dict[str, Any] = {"group_size": 32, "bits": 4, "mode": "mxfp4"}
# KDA's heads have the real width, for which Metal has a kernel.
_K3_TEXT = {
    "model_type": "kimi_linear",
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 4,
    "attn_res_block_size": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "mla_use_nope": True,
    "mla_use_output_gate": True,
    "linear_attn_config": {
        "num_heads": 1,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -5.0,
        "use_full_rank_gate": True,
        "kda_layers": [1, 2, 3],
        "full_attn_layers": [4],
    },
    "first_k_dense_replace": 1,
    "num_experts": 16,
    "num_experts_per_token": 2,
    "num_shared_experts": 1,
    "moe_intermediate_size": 128,
    "routed_expert_hidden_size": 128,
    "latent_moe_use_norm": True,
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
}
K3 = {"model_type": "kimi_k3", "text_config": _K3_TEXT, "quantization": _MXFP4}


def write_model(folder: Path, config: dict[str, Any]) -> Any:
    """Saves mlx-lm's own model with seeded BF16 weights, and returns it in float32.

    K3's experts are MXFP4, as the real ones.
    """
    module = kimi_k3 if config is K3 else granitemoe
    stock = module.Model(module.ModelArgs.from_dict(config))
    random, weights = np.random.RandomState(0), {}  # Its numbers never change with NumPy's release.
    for name, initial in sorted(dict(tree_flatten(stock.parameters())).items()):
        values = random.standard_normal(initial.shape) / initial.shape[-1] ** 0.5
        # KDA's memory must last, so that an error in it shows.
        centre = -4 if name.endswith("dt_bias") else initial.ndim == 1
        weights[name] = mx.array(values + centre, mx.float32).astype(mx.bfloat16)
    stock.load_weights(list(weights.items()))
    if config is K3:
        for layer in stock.language_model.model.layers[1:]:
            experts = layer.mlp.switch_mlp
            experts.update_modules({name: experts[name].to_quantized(**_MXFP4) for name in GLU})
    folder.mkdir()
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(stock.parameters())))
    (folder / "config.json").write_text(json.dumps(config))
    letters = {chr(32 + token): token for token in range(96 - len(_K3_MARKERS))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    tokenizer.add_special_tokens(_K3_MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    stock.set_dtype(mx.float32)
    stock.eval()
    return stock


def stock_logits(stock: Any, answer: list[int]) -> Any:
    """Those before each of the answer's tokens, from one pass."""
    return np.array(stock(mx.array([PROMPT + answer[:-1]])))[0, len(PROMPT) - 1 :]


def check_granite(settings: Settings, scratch: Path) -> Iterator[Finding]:
    return _check("A tiny model", GRANITE, settings, scratch)


def check_k3(settings: Settings, scratch: Path) -> Iterator[Finding]:
    return _check("A tiny K3", K3, settings, scratch)


def _check(
    what: str, config: dict[str, Any], settings: Settings, scratch: Path
) -> Iterator[Finding]:
    cpu, folder, warnings = mx.Device(mx.cpu), scratch / "model", Warnings()
    with mx.stream(cpu):
        stock = write_model(folder, config)
    home = Home(scratch / "home")
    # A temporary home could not remember a crash, so it is not for this to try wiring.
    own = Settings(
        home, str(folder), MEMORY, settings.backend, draft="off", saved_state=0, wire=False
    )
    with load_with(own, warnings) as model:
        answer = model.complete(PROMPT, max_new=TOKENS).finish().output_ids
        backend = model.description["back end"]
    mx.disable_compile()  # On the CPU it needs a C++ compiler.
    with mx.stream(cpu):
        expected = stock_logits(stock, answer).argmax(-1).tolist()
    if len(answer) == TOKENS and answer == expected:
        yield Finding("ok", f"{what} gave stock mlx-lm's {TOKENS} tokens ({backend}).")
    else:
        yield Finding(
            "failed",
            f"{what} gave {answer}, where stock mlx-lm picks {expected} ({backend}).",
            "Do not trust this back end: set DELTAFIN_BACKEND to another, and please report it.",
        )
    yield from warnings.findings
