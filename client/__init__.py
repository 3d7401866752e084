"""Deltafin as a library. These names are its public surface; everything else may change."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from deltafin.client.control.store_status import status as status
    from deltafin.client.decoding.answer import Candidate as Candidate
    from deltafin.client.decoding.answer import Logprob as Logprob
    from deltafin.client.decoding.answer import Piece as Piece
    from deltafin.client.decoding.answer import Stats as Stats
    from deltafin.client.decoding.reply import Reply as Reply
    from deltafin.client.model import Model as Model
    from deltafin.client.model import load as load
    from deltafin.client.observer import Observer as Observer
    from deltafin.client.store.expert_store import ExpertStore as ExpertStore
    from deltafin.client.store.routes import Routes as Routes
    from deltafin.client.text.chat import ToolCall as ToolCall
    from deltafin.tiers.errors import DeltafinError as DeltafinError
    from deltafin.warmer.replaying import replay as replay

    __version__: str

# Imported on first use, so that `deltafin status` does not wait for NumPy or MLX.
_MODULES = {
    **dict.fromkeys(("Candidate", "Logprob", "Piece", "Stats"), "client.decoding.answer"),
    **dict.fromkeys(("Model", "load"), "client.model"),
    "DeltafinError": "tiers.errors",
    "ExpertStore": "client.store.expert_store",
    "Observer": "client.observer",
    "Reply": "client.decoding.reply",
    "Routes": "client.store.routes",
    "ToolCall": "client.text.chat",
    "replay": "warmer.replaying",
    "status": "client.control.store_status",
}
__all__ = sorted(_MODULES)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> object:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("deltafin")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"deltafin.{_MODULES[name]}"), name)
