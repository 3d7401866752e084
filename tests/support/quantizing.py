"""Quantizes a checkpoint with mlx-lm's own code, as `mlx_lm.convert -q` does."""

import shutil
from pathlib import Path

import mlx.core as mx
from mlx_lm.utils import load_model, quantize_model, save_config, save_model


def quantize(source, folder, bits=4, group=64, mode="affine", dtype=None, own=None) -> Path:
    """The tokenizer's files are copied, since loading them would import transformers.

    `own(path, module)` gives a module's settings, True for the common ones, or False for none.
    """
    folder = Path(shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*")))
    model, config = load_model(Path(source), lazy=True)
    if dtype:
        model.set_dtype(getattr(mx, dtype))
    model, config = quantize_model(model, config, group, bits, mode, quant_predicate=own)
    save_model(folder, model)
    save_config(config, folder / "config.json")
    return folder
