"""The models that a request may name. A name is only ever compared, so none opens a path."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from deltafin.client.server.errors import ApiError
from deltafin.daemon.settings import Settings
from deltafin.tiers.errors import ModelError
from deltafin.tiers.installed.architecture import context_of
from deltafin.tiers.installed.names import InstalledModel
from deltafin.tiers.installed.registry import CONFIG, parse_config
from deltafin.tiers.names.addresses import is_hosted, plain_name
from deltafin.tiers.names.origin import Origin, short_name

UPSTREAM_NAME = "deltafin-kimi-k3"
MOST_SUGGESTED = 10


@dataclass(frozen=True)
class ListedModel:
    name: str
    source: str
    """A repo, a folder's path, or a model on another host."""
    is_loaded: bool = False
    thinks: bool | None = None
    """None until it has been loaded."""
    context: int | None = None


def served_name(source: str) -> str:
    """Of the default model, whatever else is installed."""
    return short_name(plain_name(source))


def listing(default: str, installed: Sequence[InstalledModel]) -> list[ListedModel]:
    """The default first. It keeps its names, so another that has one of them goes by its id."""
    taken = {name.lower() for name in _names_of_default(default)}
    models = [ListedModel(served_name(default), default)]
    for each in installed:
        if each.source != default:
            name = f"{each.name}-{each.id[:6]}" if each.name.lower() in taken else each.name
            models.append(ListedModel(name, each.source, context=_stated_context(each.folder)))
    return models


def is_default_name(name: str | None, default: str) -> bool:
    return not name or name.lower() in map(str.lower, _names_of_default(default))


def named(
    name: str | None, models: Sequence[ListedModel], installed: Sequence[InstalledModel]
) -> ListedModel | None:
    if not name or is_default_name(name, models[0].source):
        return models[0]
    sources = {model.source: model for model in models}
    # In rising order of precedence.
    names = {plain_name(source).lower(): source for source in sources if "/" in plain_name(source)}
    names |= {each.name.lower(): each.source for each in installed}
    names |= {source.lower(): source for source in sources if not is_place(source)}
    names |= {model.name.lower(): model.source for model in models}
    return sources.get(name) or sources.get(names.get(name.lower(), ""))


def is_place(name: str | None) -> bool:
    """A path or an address, which the APIs do not take even for an installed model."""
    return bool(name and (Origin(name).is_folder or is_hosted(name)))


def not_found(name: str | None, models: Sequence[ListedModel]) -> ApiError:
    names = " or ".join(repr(model.name) for model in models[:MOST_SUGGESTED])
    more = " or another from /v1/models" * (len(models) > MOST_SUGGESTED)
    message = (
        f"The model {name!r:.100} is not served here: name {names}{more}, or install it with "
        "`deltafin setup` or `deltafin import`."
    )
    return ApiError(message, "model", "model_not_found", 404)


def settings_for_other(settings: Settings, source: str) -> Settings:
    """Without what was meant for the default model, and may not suit another."""
    return replace(
        settings,
        model=source,
        store=None,
        spine=settings.spine if settings.spine == "original" else "auto",
        draft=settings.draft if settings.draft in ("off", "ngram") else "auto",
        trace_path=None,
    )


def _names_of_default(source: str) -> tuple[str, ...]:
    return served_name(source), plain_name(source), UPSTREAM_NAME


def _stated_context(folder: Path) -> int | None:
    with contextlib.suppress(OSError, ModelError):
        return context_of(parse_config((folder / CONFIG).read_bytes(), CONFIG))
    return None
