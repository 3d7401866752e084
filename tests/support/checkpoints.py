"""Writes complete, tiny, random checkpoints in each family's real names and layout."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from deltafin.tiers.folders.folder import Folder
from deltafin.tiers.installed.registry import describe
from support import family_plans, granite_plan, k3_plan
from support.chat_files import write_chat_files
from support.shards import Shard, Tensor, draw, encode, write_index, write_json
from support.vocabularies import K3_CONTROL_IDS, granite_control_ids, write_granite_tokenizer

_TORCH_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}

# Shrinks the head's rows for control ids, so that an answer is text and runs to its limit.
_CONTROL_GAIN = 0.4


def make_granite(
    folder: Path | str,
    *,
    seed: int = 0,
    dtype: str = "BF16",
    shards: int = 1,
    odd_offsets: bool = False,
    **config,
) -> Path:
    """Writes a Granite MoE into `folder`. Further keywords override keys of its config.

    `odd_offsets` leaves each header unpadded at an odd length, so that no tensor is aligned.
    """
    folder = Path(folder)
    config = granite_plan.TINY | {"torch_dtype": _TORCH_DTYPES[dtype]} | config
    planned = granite_plan.plan_shards(config, dtype, shards, odd_offsets)
    head = granite_plan.EMBEDDING if config["tie_word_embeddings"] else granite_plan.HEAD
    rng = np.random.default_rng(seed)

    def values(tensor: Tensor) -> np.ndarray:
        drawn = draw(rng, tensor)
        if tensor.name == head:
            drawn[granite_control_ids(config["vocab_size"])] *= _CONTROL_GAIN
        return drawn

    _write_shards(folder, planned, values)
    if shards > 1:
        write_index(folder, planned)
    write_granite_tokenizer(folder, config["vocab_size"])
    ids = {key: config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    write_json(folder / "generation_config.json", ids)
    write_json(folder / "config.json", config)
    return folder


def make_k3(folder: Path | str, *, seed: int = 0, mxfp4: bool = True, **text_config) -> Path:
    """Writes a Kimi K3 into `folder`. Further keywords override keys of its `text_config`.

    Unless `linear_attn_config` lists them, every fourth layer and the last are MLA.
    """
    folder = Path(folder)
    text = k3_plan.plan_config(k3_plan.TINY, mxfp4=mxfp4, **text_config)
    planned = k3_plan.plan_shards(text)
    head = k3_plan.EMBEDDING if text["tie_word_embeddings"] else k3_plan.HEAD
    rng = np.random.default_rng(seed)

    def values(tensor: Tensor) -> np.ndarray:
        drawn = k3_plan.draw_tensor(rng, tensor, text)
        if tensor.name == head:
            drawn[-K3_CONTROL_IDS:] *= _CONTROL_GAIN
        return drawn

    _write_shards(folder, planned, values)
    k3_plan.write_small_files(folder, text, planned)
    return folder


def make_family(folder: Path | str, family: str, *, seed: int = 0, **config) -> Path:
    """Writes a model of a type in `family_plans.CONFIGS`. Keywords override keys of its config."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = family_plans.CONFIGS[family] | {"model_type": family} | config
    controls = write_chat_files(folder, family, config["vocab_size"])
    head = family_plans.EMBEDDING if config["tie_word_embeddings"] else family_plans.HEAD
    rng = np.random.default_rng(seed)

    def values(tensor: Tensor) -> np.ndarray:
        drawn = draw(rng, tensor)
        if tensor.name == head:
            drawn[controls] *= _CONTROL_GAIN
        return drawn

    shard = Shard("model.safetensors", family_plans.plan(config), metadata={"format": "pt"})
    _write_shards(folder, [shard], values)
    write_json(folder / "config.json", config)
    return folder


def _write_shards(
    folder: Path, shards: list[Shard], values: Callable[[Tensor], np.ndarray]
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for shard in shards:
        with (folder / shard.file).open("wb") as file:
            file.write(shard.preamble)
            file.writelines(encode(values(tensor), tensor.dtype) for tensor in shard.tensors)


def make_partly_packing(folder: Path, plain: list[str]) -> Path:
    """A Granite whose units are large enough that packed ones take smaller slots.

    The units with the keys in `plain` do not pack, since every other weight of theirs is zero.
    """
    make_granite(folder, hidden_size=256, intermediate_size=128, num_local_experts=12)
    catalog = describe(Folder(folder), lambda done, total: None).catalog
    weights = np.memmap(folder / catalog.files[0], np.uint8)
    for unit in (unit for unit in range(len(catalog)) if catalog.key(unit) in plain):
        for _, offset, length in catalog.extents_of(unit):
            weights[offset : offset + length].view(np.uint16)[::2] = 0
    weights.flush()
    return folder
