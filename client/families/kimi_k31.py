"""Kimi K3.1: K3, with an indexer that picks the positions to which an MLA layer attends."""

from dataclasses import replace
from typing import Any

from deltafin.client.blocks.indexer import Indexer
from deltafin.client.families import kimi_k3
from deltafin.client.families.configs import require

_SIZES = ("index_num_heads", "index_head_dim", "index_topk")
_LARGEST = 1 << 31


def _stock(config: dict[str, Any]) -> Any:
    """mlx-lm has no K3.1, so its K3 is given the indexers."""
    model = kimi_k3.FAMILY.stock(config)
    args, dsa = model.args.text_config, config.get("text_config", config).get("dsa_config")
    if not isinstance(dsa, dict):
        raise ValueError("dsa_config is missing, or is no table")
    require(dsa, index_rope_dim=0, index_k_norm_type="layernorm", index_topk_freq=1)
    for key in _SIZES:
        if type(dsa.get(key)) is not int or not 0 < dsa[key] < _LARGEST:
            raise ValueError(f"dsa_config has no usable {key}")
    if args.q_lora_rank is None:
        raise ValueError("the indexer needs a q_lora_rank")
    for layer in _indexed(dsa.get("dsa_layers"), model):
        layer.self_attn.indexer = Indexer(args, *(dsa[key] for key in _SIZES))
    return model


def _indexed(numbers: object, model: Any) -> list[Any]:
    if not isinstance(numbers, list) or not all(type(number) is int for number in numbers):
        raise ValueError("dsa_layers is no list of layers")
    layers = dict(enumerate(model.layers, 1))
    # A model that was cut short may still list the layers that it lost.
    listed = model.args.text_config.linear_attn_config.get("full_attn_layers") or ()
    for number in numbers:
        if layers[number].is_linear if number in layers else number not in listed:
            raise ValueError(f"dsa_layers has {number}, which is no MLA layer, counting from 1")
    return [layer for number, layer in layers.items() if number in numbers]


FAMILY = replace(kimi_k3.FAMILY, stock=_stock)
