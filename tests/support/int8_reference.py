"""The int8 spine made from whole tensors, apart from the code that makes it by units."""

import re
import shutil
from pathlib import Path

import numpy as np
import safetensors

_MATRIX = re.compile(r"(?<!res)(?<!kv_b)_proj(_with_mqa)?\.weight$|lm_head")


def _matrices(folder: Path) -> dict[str, np.ndarray]:
    tensors = {
        name: tensor
        for shard in sorted(folder.glob("*.safetensors"))
        for name, tensor in safetensors.deserialize(shard.read_bytes())
        if name.startswith(("language_model.", "model.", "lm_head"))
    }
    is_tied = not any("lm_head" in name for name in tensors)
    return {
        name: (np.frombuffer(tensor["data"], "<u2").astype("<u4") << 16)
        .view("<f4")
        .reshape(tensor["shape"])
        for name, tensor in tensors.items()
        if _MATRIX.search(name) or (is_tied and "embed_tokens" in name)
    }


def rounded(folder: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The codes and scales of each large BF16 matrix."""
    found = {}
    for name, matrix in _matrices(folder).items():
        steps = np.abs(matrix).max(axis=1) / 127
        steps = np.where(steps > 0, steps, 1)
        found[name] = np.round(matrix / steps[:, None]).astype("i1"), steps.astype("<f2")
    return found


def rounded_spine(folder: Path) -> dict[str, bytes]:
    """The files of upstream's k3-resident-int8/tensors."""
    return {
        name + suffix: array.tobytes()
        for name, arrays in rounded(folder).items()
        for suffix, array in zip((".i8", ".sc"), arrays, strict=True)
    }


def write_rounded(folder: Path, target: Path) -> Path:
    """A copy of the checkpoint with its int8 spine's values in float32, for stock mlx-lm."""
    import mlx.core as mx

    values = {
        name: mx.array(codes * scales.astype(np.float32)[:, None])
        for name, (codes, scales) in rounded(folder).items()
    }
    shutil.copytree(folder, target)
    for shard in folder.glob("*.safetensors"):
        tensors = {name: values.get(name, old) for name, old in mx.load(str(shard)).items()}
        mx.save_safetensors(str(target / shard.name), tensors)
    return target
