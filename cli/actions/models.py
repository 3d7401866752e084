"""`deltafin list`, `use` and `show`. None of them needs a daemon."""

import shlex
from dataclasses import asdict, replace
from typing import Any

from deltafin.cli.shell.arguments import announced_settings
from deltafin.cli.shell.output import print_json, say, warn
from deltafin.cli.views.models import details, table
from deltafin.daemon.settings import Settings
from deltafin.tiers.census import Holding, census
from deltafin.tiers.errors import DeltafinError, ModelError
from deltafin.tiers.home import Home
from deltafin.tiers.installed.architecture import read_architecture
from deltafin.tiers.installed.default_model import choose_default
from deltafin.tiers.installed.install import Install
from deltafin.tiers.installed.names import find_model, installed_models, name_of
from deltafin.tiers.names.addresses import is_hosted
from deltafin.tiers.names.origin import Origin, short_name


def list_models(as_json: bool) -> None:
    settings = announced_settings()
    holdings, default = _holdings(settings.home), _default(settings)
    if as_json:
        print_json({"models": [_as_dict(holding, default) for holding in holdings]})
    elif holdings:
        print("\n".join(table(holdings, default)))
        for holding in holdings:
            if holding.problem:
                warn(f"{holding.name}: {holding.problem}")
        if default and all(holding.source != default for holding in holdings):
            say(f"The default, {short_name(default)}, is not installed here: see `deltafin use`.")
    else:
        say(
            "No model is installed. `deltafin setup granite` fetches a small one, and "
            "`deltafin import FOLDER` uses weights that you have."
        )


def use_model(model: str) -> None:
    settings = announced_settings()
    holding = _named(settings.home, model)
    choose_default(settings.home, holding.source)
    place = _overriding_place(settings)
    if place and _default(settings) != holding.source:
        warn(f"{place} overrides this choice: remove it, and {holding.name} is the default.")
    else:
        say(f"{holding.name} is now the default model.")
    if holding.problem:
        warn(f"{holding.name}: {holding.problem}")


def print_default() -> None:
    settings = announced_settings()
    print(name_of(settings.home, settings.origin().name))
    if place := _overriding_place(settings):
        say(f"It is set by {place}.")


def show_model(model: str | None, as_json: bool) -> None:
    settings = announced_settings()
    home = settings.home
    holding = _named(home, settings.origin().name if model is None else model)
    folder, default = home.models / holding.id, _default(settings)
    try:
        architecture = read_architecture(folder)
    except DeltafinError as error:
        raise ModelError(f"{holding.name}: {holding.problem or error}") from error
    in_place = [each.path for each in Install(folder).record.imports]
    in_place = [holding.source] if Origin(holding.source).is_folder else in_place
    built = [form.name for form, state in holding.forms.items() if state == "built"]
    spine = built[0] if built and settings.spine in ("auto", built[0]) else "original"
    if as_json:
        places = {"folders": in_place, "bytes_on_drives": holding.bytes_on_drives}
        print_json(_as_dict(holding, default) | asdict(architecture) | {"spine": spine} | places)
    else:
        print("\n".join(details(holding, architecture, spine, in_place, default)))


def _holdings(home: Home) -> list[Holding]:
    """One for each model, under its short name. A folder that has changed has older ones too."""
    best_last = sorted(census(home), key=lambda holding: not holding.problem)
    holdings = {holding.source: holding for holding in best_last}
    names = {model.source: model.name for model in installed_models(home)}
    named = (replace(each, name=names.get(each.source, each.name)) for each in holdings.values())
    return sorted(named, key=lambda holding: holding.name.lower())


def _named(home: Home, model: str) -> Holding:
    if is_hosted(model):
        raise ModelError(f"{model} is on another host: name one that `deltafin list` shows here.")
    holdings = {holding.source: holding for holding in _holdings(home)}
    # A folder that is absent now is still known by its path.
    source = model if model in holdings else find_model(home, model).name
    if source in holdings:
        return holdings[source]
    if hidden := next((each for each in holdings.values() if each.name == model), None):
        raise ModelError(
            f"Here {model} means the folder {source}, which is not installed: name the installed "
            f"model by its path, {hidden.source}."
        )
    name = short_name(source)
    raise ModelError(
        f"{name} is not installed: `deltafin setup {shlex.quote(name)}` installs it, and "
        "`deltafin list` shows what is."
    )


def _default(settings: Settings) -> str | None:
    """A default that is broken must not hide the models that could replace it."""
    try:
        return settings.origin().name
    except DeltafinError as error:
        place = _overriding_place(settings)
        warn(f"{place}: {error}" if place else str(error))
        return None


def _overriding_place(settings: Settings) -> str | None:
    return settings.places.get("store" if settings.store else "model")


def _as_dict(holding: Holding, default: str | None) -> dict[str, Any]:
    """Keys that `status` has mean the same here, but for a folder's name."""
    keys = "name", "source", "revision", "family", "mode", "share", "bytes_total", "bytes_missing"
    fields = {key: getattr(holding, key) for key in (*keys, "problem")}
    return fields | {"is_default": holding.source == default}
