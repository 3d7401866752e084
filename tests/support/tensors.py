"""Reads a checkpoint's raw tensors with the safetensors library, as an independent check."""

import json
from pathlib import Path

import safetensors


def raw_tensors(folder: Path) -> dict[str, bytes]:
    return {
        name: bytes(tensor["data"])
        for shard in sorted(folder.glob("*.safetensors"))
        for name, tensor in safetensors.deserialize(shard.read_bytes())
    }


def k3_expert(tensors: dict[str, bytes], layer: int, number: int) -> dict[str, bytes]:
    prefix = f"language_model.model.layers.{layer}.block_sparse_moe.experts.{number}."
    return {name.removeprefix(prefix): data for name, data in tensors.items() if prefix in name}


def as_bytes(views) -> dict[str, bytes]:
    return {name: view.tobytes() for name, view in views.items()}


def edit_header(shard: Path, edit) -> None:
    data = shard.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    edit(header)
    text = json.dumps(header).encode()
    shard.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


def edit_json(path: Path, **changes) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def without_tensor(name: str):
    """A way to spoil a checkpoint's folder, as is `with_config`."""
    return lambda folder: edit_header(folder / "model.safetensors", lambda header: header.pop(name))


def with_config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)
