"""The commands that change or check the store."""

import re
import shlex
import sys
from dataclasses import dataclass

import typer

from deltafin.cli.drives import absolute
from deltafin.cli.output import print_json, say
from deltafin.cli.shell import announced_settings
from deltafin.cli.terminal import Terminal
from deltafin.client.decoding.saved_files import forget_removed
from deltafin.client.jobs import open_request, run_job
from deltafin.daemon.protocol import Remove, Setup, SetupPlan, Verify
from deltafin.daemon.protocol.jobs import ForgetImport, Import
from deltafin.daemon.settings import load_settings, upstream_root
from deltafin.tiers.census import census, survey
from deltafin.tiers.errors import InputError, ModelError, StoreError
from deltafin.tiers.health import UNREADABLE
from deltafin.tiers.host_share import HostShare
from deltafin.tiers.names import Origin, find_origin, short_name
from deltafin.tiers.recognition import recognise
from deltafin.tiers.sizes import format_download, format_need, format_size, parse_size


@dataclass(frozen=True)
class SetupOptions:
    full: bool
    stream: bool
    drives: list[str]
    cap: str | None
    layers: str | None
    rate_limit: str | None
    dry_run: bool
    spine: str | None = None
    share: str | None = None
    prune: bool = False


def set_up(model: str, options: SetupOptions, as_json: bool) -> None:
    is_full, dry_run = options.full or options.layers is not None, options.dry_run
    is_stream = options.stream or options.cap is not None
    if is_stream and is_full:
        raise InputError(
            "A streaming install fetches no experts, so --stream or --cap goes with neither "
            "--full nor --layers."
        )
    settings, origin, plans = announced_settings(), find_origin(model), []
    spine = load_settings(spine=options.spine).spine
    request = Setup(
        open_request(settings, origin),
        "full" if is_full else "stream" if is_stream else None,
        _layers(options.layers),
        None if options.rate_limit is None else parse_size(options.rate_limit.removesuffix("/s")),
        dry_run,
        [absolute(path) for path in options.drives],
        None if options.cap is None else parse_size(options.cap),
        settings.memory,
        # Only the flag deletes: the setting may be there for a comparison.
        "int8" if spine == "int8" else "original" if options.spine and spine != "auto" else None,
        _share(options.share),
        options.prune,
    )
    with Terminal() as terminal:

        def on_plan(plan: SetupPlan) -> None:
            plans.append(plan)
            for line in _describe(plan, short_name(origin.name), options.prune):
                print(line) if dry_run and not as_json else terminal.inform(line)

        done = run_job(settings, request, terminal, on_plan)
    for line in done.lines:
        say(line)
    share = plans[0].host_share
    if not dry_run:
        ready = "ready" if share.is_whole else f"ready for host {share.host} of {share.hosts}"
        say(f"{short_name(origin.name)} is {ready}, and is now the default model.")
    if as_json:
        keys = (
            "mode",
            "bytes_to_fetch",
            "bytes_to_free",
            "bytes_left_remote",
            "cap",
            "seconds_per_token",
            "bytes_to_build",
            "bytes_outside_share",
        )
        told = {key: getattr(plans[0], key) for key in keys}
        print_json(told | {"share": None if share.is_whole else str(share)})


def _describe(plan: SetupPlan, name: str, prune: bool) -> list[str]:
    what = "the spine of " if plan.mode == "stream" else ""
    what += "" if plan.host_share.is_whole else f"share {plan.host_share} of "
    size = plan.bytes_to_fetch
    fetch = format_download(size, plan.rate) if plan.rate and size else format_size(size)
    lines = [
        f"Mode {plan.mode}, with {format_size(plan.free)} free. To fetch for {what}{name}: {fetch}."
    ]
    if plan.bytes_to_build:
        lines.append(f"To build for the int8 spine: {format_size(plan.bytes_to_build)}.")
    if plan.bytes_outside_share:
        fate = "To delete" if prune else "Kept until you add --prune"
        lines.append(f"{fate}: {format_size(plan.bytes_outside_share)} outside the share.")
    for drive, (spine, experts) in plan.placed.items():
        lines.append(
            f"{drive} gets {format_size(spine)} of spine and {format_size(experts)} of experts."
        )
    if plan.bytes_left_remote:
        cap = f", and the install grows up to {format_size(plan.cap)} (--cap)" if plan.cap else ""
        lines.append(
            f"Experts of {format_size(plan.bytes_left_remote)} come when they are needed{cap}."
        )
    if plan.bytes_to_free:
        lines.append(f"For --full, free {format_need(plan.bytes_to_free)}.")
    for volume, room in plan.volumes.items():
        lines.append(
            f"Or add --drive {shlex.quote(volume)}, which has room for {format_size(room)}."
        )
    if plan.seconds_per_token:
        whose = "its" if plan.host_share.is_whole else "this host's"
        lines.append(
            f"Projected from {whose} reads alone, a token takes {plan.seconds_per_token:.3g} s."
        )
    elif plan.seconds_per_token == 0:
        lines.append("It fits in memory, so reads will not set its speed.")
    return lines


def import_folder(path: str | None, model: str | None, convert: bool, forget: bool) -> None:
    settings, path = announced_settings(), upstream_root() if path is None else path
    if not path:
        raise InputError("Name the folder to import, or set DELTAFIN_ROOT.")
    if forget:
        if model or convert:
            raise InputError("--forget goes with neither --model nor --convert.")
        with Terminal() as terminal:
            say(run_job(settings, ForgetImport(absolute(path)), terminal).lines[0])
        return
    found = recognise(path, model)
    folder = str(found.folder)
    target = open_request(settings, Origin(found.repo or folder))
    request = Import(target, folder, found.kind, found.revision, found.is_guess, convert)
    with Terminal() as terminal:
        done = run_job(settings, request, terminal)
    for line in done.lines:
        say(line)
    say(f"{short_name(done.model or folder)} is ready, and is now the default model.")


def _share(text: str | None) -> HostShare | None:
    try:
        return None if text is None else HostShare.parse(text)
    except InputError as error:
        raise InputError(f"--share: {error}") from None


def _layers(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d{1,9})\s*(?:[-\u2013]\s*(\d{1,9})\s*)?", text)
    if not match:
        raise InputError(f"--layers: {text!r} is not a range like 1-40.")
    return int(match[1]), int(match[2] or match[1])


def verify(model: str | None, repair: bool, refetch: bool) -> None:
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
                done = run_job(
                    settings, Verify(open_request(settings, origin), repair, refetch), terminal
                )
            lines, problems = done.lines, done.problems
        except ModelError as error:
            if model is not None:
                raise
            lines, problems = [], [str(error)]
        print("\n".join(f"{name}: {line}" for line in (*lines, *problems)))
        if any(" damaged" in p or " differs" in p or " missing" in p for p in problems) and not (
            repair or origin.is_folder
        ):
            say("`deltafin verify --repair` fetches what is damaged again.")
        is_sound = is_sound and not problems
    if not is_sound:
        raise typer.Exit(1)


def remove(model: str, yes: bool) -> None:
    settings = announced_settings()
    found = survey(settings.home)
    holdings = found.holdings
    # By the name that `status` shows first, since a folder may be gone by now.
    known = [holding for holding in holdings if model in (holding.name, holding.source)]
    origin = Origin(known[0].source) if known else find_origin(model)
    known = [holding for holding in holdings if holding.source == origin.name]
    if not known:
        raise ModelError(f"{model} is not installed: `deltafin status` lists what is.")
    away = [drive for drive in found.drives if drive.state in UNREADABLE]
    if away and not origin.is_folder:
        raise StoreError(f"{away[0].problem} Its part of {model} could not be deleted.")
    size = format_size(sum(sum(holding.bytes_on_drives.values()) for holding in known))
    question = f"Delete the {size} that was downloaded of {model}?"
    if any(holding.bytes_in_place for holding in known):
        question += " What was imported stays as it is."
    if origin.is_folder:
        question = f"Forget {origin.name}? The folder itself stays as it is."
    if any(holding.int8 for holding in known):
        question += " Its int8 spine is deleted."
    if not yes and not (sys.stdin and sys.stdin.isatty()):
        raise InputError(f"{question} There is no terminal to ask on: pass --yes.")
    if not yes:
        typer.confirm(question, abort=True, err=True)
    with Terminal() as terminal:
        run_job(settings, Remove(open_request(settings, origin)), terminal)
    forget_removed(settings.home.states, settings.home.models)
    say(f"{model} is removed.")
