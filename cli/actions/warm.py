"""`deltafin warm`."""

from dataclasses import dataclass
from pathlib import Path

from deltafin.cli.shell.arguments import announced_settings
from deltafin.cli.shell.output import print_json, say, warn
from deltafin.cli.shell.progress import Terminal
from deltafin.client.control.jobs import open_request, run_job
from deltafin.daemon.protocol.jobs import Warm
from deltafin.tiers.errors import InputError, StoreError
from deltafin.tiers.sizes import format_download, format_need, format_size, parse_rate, parse_size
from deltafin.tiers.system.files import NewerFormatError
from deltafin.warmer.idleness import VERSION, IdleSetting, read_idle_setting, write_idle_setting
from deltafin.warmer.warm_plan import WarmPlan, make_plan

SHOWN = 10


@dataclass(frozen=True)
class WarmOptions:
    plan: bool
    fetch: bool
    model: str | None
    traces: list[str]
    budget: str | None
    convert: bool
    rate_limit: str | None = None


def run_warm(options: WarmOptions, as_json: bool) -> None:
    if options.plan and (options.fetch or options.convert):
        raise InputError("--plan changes nothing, so it goes with neither --fetch nor --convert.")
    budget = None if options.budget is None else parse_size(options.budget)
    rate_limit = parse_rate(options.rate_limit)
    settings = announced_settings(model=options.model)
    origin, traces = settings.local_origin(), [Path(trace).expanduser() for trace in options.traces]
    plan = make_plan(settings.home, origin.name, traces, budget)
    for warning in plan.warnings:
        warn(warning)
    for line in _describe(plan, rate_limit):
        say(line) if as_json or options.fetch else print(line)
    units, fetched = plan.units if options.fetch else [], 0
    if units or options.convert:
        uses = plan.uses.tolist() if units and traces else []
        request = Warm(open_request(settings, origin), units, uses, options.convert, rate_limit)
        with Terminal() as terminal:
            done = run_job(settings, request, terminal)
        fetched = done.fetched
        for line in done.lines:
            say(line)
    size = fetched * plan.catalog.expert_size
    if units:
        say(f"Fetched {fetched:,} experts ({format_size(size)}).")
    elif plan.units and not as_json:
        print(*_table(plan), sep="\n")
        say("To fetch them, run this again with --fetch.")
    if as_json:
        experts = [{"layer": n, "expert": e, "score": round(s, 4)} for n, e, s in plan.experts()]
        result = {"experts": experts, "bytes": plan.bytes, "fetched": fetched}
        print_json(result | {"bytes_fetched": size, "expected_drop": round(plan.ranking.drop, 4)})


def _describe(plan: WarmPlan, rate_limit: int | None) -> list[str]:
    holding, ranking, size = plan.holding, plan.ranking, plan.catalog.expert_size
    absent = holding.experts_total - holding.experts_local
    if not absent:
        return [f"{holding.name} has all of its experts, so there is nothing to fetch."]
    lines = [f"{holding.name} lacks {absent:,} of its {holding.experts_total:,} experts."]
    if plan.units:
        rate = min(filter(None, (holding.rate, rate_limit)), default=None)
        lines.append(f"To fetch: {len(plan.units):,}, {format_download(plan.bytes, rate)}.")
        lines.append(f"That should cut remote reads by about {ranking.drop:.0%} on like prompts.")
    elif not (ranking.over_budget or ranking.over_cap):
        lines.append(
            "None of them has heat or is in a trace: name one with --trace, "
            f"or fetch them all with `deltafin setup {holding.name} --full`."
        )
    if ranking.replaced:
        lines.append(f"{ranking.replaced:,} colder experts are deleted, to stay within the cap.")
    if ranking.over_budget:
        need = format_need(plan.bytes + ranking.over_budget * size).replace(" ", "")
        lines.append(
            f"The budget leaves out {ranking.over_budget:,}: --budget {need} has them too."
        )
    if ranking.over_cap:
        lines.append(
            f"The install's cap leaves out {ranking.over_cap:,}: raise it with "
            f"`deltafin setup {holding.name} --cap SIZE`."
        )
    if (len(plan.units) - ranking.replaced) * holding.stored[1] > plan.free:
        lines.append(
            f"The drives have only {format_size(plan.free)} free, so the rest is left out, "
            "unless it can replace replicas, or in a streaming install colder experts."
        )
    return lines


def _table(plan: WarmPlan) -> list[str]:
    experts = plan.experts()
    lines = [f"{layer:5} {expert:7} {score:9.1f}" for layer, expert, score in experts[:SHOWN]]
    more = [f"and {len(experts) - SHOWN:,} more, which --json lists"] if experts[SHOWN:] else []
    return ["", "layer  expert     score", *lines, *more]


def set_idle(word: str, options: WarmOptions, as_json: bool) -> None:
    if word.lower() not in ("on", "off"):
        raise InputError(f"--idle: {word!r} is neither on nor off.")
    if any(vars(options).values()):
        raise InputError("--idle holds for every model and goes by heat: give it by itself.")
    settings, is_on = announced_settings(), word.lower() == "on"
    try:
        read_idle_setting(settings.home)
    except NewerFormatError:
        raise
    except StoreError:
        pass  # It is damaged, and about to be replaced.
    write_idle_setting(
        settings.home, IdleSetting(VERSION, is_on, settings.endpoint, settings.mirror_path)
    )
    say(
        "Idle warming is on: the daemon fetches hot experts while the machine is idle and on mains "
        "power. A daemon that a command started exits after ten minutes, and `deltafind install` "
        "keeps one running."
        if is_on
        else "Idle warming is off."
    )
    if as_json:
        print_json({"experts": [], "bytes": 0, "fetched": 0, "idle": is_on})
