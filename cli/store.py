"""The commands that change or check the store."""

import re
import sys
from typing import Literal

import typer

from deltafin.cli.shell import announced_settings, print_json, say
from deltafin.cli.terminal import Terminal
from deltafin.client.jobs import open_request, run_job
from deltafin.daemon.protocol import Remove, Setup, SetupPlan, Verify
from deltafin.tiers.census import census
from deltafin.tiers.errors import InputError, ModelError
from deltafin.tiers.names import Origin, find_origin, short_name
from deltafin.tiers.sizes import format_need, format_size, parse_size


def set_up(
    model: str,
    full: bool,
    stream: bool,
    layers: str | None,
    rate_limit: str | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    if stream and (full or layers):
        raise InputError(
            "--stream fetches no experts, so it goes with neither --full nor --layers."
        )
    mode: Literal["full", "stream"] | None = "stream" if stream else None
    mode = "full" if full or layers else mode
    limit = None if rate_limit is None else parse_size(rate_limit.removesuffix("/s"))
    settings, origin, plans = announced_settings(), find_origin(model), []
    request = Setup(open_request(settings, origin), mode, _layers(layers), limit, dry_run)
    with Terminal() as terminal:

        def on_plan(plan: SetupPlan) -> None:
            plans.append(plan)
            for line in _describe(plan, short_name(origin.name)):
                print(line) if dry_run and not as_json else terminal.inform(line)

        done = run_job(settings, request, terminal, on_plan)
    for line in done.lines:
        say(line)
    if not dry_run:
        say(f"{short_name(origin.name)} is ready, and is now the default model.")
    if as_json:
        keys = "mode", "bytes_to_fetch", "bytes_to_free", "bytes_left_remote"
        print_json({key: getattr(plans[0], key) for key in keys})


def _describe(plan: SetupPlan, name: str) -> list[str]:
    what = "the spine of " if plan.mode == "stream" else ""
    lines = [
        f"Mode {plan.mode}: {format_size(plan.bytes_to_fetch)} to fetch for {what}{name}, "
        f"with {format_size(plan.free)} free."
    ]
    if plan.bytes_left_remote:
        lines.append(f"Experts of {format_size(plan.bytes_left_remote)} come when they are needed.")
    if plan.bytes_to_free:
        lines.append(f"For --full, free {format_need(plan.bytes_to_free)}.")
    return lines


def _layers(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d{1,9})\s*(?:[-\u2013]\s*(\d{1,9})\s*)?", text)
    if not match:
        raise InputError(f"--layers: {text!r} is not a range like 1-40.")
    return int(match[1]), int(match[2] or match[1])


def verify(model: str | None, repair: bool) -> None:
    settings = announced_settings()
    if model is None:
        origins = [Origin(holding.source) for holding in census(settings.home)]
    else:
        origins = [find_origin(model)]
    if not origins:
        say("No model is installed.")
    is_sound = True
    for origin in origins:
        name = short_name(origin.name)
        try:
            with Terminal() as terminal:
                done = run_job(settings, Verify(open_request(settings, origin), repair), terminal)
            lines, problems = done.lines, done.problems
        except ModelError as error:
            if model is not None:
                raise
            lines, problems = [], [str(error)]
        print("\n".join(f"{name}: {line}" for line in (*lines, *problems)))
        if problems and not repair and not origin.is_folder:
            say("`deltafin verify --repair` fetches what is damaged again.")
        is_sound = is_sound and not problems
    if not is_sound:
        raise typer.Exit(1)


def remove(model: str, yes: bool) -> None:
    settings = announced_settings()
    holdings = census(settings.home)
    # By the name that `status` shows first, since a folder may be gone by now.
    known = [holding for holding in holdings if model in (holding.name, holding.source)]
    origin = Origin(known[0].source) if known else find_origin(model)
    known = [holding for holding in holdings if holding.source == origin.name]
    if not known:
        raise ModelError(f"{model} is not installed: `deltafin status` lists what is.")
    size = format_size(sum(holding.bytes_total - holding.bytes_missing for holding in known))
    question = f"Delete the {size} that was downloaded of {model}?"
    if origin.is_folder:
        question = f"Forget {origin.name}? The folder itself stays as it is."
    if not yes and not (sys.stdin and sys.stdin.isatty()):
        raise InputError(f"{question} There is no terminal to ask on: pass --yes.")
    if not yes:
        typer.confirm(question, abort=True, err=True)
    with Terminal() as terminal:
        run_job(settings, Remove(open_request(settings, origin)), terminal)
    say(f"{model} is removed.")
