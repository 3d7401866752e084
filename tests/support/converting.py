"""Converts a checkpoint of floats to FP8 or INT4, as their publishers' tools would store it.

It shares no code with the product, so the floats that it says the codes stand for are a reference.
"""

import json
import re
import shutil
from pathlib import Path

import numpy as np

from support.native import E4M3, as_stored, pack_codes
from support.tensors import edit_json

LINEAR = r".*(proj\w*|_linear|\.w[123])(\.weight)?"
"""Publishers leave the embedding, the head and the routers as they are."""


def to_e4m3(values):
    """The nearest codes, with ties to even. Scaled so, a float32's top bits are the code."""
    bits = (np.abs(values).clip(max=448) * np.float32(2.0**-120)).view(np.uint32)
    return ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20).astype(np.uint8) | np.uint8(128) * (
        values < 0
    )


def _as_scales(wanted, dtype):
    if dtype in ("U8", "F8_E8M0"):
        powers = np.ceil(np.log2(wanted))
        return (powers + 127).astype(np.uint8), np.exp2(powers)
    stored, exact = as_stored(wanted, dtype.lower())
    return stored, exact.astype(np.float32)


class Fp8:
    """A side of `block` that is None spans the matrix. `compressed` takes that tool's names."""

    def __init__(self, block=(128, 128), scales="F32", compressed=False):
        self._block, self._scales, self._compressed = block, scales, compressed
        self.config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": list(block)}
        if compressed:
            strategy = "block" if block[1] else "channel" if block[0] else "tensor"
            weights = {"num_bits": 8, "type": "float", "strategy": strategy}
            weights["block_structure"] = list(block) if block[1] else None
            self.config = _compressed_config("float-quantized", weights)

    def __call__(self, name, values):
        """The tensors by name, and what gives the floats that they stand for."""
        (*stack, m, k), peaks = values.shape, np.abs(values)
        down, across = self._block[0] or m, self._block[1] or k
        for axis, size, step in ((-1, k, across), (-2, m, down)):
            peaks = np.maximum.reduceat(peaks, range(0, size, step), axis)
        scales, exact = _as_scales(np.maximum(peaks, 1e-12) / np.float32(448), self._scales)
        exact = exact.repeat(down, -2)[..., :m, :].repeat(across, -1)[..., :k]
        codes = to_e4m3(values / exact)
        tensors = {name: ("F8_E4M3", codes)}
        if self._compressed:
            scales = scales if any(self._block) else scales.reshape(stack)
            tensors[name.replace(".weight", ".input_scale")] = "F32", np.full(1, 3, np.float32)
        tensors[name + ("_scale" if self._compressed else "_scale_inv")] = self._scales, scales
        return tensors, lambda: E4M3[codes] * exact


class Int4:
    def __init__(self, group=32, scales="BF16"):
        self._group, self._scales = group, scales
        weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": group}
        self.config = _compressed_config("pack-quantized", weights)

    def __call__(self, name, values):
        groups = values.reshape(*values.shape[:-1], -1, self._group)
        scales, exact = _as_scales(np.abs(groups).max(-1) / np.float32(7.5), self._scales)
        codes = np.rint(groups / exact[..., None]).clip(-8, 7)
        words = pack_codes(codes.reshape(-1, values.shape[-1]).astype(int) + 8, 4)
        tensors = {
            f"{name}_packed": ("I32", words.reshape(*values.shape[:-1], -1)),
            f"{name}_scale": (self._scales, scales),
            f"{name}_shape": ("I32", np.array(values.shape, np.int32)),
        }
        return tensors, lambda: (codes * exact[..., None]).reshape(values.shape)


def _compressed_config(format, weights):
    weights |= {"symmetric": True, "actorder": None, "dynamic": False}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def convert(source, folder, format, only=LINEAR, expanded=None) -> Path:
    """Converts the matrices whose names match. `expanded` gets the same weights in float32."""
    for target in filter(None, (folder, expanded)):
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors*"))
    converted, floats = {}, {}
    for name, dtype, data in _read(Path(source)):
        if data.ndim not in (2, 3) or "conv1d" in name or not re.fullmatch(only, name):
            converted[name] = floats[name] = dtype, data
            continue
        values = (data.astype(np.uint32) << 16).view("f") if dtype == "BF16" else data.astype("f")
        tensors, exact = format(name, values)
        converted |= tensors
        if expanded:
            floats[name] = "F32", exact().astype(np.float32)
    _write(Path(folder), converted)
    edit_json(Path(folder) / "config.json", quantization_config=format.config)
    if expanded:
        _write(Path(expanded), floats)
    return Path(folder)


def _read(folder):
    for shard in sorted(folder.glob("*.safetensors")):
        data = np.memmap(shard, np.uint8, "r")
        base = 8 + int.from_bytes(data[:8], "little")
        for name, entry in json.loads(bytes(data[8:base])).items():
            if name != "__metadata__":
                (start, end), dtype = entry["data_offsets"], entry["dtype"]
                items = data[base + start : base + end].view(
                    {"BF16": "u2", "F16": "f2", "F32": "f4"}[dtype]
                )
                yield name, dtype, np.asarray(items).reshape(entry["shape"])


def _write(folder, tensors):
    """In the safetensors library's order: wide types first, and then by name."""
    header, end = {}, 0
    for name in sorted(tensors, key=lambda name: (-tensors[name][1].itemsize, name)):
        dtype, data = tensors[name]
        header[name] = {
            "dtype": dtype,
            "shape": data.shape,
            "data_offsets": [end, end + data.nbytes],
        }
        end += data.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(tensors[name][1].tobytes() for name in header)
