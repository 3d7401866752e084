"""The tensors that make up a quantized matrix, and which of MLX's modes are supported.

`NAME.weight` holds the codes, and its companions hold a scale, or an offset, for each group of a
row or each block of rows. As in mlx-lm, bits and sizes follow from these shapes and the model's.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from deltafin.tiers.errors import ModelError

MLX_CODES, FP8_CODES, INT4_CODES = "U32", "F8_E4M3", "I32"
CODE_DTYPES = MLX_CODES, FP8_CODES, INT4_CODES
COMPANIONS = ".scales", ".biases", "_scale_inv", ".weight_scale"
"""How their names end."""
BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)
LEAST_BLOCK_COLUMNS = 32

# Each mode's group sizes and bits, with the default first.
_MODES = {
    "affine": ((64, *GROUP_SIZES), (4, *BITS)),
    "mxfp4": ((32,), (4,)),
    "mxfp8": ((32,), (8,)),
    "nvfp4": ((16,), (4,)),
}
# Activations and the KV cache stay float32, and a matrix's shape is in the config.
_UNUSED = ".input_scale", "activation_scale", ".k_scale", ".v_scale", ".weight_shape"


def is_unused(name: str) -> bool:
    """Whether it is a tensor of a quantized checkpoint that no unit holds."""
    return name.endswith(_UNUSED)


def spine_name(name: str, dtype: str) -> str:
    """In the catalog. INT4's `weight_packed` is called `weight`, as every other matrix is."""
    is_packed = dtype == INT4_CODES and name.endswith(".weight_packed")
    return name.removesuffix("_packed") if is_packed else name


def companions_of(matrix: str, dtype: str = MLX_CODES) -> list[str]:
    """The names that they can have."""
    if dtype == MLX_CODES:
        return [matrix.removesuffix(".weight") + suffix for suffix in (".scales", ".biases")]
    return [f"{matrix}_scale_inv", f"{matrix}_scale"]


def block_shift(size: int, blocks: int) -> int | None:
    """The least n for which blocks of 2^n, the last perhaps short, cut `size` into that many.

    With two or more there is no other, so whole blocks of a matrix tell the same n as all of it.
    """
    shift = max(0, -(-size // max(blocks, 1)) - 1).bit_length()
    return shift if -(-size >> shift) == blocks else None


def check_quantization(config: Mapping[str, Any], name: str) -> None:
    """Refuses what no back end multiplies, before anything is downloaded."""
    for table in _tables(config):
        mode, *grouping = _grouping(table)
        if table.get("global_scale"):
            raise _unsupported(name, "with global scales")
        if mode not in _MODES:
            raise _unsupported(name, f"in the mode {mode}")
        if any(value not in known for value, known in zip(grouping, _MODES[mode], strict=True)):
            raise _unsupported(name, "to {1} bits in groups of {0}".format(*grouping))


def affine_groupings(config: Mapping[str, Any]) -> list[tuple[int, int]]:
    """Each group size and bits that a checked config names."""
    groupings = map(_grouping, _tables(config))
    return sorted({(size, bits) for mode, size, bits in groupings if mode == "affine"})


def _tables(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The settings of the model, then of each module that has its own."""
    if not (table := config.get("quantization")):
        return
    if not isinstance(table, dict):
        raise ModelError("config.json has no usable quantization: download the checkpoint again.")
    yield table
    yield from (own for own in table.values() if isinstance(own, dict))


def grouping_of(
    config: Mapping[str, Any], module: str, expert_layer: int | None = None
) -> tuple[str, int, int]:
    """Of one module in a checked config. An expert's is named within the expert."""
    table = config.get("quantization") or {}
    if expert_layer is not None:
        ends = f".switch_mlp.{module}", f".experts.{module}"
        paths = (key for key in table if f".layers.{expert_layer}." in key and key.endswith(ends))
        module = next(paths, module)
    own = table.get(module)
    return _grouping(own if isinstance(own, dict) else table)


def _grouping(table: Mapping[str, Any]) -> tuple[str, Any, Any]:
    mode = str(table.get("mode", "affine"))
    sizes, bits = _MODES.get(mode, _MODES["affine"])
    return mode, table.get("group_size") or sizes[0], table.get("bits") or bits[0]


def _unsupported(name: str, how: str) -> ModelError:
    return ModelError(
        f"{name} was quantized by MLX {how}, which is not supported: use the original "
        "checkpoint, or one that `mlx_lm.convert -q` wrote with its default settings."
    )
