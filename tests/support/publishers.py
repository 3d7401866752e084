"""Gives the parameters of mlx-lm's models the names and the order of axes that publishers use."""

import re

import mlx.core as mx
from mlx_lm.models.mla import MultiLinear
from mlx_lm.models.switch_layers import SwitchGLU, SwitchMLP

_NUMBERED = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_UNGATED = {"fc1": "up_proj", "fc2": "down_proj"}
_VISUAL = {r"^language_model\.model\.": "model.language_model.", r"^language_model\.lm": "lm"}
_BAILING = {r"gate\.gate_proj": "gate"}


def _each(names=None, group="experts"):
    """A tensor for each expert."""

    def experts(block, stacks):
        return {
            f"{block}.{group}.{number}.{(names or {}).get(matrix, matrix)}.{part}": array
            for (matrix, part), stack in stacks.items()
            for number, array in enumerate(stack)
        }

    return experts


def _fused(first="experts.gate_up_proj", second="experts.down_proj", is_transposed=False):
    def experts(block, stacks):
        gate, up, down = (stacks[matrix, "weight"] for matrix in _NUMBERED)
        found = {f"{block}.{first}": mx.concatenate([gate, up], axis=1), f"{block}.{second}": down}
        return {key: each.swapaxes(1, 2) if is_transposed else each for key, each in found.items()}

    return experts


_GRANITE = _fused("input_linear.weight", "output_linear.weight")
_GEMMA = _fused("gate_up_proj", "down_proj")
# By file of mlx_lm.models: how its experts lie, and what else has another name. With None, the
# experts stay as mlx-lm has them. The others have `_each()` and no other names.
_STYLES = {
    "bailing_hybrid": (_each(), _BAILING),
    "bailing_moe": (_each(), _BAILING),
    "bailing_moe_linear": (_each(), _BAILING),
    "gemma4": (_GEMMA, _VISUAL),
    "gemma4_text": (_GEMMA, {}),
    "granitemoe": (_GRANITE, {}),
    "granitemoehybrid": (_GRANITE, {}),
    "kimi_linear": (
        _each(_NUMBERED),
        {r"mlp\.e_score": "mlp.gate.e_score", r"(layers\.[1-9])\.mlp": r"\1.block_sparse_moe"},
    ),
    "laguna": (_each(), {r"gate\.proj": "gate", r"gate\.e_score": "experts.e_score"}),
    "lfm2_moe": (_each(_NUMBERED), _NUMBERED),
    "llama4": (_fused(is_transposed=True), {}),
    "longcat_flash_ngram": (_each(), {r"ngram_embeddings\.word_embeddings": "embed_tokens"}),
    "minimax": (_each(_NUMBERED), {}),
    "minimax_m3_vl": (_each(_NUMBERED), {}),
    "mistral3": (_fused(), {}),
    "mistral4": (_fused(), {}),
    "mixtral": (_each(_NUMBERED), {}),
    "nemotron_h": (_each(_UNGATED), {}),
    "phimoe": (_each(_NUMBERED), {}),
    "phixtral": (_each(group="mlp"), {}),
    "qwen3_5_moe": (_fused(), _VISUAL),
    "qwen3_vl_moe": (_fused(is_transposed=True), _VISUAL),
    "step3p5": (
        None,
        {
            r"mlp\.switch_mlp": "moe",
            r"mlp\.gate\.gate": "moe.gate",
            r"mlp\.gate\.router_bias": "moe.router_bias",
            r"mlp\.share_expert": "share_expert",
        },
    ),
}
_AS_MLX_LM = ("dbrx", "deepseek_v41", "gpt_oss", "muse_spark", "prism_hadamard_qwen35", "qwen3_5")
"""Refused whatever their names, published in a format that only a tuned family reads, or dense."""


def published(name, model, tensors):
    if name in _AS_MLX_LM:
        return tensors
    (experts, renames), tensors = _STYLES.get(name, (_each(), {})), dict(tensors)
    for path, module in model.named_modules():
        parent = path.rpartition(".")[0]
        if experts and isinstance(module, SwitchGLU | SwitchMLP):
            keys = [key for key in tensors if key.startswith(f"{path}.")]
            tensors |= experts(parent, {tuple(k.split(".")[-2:]): tensors.pop(k) for k in keys})
        elif isinstance(module, MultiLinear) and path.endswith(".embed_q"):
            keys = tensors.pop(f"{path}.weight").swapaxes(1, 2)
            both = mx.concatenate([keys, tensors.pop(f"{parent}.unembed_out.weight")], axis=1)
            tensors[f"{parent}.kv_b_proj.weight"] = both.flatten(0, 1)
    found = {}
    for key, array in tensors.items():
        is_taps = re.search(r"conv(1d)?\.weight", key) and array.ndim == 3
        for pattern, replacement in (renames | {r"_conv\.conv\.": "_conv1d."}).items():
            key = re.sub(pattern, replacement, key)
        found[key] = array.swapaxes(1, 2) if is_taps else array
    return found
