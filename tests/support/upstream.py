"""Writes a K3 checkpoint in the layout of upstream Deltafin's folder."""

import json
import re
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np

_EXPERT = re.compile(r".*layers\.(\d+)\.block_sparse_moe\.experts\.(\d+)\.(w\d)\.weight_(p|s).*")
_ORDER = ("w1_p", "w1_s", "w2_p", "w2_s", "w3_p", "w3_s")


def write_upstream(checkpoint: Path, root: Path, form=lambda layer, expert: "bin") -> Path:
    """`form` gives `bin`, `npz`, or None for an expert that was never fetched."""
    meta, resident, folder = root / "k3-meta", root / "k3-resident/tensors", root / "k3-experts"
    for path in (meta, resident, folder):
        path.mkdir(parents=True)
    inventory, experts = {}, defaultdict(dict)
    for path in sorted(checkpoint.iterdir()):
        if path.suffix != ".safetensors":
            if "index" not in path.name:
                shutil.copy(path, meta)
            continue
        data = path.read_bytes()
        length = int.from_bytes(data[:8], "little")
        header = json.loads(data[8 : 8 + length])
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = offsets = entry.pop("data_offsets")
            inventory[name] = entry | {"offsets": offsets, "shard": path.name, "hlen": length}
            raw = data[8 + length + start : 8 + length + end]
            if match := _EXPERT.fullmatch(name):
                array = np.frombuffer(raw, np.uint8).reshape(entry["shape"])
                experts[int(match[1]), int(match[2])][f"{match[3]}_{match[4]}"] = array
            else:
                (resident / name).write_bytes(raw)
    (meta / "tensor_inventory_offsets.json").write_text(json.dumps(inventory))
    for (layer, expert), arrays in experts.items():
        path = folder / f"L{layer}-E{expert}.{form(layer, expert)}"
        if path.suffix == ".bin":
            path.write_bytes(b"".join(arrays[name].tobytes() for name in _ORDER))
        elif path.suffix == ".npz":
            np.savez(path, **arrays)
    return root
