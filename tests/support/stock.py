"""Runs a checkpoint through stock mlx-lm, with all weights in memory, as the reference."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

# Before MLX is imported: otherwise some GPUs multiply float32 at reduced precision.
os.environ["MLX_ENABLE_TF32"] = "0"

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model, save_config, save_model

from deltafin.client.generic.graphs import uncompiled


def load_stock(folder: Path | str) -> nn.Module:
    """mlx-lm's own model for `folder`, in float32. MXFP4 experts stay packed."""
    model, _ = load_model(Path(folder), lazy=True)
    model.set_dtype(mx.float32)
    mx.eval(model.parameters())
    return model


def resave(folder: Path, target: Path) -> Path:
    """The checkpoint in the names that `mlx_lm.convert` gives it."""
    model, config = load_model(folder, lazy=True)
    weights = shutil.ignore_patterns("*.safetensors*")
    shutil.copytree(folder, target, ignore=weights, dirs_exist_ok=True)
    save_model(target, model)
    save_config(config, target / "config.json")
    return target


def stock_greedy(
    folder: Path | str, prompt_ids: Sequence[int], max_new: int
) -> tuple[list[int], np.ndarray]:
    """The greedy ids, a stop id included, and the logits [steps, vocab] that chose them."""
    model = load_stock(folder)
    stop_ids = _stop_ids(Path(folder))
    cache = make_prompt_cache(model)
    ids, logits = [], []
    fed = [int(id_) for id_ in prompt_ids]
    # On the CPU, so that the reference is the same on every machine.
    with uncompiled(), mx.stream(mx.cpu):
        for _ in range(max_new):
            logits.append(np.array(model(mx.array([fed]), cache=cache)[0, -1]))
            fed = [int(logits[-1].argmax())]
            ids += fed
            if ids[-1] in stop_ids:
                break
    return ids, np.array(logits, np.float32)


def _stop_ids(folder: Path) -> list[int]:
    for path in (folder / "generation_config.json", folder / "config.json"):
        stop = json.loads(path.read_bytes()).get("eos_token_id") if path.exists() else None
        if stop is not None:
            return stop if isinstance(stop, list) else [stop]
    return []
