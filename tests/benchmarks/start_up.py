"""How long `deltafin status` and `--help` take, beside a Python that only imports typer."""

import os
import subprocess
import sys
import time
from functools import partial

from benchmarks.measuring import fresh_home
from benchmarks.results import Row
from benchmarks.turns import Run, take_turns
from deltafin.client import ExpertStore
from deltafin.client.control.launch import stop_daemon
from support.real_granite import find_granite
from support.running import command

BASELINE = '`python -c "import typer"`'
ROUNDS = 10


def start_up() -> list[Row]:
    """In a home that knows Granite, so that `status` has a model to count."""
    # An installed package has its bytecode, as typer has.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with fresh_home() as home:
        ExpertStore.connect(find_granite(download=True)).close()
        rows = [_row("status-daemon", "`deltafin status` with a daemon", "status")]
        stop_daemon(home)
        rows.append(_row("status", "`deltafin status` without one", "status"))
        return [*rows, _row("help", "`deltafin --help`", "--help")]


def _row(name: str, title: str, argument: str) -> Row:
    line = command("deltafin", argument)
    listing = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    said = subprocess.run(line, env=listing, capture_output=True, text=True, check=True).stderr
    imported = {each.rpartition("|")[2].strip() for each in said.splitlines()}
    if "deltafin.cli.entry" not in imported or "mlx" in imported:
        raise SystemExit(f"{title} imports MLX, or its imports cannot be listed.")
    lines = {title: line, BASELINE: [sys.executable, "-c", "import typer"]}
    runs = take_turns({key: partial(_timed, lines[key]) for key in lines}, ROUNDS, is_quiet=True)
    ours, theirs = ([1000 / run.rate for run in each] for each in runs.values())
    return Row(
        name=name,
        title=title,
        unit="ms",
        ours=ours,
        peers={BASELINE: theirs},
        target=3.0,
        is_time=True,
        checked="It does not import MLX.",
    )


def _timed(line: list[str]) -> Run:
    started = time.perf_counter()
    subprocess.run(line, capture_output=True, check=True)
    return Run([], 1 / (time.perf_counter() - started))
