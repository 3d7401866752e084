"""Keeps a pre-norm layer in NumPy on the native back end, which saves it every MLX sync.

mlx-lm's layer still runs: it only calls its modules and adds their results, which NumPy arrays
allow as well as MLX's.
"""

from typing import Any


def can_stay_on_host(layer: Any, backend: str) -> bool:
    if backend != "native":
        return False
    # Imported here, since the native kernels may be missing.
    from deltafin.client.blocks.rotary_attention import RotaryAttention

    return RotaryAttention.can_replace(layer.self_attn)


def move_to_host(layer: Any, width: int, scale: float, window: int = 0) -> Any:
    """Replaces the layer's norms, and returns its attention for heads of that `width`."""
    from deltafin.client.blocks.host_norm import HostNorm
    from deltafin.client.blocks.rotary_attention import RotaryAttention

    layer.input_layernorm = HostNorm(layer.input_layernorm)
    layer.post_attention_layernorm = HostNorm(layer.post_attention_layernorm)
    return RotaryAttention(layer.self_attn, width, scale, window)
