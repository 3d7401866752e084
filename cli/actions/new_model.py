"""What `setup` and `import` share: the check before a download, and the word at the end."""

from pathlib import Path
from typing import NamedTuple

from deltafin.cli.shell.interrupts import exit_on_interrupt
from deltafin.cli.shell.output import say
from deltafin.daemon.settings import Settings, require_true_float32
from deltafin.tiers.catalog.units import CATALOG, Catalog
from deltafin.tiers.errors import DeltafinError, ModelError
from deltafin.tiers.installed.names import name_of
from deltafin.tiers.names.origin import short_name


class RunCheck(NamedTuple):
    """How a model will run here."""

    path: str
    """`tuned` or `generic`."""
    family: str
    """In words."""
    size: int = 0
    """The client's memory, beside the cache."""
    growth: int = 0
    """The part of it that this process has not allocated."""


def check_runs(
    name: str, folder: Path, settings: Settings, measures: bool = False
) -> RunCheck | None:
    """`folder` has its description. The memory is given only if it `measures`."""
    require_true_float32()
    try:
        with exit_on_interrupt(lambda: None, at_once=True):
            from deltafin.client.engine.description import ModelFiles
            from deltafin.client.engine.memory_needs import programs_size
    except ImportError:
        return None  # A host without MLX can still hold models for others.
    try:
        files = ModelFiles(folder, settings.family == "generic")
        files.check(catalog := Catalog.load(folder / CATALOG))
        family = files.family.note or f"tuned, for {files.config['model_type']}"
        if not measures:
            return RunCheck(files.path, family)
        growth = files.expected_needs(catalog, settings.backend, settings.pack).size
        return RunCheck(files.path, family, programs_size() + growth, growth)
    except ModelError as error:
        if isinstance(error.__cause__, OSError):
            raise
        why = str(error).replace(str(folder), short_name(name))
        raise ModelError(f"{short_name(name)} cannot run, so nothing is fetched. {why}") from error


def say_ready(settings: Settings, name: str, ready: str = "ready") -> None:
    short = name_of(settings.home, name)
    place = settings.places.get("store" if settings.store else "model")
    try:
        is_default = settings.origin().name == name or not place
    except DeltafinError:
        is_default = False
    if is_default:
        say(f"{short} is {ready}, and is now the default model.")
    else:
        say(f"{short} is {ready}. It is not the default, since {place} names another.")
