"""Which quantization methods of tools other than MLX are supported, by `quantization_config`.

It is checked before any download, and since tensors that are not supported would otherwise look
like those of a damaged checkpoint. The tensors themselves then say which format a matrix has.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from deltafin.tiers.catalog.quantized import GROUP_SIZES, LEAST_BLOCK_COLUMNS
from deltafin.tiers.errors import ModelError

_COMPRESSED = "compressed-tensors"
_FP8_FORMATS = "float-quantized", "naive-quantized", "mxfp8-quantized"
_INT4_FORMAT = "pack-quantized"
_NVFP4_SCALES = "weight_scale_2", "weight_global_scale"
"""How the name of a matrix's second scale ends, in ModelOpt and in compressed-tensors."""

Table = Mapping[str, Any]


def check_method(config: Table, name: str, published: str | None = None) -> None:
    """`published` is a method that only the model's own family reads."""
    table = config.get("quantization_config")
    if not isinstance(table, dict) or config.get("quantization"):
        return
    method, format = table.get("quant_method"), table.get("format")
    named = f"{method} {format}" if method == _COMPRESSED else method
    if named in (None, published):
        return
    if method in ("fp8", "mxfp8"):
        fault = _fp8_fault(table)
    elif method == _COMPRESSED and format in (*_FP8_FORMATS, _INT4_FORMAT, "mixed-precision"):
        fault = _compressed_fault(table)
    else:
        fault = ""
    if fault is not None:
        raise _unsupported(name, f"{named!s:.60}" + (fault and f" with {fault:.80}"))


def check_tensor_names(tensors: Iterable[str], name: str) -> None:
    """For a method that config.json need not state: NVIDIA's tool writes a file of its own."""
    if any(tensor.endswith(_NVFP4_SCALES) for tensor in tensors):
        raise _unsupported(name, "NVIDIA's NVFP4")


def _unsupported(name: str, how: str) -> ModelError:
    return ModelError(
        f"{name} is quantized with {how}, which is not supported: use the original "
        "checkpoint, or one that `mlx_lm.convert -q` wrote."
    )


def _fp8_fault(table: Table) -> str | None:
    if table.get("fmt") not in (None, "e4m3", "float8_e4m3fn"):  # MiniMax writes the last.
        return f"codes in {table['fmt']}"
    return _block_fault(table.get("weight_block_size"))


def _block_fault(block: object) -> str | None:
    """Only powers of two follow from the shapes of a matrix and its scales."""
    match block:
        case None:
            return None
        case [int(rows), int(columns)] if rows > 0 and columns >= LEAST_BLOCK_COLUMNS:
            if rows.bit_count() == columns.bit_count() == 1:
                return None
    return f"blocks of {block}"


def _compressed_fault(table: Table) -> str | None:
    # It would rotate activations too, and nothing in the tensors' shapes shows that.
    if table.get("transform_config"):
        return "transforms"
    if _table(table.get("sparsity_config")).get("format", "dense") != "dense":
        return "sparse storage"
    for group in map(_table, _table(table.get("config_groups")).values()):
        weights = _table(group.get("weights"))
        if weights and (fault := _scheme_fault(weights, group.get("format") or table["format"])):
            return fault
    return None


def _scheme_fault(weights: Table, format: object) -> str | None:
    kind, group = (
        (weights.get("num_bits", 8), weights.get("type", "int")),
        weights.get("group_size"),
    )
    if not weights.get("symmetric", True):
        return "zero points"
    # The other orders only steer the calibration, and leave the columns where they are.
    if weights.get("actorder") in (True, "group", "dynamic"):
        return "activation order"
    if kind == (8, "float") and format != _INT4_FORMAT:
        return _block_fault(weights.get("block_structure") if group in (None, -1) else [1, group])
    if kind != (4, "int") or format in _FP8_FORMATS:
        return "{}-bit {} weights".format(*kind)
    if group in (None, -1):
        return f"a scale for each {weights.get('strategy') or 'channel'}"
    return None if group in GROUP_SIZES else f"groups of {group}"


def _table(value: object) -> Table:
    return value if isinstance(value, dict) else {}
