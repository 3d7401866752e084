"""Deltafin as a library. These names are its public surface; everything else may change."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from deltafin.client.control.store_status import status
    from deltafin.client.decoding.reply import Piece, Reply
    from deltafin.client.model import Model, load
    from deltafin.client.observer import Observer
    from deltafin.client.store.expert_store import ExpertStore
    from deltafin.tiers.errors import DeltafinError
    from deltafin.warmer.replaying import replay

__all__ = [
    "DeltafinError",
    "ExpertStore",
    "Model",
    "Observer",
    "Piece",
    "Reply",
    "load",
    "replay",
    "status",
]

# Imported on first use, so that `deltafin status` does not wait for NumPy or MLX.
_MODULES = {
    "DeltafinError": "deltafin.tiers.errors",
    "ExpertStore": "deltafin.client.store.expert_store",
    "Model": "deltafin.client.model",
    "Observer": "deltafin.client.observer",
    "Piece": "deltafin.client.decoding.reply",
    "Reply": "deltafin.client.decoding.reply",
    "load": "deltafin.client.model",
    "replay": "deltafin.warmer.replaying",
    "status": "deltafin.client.control.store_status",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
