"""Tiny K3.1 checkpoints: the reference one, and random ones of any dimensions."""

import contextlib
import shutil
from pathlib import Path
from unittest import mock

import numpy as np

from deltafin.client.kernels import mlx_cores, native_cores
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


@contextlib.contextmanager
def selections():
    """Lists the indexers' choices in the block, as (position, the chosen ones in rising order)."""
    made = []

    def watched(module):
        def pick(index, part, keys, past, real=module.pick_positions):
            chosen = real(index, part, keys, past)
            made.extend(enumerate(np.sort(np.array(chosen)).tolist(), past + part.start))
            return chosen

        return mock.patch.object(module, "pick_positions", pick)

    with watched(mlx_cores), watched(native_cores):
        yield made


def by_position(made) -> dict[int, list]:
    """Each position's choices, in the order of the layers."""
    found = {}
    for position, chosen in made:
        found.setdefault(position, []).append(chosen)
    return found
