"""Asks before something is deleted."""

import sys

import typer

from deltafin.tiers.errors import InputError


def confirm(question: str) -> None:
    """Returns only if the answer is yes."""
    if not (sys.stdin and sys.stdin.isatty()):
        raise InputError(f"{question} There is no terminal to ask on: pass --yes.")
    typer.confirm(question, abort=True, err=True)
