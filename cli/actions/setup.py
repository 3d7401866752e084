"""`deltafin setup`."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from deltafin.cli.actions.drives import absolute
from deltafin.cli.actions.new_model import RunCheck, check_runs, say_ready
from deltafin.cli.shell.arguments import announced_settings, confirm
from deltafin.cli.shell.output import print_json, say
from deltafin.cli.shell.progress import Terminal
from deltafin.client.control.jobs import open_request, run_job
from deltafin.daemon.protocol import Setup, SetupPlan
from deltafin.daemon.protocol.jobs import FetchTower
from deltafin.daemon.settings import Settings, load_settings
from deltafin.tiers.errors import InputError
from deltafin.tiers.installed.names import find_model, installed_models
from deltafin.tiers.names.host_share import HostShare
from deltafin.tiers.names.origin import short_name
from deltafin.tiers.sizes import format_download, format_need, format_size, parse_rate, parse_size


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
    yes: bool = False
    pack: bool = False
    images: bool = False


def set_up(model: str, options: SetupOptions, as_json: bool) -> None:
    is_full, dry_run = options.full or options.layers is not None, options.dry_run
    is_stream = options.stream or options.cap is not None
    if is_stream and is_full:
        raise InputError(
            "A streaming install fetches no experts, so --stream or --cap goes with neither "
            "--full nor --layers."
        )
    settings, plans = announced_settings(), []
    checks: list[RunCheck] = []
    origin = find_model(settings.home, model)
    spine = load_settings(spine=options.spine).spine
    request = Setup(
        replace(open_request(settings, origin), pack=settings.pack or options.pack),
        "full" if is_full else "stream" if is_stream else None,
        _layers(options.layers),
        parse_rate(options.rate_limit),
        dry_run,
        [absolute(path) for path in options.drives],
        None if options.cap is None else parse_size(options.cap),
        settings.memory,
        # Only the flag deletes: the setting may be there for a comparison.
        None if spine == "auto" or (spine == "original" and not options.spine) else spine,
        _share(options.share),
        options.prune,
        options.pack,
    )
    tower = FetchTower(request.open, request.rate_limit, dry_run, is_setup=True)
    plain = Setup(request.open, None, None, request.rate_limit, dry_run, memory=request.memory)
    # To ask for the tower of a streaming install is not to ask for all experts.
    if (
        options.images
        and replace(request, spine=options.spine) == plain
        and not origin.is_folder
        and any(each.source == origin.name for each in installed_models(settings.home))
    ):
        plans = _fetch_tower(settings, tower, is_output=dry_run and not as_json)
        if as_json:
            _print_plan(plans, None)
        return
    beside = []
    if options.images:  # First, so that a model without a tower costs no download.
        beside = _fetch_tower(settings, replace(tower, dry_run=True), dry_run and not as_json)
    if options.prune:
        _agree_to_prune(settings, request, short_name(origin.name), options.yes or dry_run)
    with Terminal() as terminal:

        def on_plan(plan: SetupPlan) -> None:
            plans.append(plan)
            for line in _describe(plan, short_name(origin.name), request):
                print(line) if dry_run and not as_json else terminal.inform(line)

        def check(name: str, folder: Path) -> int | None:
            if not (found := check_runs(name, folder, settings, measures=dry_run)):
                return None
            checks.append(found)
            if dry_run and not as_json:
                print(f"{short_name(origin.name)} will run. Family: {found.family}.")
                print(f"Beside the cache, it takes up to {format_size(found.size)} of memory.")
            return found.growth or None

        done = run_job(settings, replace(request, asks_first=True), terminal, on_plan, check)
    for line in done.lines:
        print(line) if dry_run and options.pack and not as_json else say(line)
    share = plans[0].host_share
    if not dry_run:
        if options.images and not origin.is_folder:
            _fetch_tower(settings, tower, is_output=False)
        ready = "ready" if share.is_whole else f"ready for host {share.host} of {share.hosts}"
        say_ready(settings, origin.name, ready)
    if as_json:
        _print_plan([plans[0], *beside], checks[0].path if checks else None)


def _print_plan(plans: list[SetupPlan], path: str | None) -> None:
    """The first, with the downloads of all."""
    sums = "bytes_to_fetch", "bytes_to_store"
    keys = (
        "mode",
        *sums,
        "bytes_to_free",
        "bytes_left_remote",
        "cap",
        "seconds_per_token",
        "bytes_to_build",
        "bytes_outside_share",
    )
    told = {key: getattr(plans[0], key) for key in keys}
    told |= {key: sum(getattr(plan, key) for plan in plans) for key in sums}
    share = plans[0].host_share
    print_json(told | {"share": None if share.is_whole else str(share), "path": path})


def _fetch_tower(settings: Settings, request: FetchTower, is_output: bool) -> list[SetupPlan]:
    """A folder's has no plan."""
    plans: list[SetupPlan] = []
    with Terminal() as terminal:
        done = run_job(settings, request, terminal, plans.append)
    for line in [*done.lines, *done.problems] or ["The vision tower is already here."]:
        print(line) if is_output else say(line)
    return plans


def _agree_to_prune(settings: Settings, request: Setup, name: str, yes: bool) -> None:
    """It deletes before it fetches, so a mistyped share would cost days of downloading."""
    if yes and request.host_share:
        return
    plans: list[SetupPlan] = []
    with Terminal() as terminal:
        run_job(settings, replace(request, dry_run=True), terminal, plans.append)
    plan = plans[0]
    if plan.host_share.is_whole and not request.host_share:
        raise InputError(f"--prune needs a share, and {name} has none here: add --share I/N.")
    if plan.bytes_outside_share and not yes:
        outside, lacking = plan.bytes_outside_share, plan.bytes_to_fetch + plan.bytes_left_remote
        question = f"Delete the {format_size(outside)} of {name} outside share {plan.host_share}?"
        confirm(question + f" That share still lacks {format_size(lacking)}." * bool(lacking))


def _describe(plan: SetupPlan, name: str, request: Setup) -> list[str]:
    what = "the spine of " if plan.mode == "stream" else ""
    what += "" if plan.host_share.is_whole else f"share {plan.host_share} of "
    size = plan.bytes_to_fetch
    fetch = format_download(size, plan.rate) if plan.rate and size else format_size(size)
    lines = [
        f"Mode {plan.mode}, with {format_size(plan.free)} free. To fetch for {what}{name}: {fetch}."
    ]
    if 0 < plan.bytes_to_store < size:
        lines.append(f"Packed, that takes {format_size(plan.bytes_to_store)} on the drives.")
    if plan.bytes_to_build:
        lines.append(f"To build for the {request.spine} spine: {format_size(plan.bytes_to_build)}.")
    if plan.bytes_outside_share:
        fate = "To delete" if request.prune else "Kept until you add --prune"
        lines.append(f"{fate}: {format_size(plan.bytes_outside_share)} outside the share.")
    for drive, (spine, experts) in plan.placed.items():
        lines.append(
            f"{drive} gets {format_size(spine)} of spine and {format_size(experts)} of experts."
        )
    if plan.bytes_to_copy:
        lines.append(f"To copy between drives: {format_size(plan.bytes_to_copy)}.")
    if plan.bytes_displaced:
        displaced = format_size(plan.bytes_displaced)
        lines.append(f"To make room, {displaced} of other models' replicas are deleted.")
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
    if plan.seconds_per_token == plan.overhead_s:
        lines.append("It fits in memory, so reads will not set its speed.")
    elif plan.seconds_per_token:
        whose = "its" if plan.host_share.is_whole else "this host's"
        lines.append(
            f"Projected from {whose} reads and {plan.overhead_s:.2g} s of the engine's overhead, "
            f"a token takes {plan.seconds_per_token:.3g} s."
        )
    return lines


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
