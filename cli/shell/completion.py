"""What the shell offers for a flag or an argument at the Tab key."""

import contextlib
from collections.abc import Callable

Completer = Callable[[], list[str]]
"""Gives all choices. typer keeps those that start with what is typed."""


def installed_names() -> list[str]:
    # Any message would land in the middle of the user's line.
    with contextlib.suppress(Exception):
        from deltafin.daemon.settings import find_home  # `--help` does not need these.
        from deltafin.tiers.installed.names import installed_models

        return [model.name for model in installed_models(find_home())]
    return []


def model_names() -> list[str]:
    """An alias needs no install."""
    from deltafin.tiers.names.origin import ALIASES

    return sorted({*installed_names(), *ALIASES})


def repo_names() -> list[str]:
    from deltafin.tiers.names.origin import ALIASES, is_repo

    return [name for name in model_names() if name in ALIASES or is_repo(name)]


def choices_in(metavar: str) -> Completer | None:
    """The words of a metavar like `auto|off|MODEL`."""
    parts = metavar.split("|")
    words = [part for part in parts if part.isalnum() and part.islower()]
    if "MODEL" in parts:
        return lambda: [*words, *model_names()]
    return (lambda: words) if words else None
