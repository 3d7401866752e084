"""A home's models by their names. Completion asks at every key, so it needs no NumPy."""

import difflib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from deltafin.tiers.errors import DeltafinError, ModelError
from deltafin.tiers.home import Home
from deltafin.tiers.installed.manifest import Manifest, read_manifests, sources_in
from deltafin.tiers.names.origin import ALIASES, Origin, find_origin, short_name
from deltafin.tiers.names.short_names import folder_called, short_names


@dataclass(frozen=True)
class InstalledModel:
    name: str
    """The alias, a folder's short name, or else the repo."""
    source: str
    """The repo, or the folder's absolute path. Unlike `name`, no path can hide it."""
    family: str
    id: str
    folder: Path
    """Has its config, catalog and tokenizer."""


def installed_models(home: Home) -> list[InstalledModel]:
    """Sorted by name. It reads only the home, so a folder among them may be absent."""
    manifests = sorted(read_manifests(home.models), key=_last_change)
    latest = {each.name: each for each in manifests}  # A folder that changed has several.
    names = short_names({source: each.is_tagged for source, each in latest.items()})
    models = (
        InstalledModel(names[source], source, each.family, each.id, home.models / each.id)
        for source, each in latest.items()
    )
    return sorted(models, key=lambda model: model.name.lower())


def find_model(home: Home, model: str) -> Origin:
    """As `find_origin`, and where that finds nothing, the installed folder of that short name."""
    try:
        return find_origin(model)
    except ModelError as error:
        sources = sources_in(home.models)
        if folder := folder_called(model, sources):
            return Origin(folder)
        if close := _closest(model, short_names(sources).values()):
            raise ModelError(f"{error} Did you mean {close}?") from error
        raise


def name_of(home: Home, source: str) -> str:
    """What `deltafin list` calls that model, if it is installed."""
    return short_names(sources_in(home.models)).get(source) or short_name(source)


def names_a_model(home: Home, word: str) -> bool:
    """Whether it is an alias, or a name of an installed model. It never raises."""
    if word.lower() in ALIASES:
        return True
    try:
        models = installed_models(home)
    except (DeltafinError, OSError):
        return False
    return any(word.lower() == model.name.lower() or word == model.source for model in models)


def _closest(word: str, names: Collection[str]) -> str | None:
    if not word or "/" in word:
        return None
    word = word.lower().partition(":")[0]  # Ollama's names end in a tag.
    close = [name for name in sorted(names) if word and word in name.lower()]
    return next(iter(close or difflib.get_close_matches(word, names, n=1)), None)


def _last_change(manifest: Manifest) -> int:
    return max((stamp[1] for stamp in manifest.stamps.values() if stamp), default=0)
