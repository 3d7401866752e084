"""`deltafin doctor`: prints each finding as it comes."""

import shutil
import sys
import textwrap
from collections import Counter

import msgspec
import typer

from deltafin.cli.shell.output import print_json
from deltafin.client.diagnostics.doctor import CHECKS, examine
from deltafin.client.machine import describe_machine
from deltafin.tiers.errors import InputError

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}
_INDENT = 19


def run_doctor(names: list[str], as_json: bool) -> None:
    known = [check.name for check in CHECKS]
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"There is no check {unknown[0]!r}: choose from {', '.join(known)}.")
    machine, findings = describe_machine(), []
    if not as_json:
        print(*(f"{key:<11}{value}" for key, value in machine.items()), "", sep="\n", flush=True)
    for check in CHECKS:
        if check.name in (names or known):
            _show_waiting(f"{'...':<8}{check.name}")
            found = list(examine(check))
            _show_waiting("")
            findings += found
            for finding in () if as_json else found:
                state = typer.style(f"{finding.state:<8}", _COLOURS[finding.state])
                typer.echo(f"{state}{check.name:<11}{_filled(finding.detail)}")
                if finding.remedy:
                    typer.echo(f"{'':<8}{'  remedy':<11}{_filled(finding.remedy)}")
    states: Counter[str] = Counter(finding.state for finding in findings)
    if as_json:
        checks = msgspec.to_builtins(findings)
        print_json({"ok": not states["failed"], "machine": machine, "checks": checks})
    else:
        print("", ", ".join(f"{states[state]} {state}" for state in _COLOURS), sep="\n")
    if states["failed"]:
        raise typer.Exit(1)


def _filled(text: str) -> str:
    width = max(20, shutil.get_terminal_size((100, 24)).columns - _INDENT)
    lines = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
    return f"\n{'':<{_INDENT}}".join(lines)


def _show_waiting(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r{text:<{_INDENT}}\r", end="", file=sys.stderr, flush=True)
