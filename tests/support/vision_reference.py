"""The tower and projector in float64, whole and in the order of their definition."""

import math

import numpy as np


def embeddings(patches, tensors, tower):
    """From patches [down, across, 3, y, x], floats by their names, and a `vision_config`."""
    down, across = patches.shape[:2]
    count, heads, merge = down * across, tower["vt_num_attention_heads"], tower["merge_kernel_size"]
    width = tower["qkv_hidden_size"] // heads

    def weight(name):
        return tensors[f"{name}.weight"].astype(np.float64)

    def norm(x, name, epsilon=2.0**-23):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + epsilon) * weight(name)

    table = weight("vision_tower.patch_embed.pos_emb")
    x = np.einsum("dacyx,wcyx->daw", patches, weight("vision_tower.patch_embed.proj"))
    x += np.einsum(
        "di,aj,ijw->daw", _stretch(len(table), down), _stretch(table.shape[1], across), table
    )
    x = x.reshape(count, -1)
    turns = np.empty((down, across, width // 2), complex)
    for j, row, column in np.ndindex(width // 4, down, across):
        turns[row, column, 2 * j : 2 * j + 2] = np.exp(
            1j * np.array([column, row]) * 10000 ** (-4 * j / width)
        )
    for layer in range(tower["vt_num_hidden_layers"]):
        block = f"vision_tower.encoder.blocks.{layer}"
        fused = norm(x, f"{block}.norm0") @ weight(f"{block}.wqkv").T
        q, k, v = fused.reshape(count, 3, heads, width).transpose(1, 2, 0, 3).copy()
        q, k = ((each.view(complex) * turns.reshape(count, -1)).view(float) for each in (q, k))
        scores = np.exp(q @ k.swapaxes(1, 2) / math.sqrt(width))
        mixed = scores / scores.sum(-1, keepdims=True) @ v
        x += np.hstack(mixed) @ weight(f"{block}.wo").T
        up = norm(x, f"{block}.norm1") @ weight(f"{block}.mlp.fc0").T
        up *= (1 + np.tanh(math.sqrt(2 / math.pi) * (up + 0.044715 * up**3))) / 2
        x += up @ weight(f"{block}.mlp.fc1").T
    x = norm(x, "vision_tower.encoder.final_layernorm").reshape(down, across, -1)
    joined = [
        x[top : top + merge[0], left : left + merge[1]].ravel()
        for top in range(0, down, merge[0])
        for left in range(0, across, merge[1])
    ]
    up = np.array(joined) @ weight("mm_projector.proj.0").T
    up *= (1 + np.vectorize(math.erf)(up / math.sqrt(2))) / 2
    out = up @ weight("mm_projector.proj.2").T
    return norm(out, "mm_projector.post_norm", tower.get("projector_ln_eps", 1e-5))


def _stretch(size, count):
    """The matrix [count, size] of linear interpolation."""
    at = (np.arange(count) + 0.5) * size / count - 0.5
    return np.stack([np.interp(at, np.arange(size), one) for one in np.eye(size)], axis=1)
