"""Tiny K3.1 checkpoints: the reference one, and random ones of any dimensions."""

import shutil
from pathlib import Path

from support import k3_plan
from support.checkpoints import make_k3


def overlay_k31(folder: Path, shared: Path) -> Path:
    """The reference K3.1 is the reference K3 with three files laid over it."""
    folder.mkdir(parents=True, exist_ok=True)
    for part in ("k3", "k31"):
        for file in (shared / part / "tiny").iterdir():
            shutil.copyfile(file, folder / file.name)
    return folder


def make_k31(folder: Path | str, *, dsa_config: dict | None = None, **options) -> Path:
    """As `make_k3`. `dsa_config` may give only some keys."""
    return make_k3(folder, dsa_config=k3_plan.TINY_INDEXER | (dsa_config or {}), **options)
