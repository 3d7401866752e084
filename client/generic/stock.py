"""Finds and builds mlx-lm's model for a config.json. No code of a checkpoint is ever imported."""

import ast
import contextlib
import copy
import functools
import importlib
import importlib.resources
from dataclasses import MISSING, fields
from typing import Any

from mlx.utils import tree_map

from deltafin.client.generic.graphs import blank
from deltafin.client.generic.refusals import FAULTS, UnsupportedError

_ROTARY = ("rope_theta", "partial_rotary_factor")
# What transformers 5 renames, and what it leaves out where its own model has no choice.
_EARLIER_KINDS = {"linear_attention": "mamba", "full_attention": "attention"}
_UNSAID = {
    "moe_layer_freq": 1,
    "scoring_func": "sigmoid",
    "shared_intermediate_size": 0,
    "topk_method": "noaux_tc",
}


def module_name(config: dict[str, Any]) -> str:
    """Of the file in mlx_lm.models."""
    kind, named = str(config.get("model_type")), config.get("architectures") or []
    tables = _remappings()
    by_architecture = tables["MODEL_ARCHITECTURE_REMAPPING"]
    for architecture in named if isinstance(named, list) else [named]:
        if found := by_architecture.get((kind, str(architecture))):
            return found
    name = tables["MODEL_REMAPPING"].get(kind, kind)
    # transformers gives the language model that it saves without its vision tower such a type.
    return name if _exists(name) else name.removesuffix("_text")


def stock_model(config: dict[str, Any]) -> Any:
    """Its weights are zeros that take no memory."""
    if config.get("model_file"):
        raise UnsupportedError("it needs code of its own (model_file), which is never run")
    name = module_name(config)
    module = importlib.import_module(f"mlx_lm.models.{name}") if _exists(name) else None
    if module is None or not hasattr(module, "Model"):
        raise UnsupportedError("the installed mlx-lm does not have that type")
    config = _with_needed(_as_mlx_lm_reads(config), module.ModelArgs)
    try:
        model = module.Model(module.ModelArgs.from_dict(copy.deepcopy(config)))
    except ValueError:
        if not isinstance(kinds := config.get("layer_types"), list):
            raise
        config["layer_types"] = [_EARLIER_KINDS.get(kind, kind) for kind in kinds]
        model = module.Model(module.ModelArgs.from_dict(config))
    # Each random one's graph would reach back through all that were drawn before it.
    model.update(tree_map(lambda array: blank(array.shape, array.dtype), model.parameters()))
    model.eval()
    return model


def _exists(name: str) -> bool:
    files = importlib.resources.files("mlx_lm.models").iterdir()
    return any(file.name == f"{name}.py" for file in files)


@functools.cache
def _remappings() -> dict[str, dict[Any, str]]:
    """Read from the source, since importing that module imports transformers, for seconds."""
    source = importlib.resources.files("mlx_lm.models").joinpath("../utils.py").read_text("utf-8")
    return {
        name: ast.literal_eval(node.value)
        for node in ast.parse(source).body
        if isinstance(node, ast.Assign)
        and (name := getattr(node.targets[0], "id", "")).endswith("_REMAPPING")
    }


def _as_mlx_lm_reads(value: Any) -> Any:
    """Undoes what transformers 5 does to a config, where mlx-lm would take defaults in silence."""
    if isinstance(value, list):
        return [_as_mlx_lm_reads(each) for each in value]
    if not isinstance(value, dict):
        return value
    if set(value) == {"__float__"}:
        return float(value["__float__"])
    table = {key: _as_mlx_lm_reads(each) for key, each in value.items()}
    rope = table.get("rope_parameters")
    if isinstance(rope, dict) and "rope_theta" in rope:
        table = {key: rope[key] for key in _ROTARY if key in rope} | table
        kind = rope.get("type") or rope.get("rope_type", "default")
        scaling = None if kind == "default" else rope | {"type": kind}
        table["rope_scaling"] = table.get("rope_scaling") or scaling
    kinds = table.get("layer_types")
    if isinstance(kinds, list) and set(map(str, kinds)) == set(_EARLIER_KINDS):
        table.setdefault("full_attention_interval", kinds.index("full_attention") + 1)
    return table


def _with_needed(config: dict[str, Any], args: Any) -> dict[str, Any]:
    """With the keys that mlx-lm cannot do without."""
    unsaid: dict[str, Any] = dict(_UNSAID)
    with contextlib.suppress(*FAULTS):
        unsaid["head_dim"] = config["hidden_size"] // config["num_attention_heads"]
    needed = {each.name for each in fields(args) if each.default is MISSING}
    return {key: value for key, value in unsaid.items() if key in needed} | config
