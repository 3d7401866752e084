"""Measures this machine: its drives, its memory, and decoding as a share of what they allow."""

import contextlib
import dataclasses
import time
from collections import Counter
from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path

from deltafin.client.diagnostics.bottleneck import Bottleneck, MeasuredDecoding, find_limit
from deltafin.client.diagnostics.memory_speed import device_speed, memory_speed
from deltafin.client.machine import describe_machine
from deltafin.client.model import Model, load_with
from deltafin.client.observer import Observer
from deltafin.client.profile import Phase
from deltafin.daemon.settings import Settings
from deltafin.tiers.census import Holding, survey
from deltafin.tiers.drives.drive_set import DriveSet
from deltafin.tiers.drives.speed import Sample, measure, read_speed, sample_of
from deltafin.tiers.errors import InputError, ModelError
from deltafin.tiers.home import Home
from deltafin.tiers.installed.install import Install
from deltafin.tiers.names.addresses import is_hosted
from deltafin.tiers.names.origin import Origin, is_repo, short_name
from deltafin.tiers.sizes import format_size

DRIVE_S, MEMORY_S, WARM_S, DECODE_S = 2.0, 1.0, 5.0, 10.0
FEWEST_TOKENS = 2
MOST_TOKENS = 200
MOST_MISSING = 10_000_000_000
"""A model that lacks more is decoded only on request, since one token may download gigabytes."""
OPENINGS = (
    "Chapter 1. The harbour was",
    "To make good bread, first",
    "The history of the telescope",
    "A drive stores data by",
)
"""Short, since a long prompt reads most of a large model. The next is used if a text ends."""


@dataclass
class Bench:
    """Speeds are bytes a second."""

    machine: dict[str, str]
    memory_speed: float
    drive_speeds: dict[str, float] = field(default_factory=dict)
    drives_together: float | None = None
    model: str | None = None
    decoding: MeasuredDecoding | None = None
    limit: Bottleneck | None = None
    note: str | None = None
    """Why nothing was decoded."""


def run_bench(settings: Settings, tokens: int | None, observer: Observer) -> Bench:
    """Without `tokens`, as many as take about ten seconds, and at least two."""
    home, origin = settings.home, settings.origin()
    name = short_name(origin.name)
    holding = find_holding(home, origin)
    is_absent = is_repo(origin.name) and not holding
    remedy = f"run `deltafin setup {name}` first"
    if is_absent and (settings.model or tokens):
        raise InputError(f"{name} is not installed, and a benchmark installs nothing: {remedy}.")
    if origin.is_folder and not (Path(origin.name) / "config.json").is_file():
        raise ModelError(f"{name} has no config.json: name the folder that holds the checkpoint.")

    for warning in settings.warnings:
        observer.warn(warning)
    observer.inform("Measuring the memory and the drives.")
    bench = Bench(describe_machine(), memory_speed(MEMORY_S))
    is_here = not is_hosted(origin.name)
    samples = _samples(home, origin, holding, observer) if is_here else []
    _measure_drives(bench, samples)
    if is_here and not samples:
        with contextlib.suppress(OSError):  # A full or read-only drive takes no sample.
            speed = measure(home.root)
            bench.drive_speeds, bench.drives_together = {str(home.root): speed}, speed
    if is_absent:
        bench.note = f"No model is installed, so nothing was decoded: {remedy}."
        return bench
    bench.model = name
    if holding and holding.revision and holding.bytes_missing > MOST_MISSING and not tokens:
        bench.note = (
            f"{format_size(holding.bytes_missing)} of {name} is not local, so decoding would "
            "download weights and time the network: `--tokens 2` does so all the same."
        )
        return bench

    # Drafts would make the figure depend on the text, which is no part of the user's own work.
    plain = dataclasses.replace(settings, draft="off", saved_state=0, trace="off", warnings=())
    with load_with(plain, observer) as model:
        bench.machine = model.description
        bench.decoding = _decode(model, tokens, observer)
    if bench.decoding.bytes_per_token["drive"]:
        _measure_drives(bench, samples)
    if model.info.is_on_gpu:
        bench.memory_speed = max(bench.memory_speed, device_speed(MEMORY_S))
    bench.limit = find_limit(bench.decoding, name, bench.drives_together, bench.memory_speed)
    if bench.limit.share > 1:
        observer.warn(
            "Decoding beat the measured limit, so the machine's speed varied meanwhile: "
            "close other programs, and run it again."
        )
    return bench


def find_holding(home: Home, origin: Origin) -> Holding | None:
    return next((each for each in survey(home).holdings if each.source == origin.name), None)


def _samples(
    home: Home, origin: Origin, holding: Holding | None, observer: Observer
) -> list[Sample]:
    """One for each drive or folder that holds weights of the model."""
    places = {origin.name: [Path(origin.name)]} if origin.is_folder else {}
    if holding:
        drives = DriveSet(home, is_writer=False)
        drives.look(())
        for drive in drives.all:
            if drive.is_up:
                places.setdefault(drive.name, []).append(drive.root / holding.id)
            elif drive.problem:
                observer.warn(drive.problem)
        if not holding.is_place_away:
            imports = Install(home.models / holding.id).record.imports
            places |= {each.path: [Path(each.path)] for each in imports}
    samples = (sample_of(name, folders) for name, folders in places.items())
    return [sample for sample in samples if sample.blocks]


def _measure_drives(bench: Bench, samples: list[Sample]) -> None:
    """Keeps the best of this and earlier figures, since a limit is what they can do at best."""
    known = bench.drive_speeds
    for sample in samples:
        known[sample.name] = max(known.get(sample.name, 0), read_speed([sample], DRIVE_S))
    # Drives may share a bus, and folders a drive, so their speeds do not add up.
    together = read_speed(samples, DRIVE_S) if len(samples) > 1 else 0
    bench.drives_together = max(together, bench.drives_together or 0, *known.values()) or None


def _decode(model: Model, wanted: int | None, observer: Observer) -> MeasuredDecoding:
    """The first tokens fill the cache, and do not count."""
    total, count = Counter[str](), 0
    with contextlib.closing(token_costs(model, [])) as costs:
        observer.inform("Decoding without drafts. The first tokens fill the cache, untimed.")
        started = time.monotonic()
        for warmed, _ in enumerate(costs, 1):
            if time.monotonic() > started + WARM_S or warmed >= (wanted or MOST_TOKENS):
                break
        for cost in costs:
            total.update(cost)
            count += 1
            by_time = min(count / FEWEST_TOKENS, total["microseconds"] / 1e6 / DECODE_S)
            done = count / wanted if wanted else max(by_time, count / MOST_TOKENS)
            observer.progress("Decoding", min(done, 1), 1)
            if done >= 1:
                break
    if not count:
        raise ModelError("This model ends every text at once, so its decoding cannot be timed.")
    sizes = {tier: total[tier] // count for tier in ("memory", "drive", "remote")}
    elapsed = total["microseconds"]
    waiting, overhead_s = total["waiting"] / elapsed, total["overhead"] / 1e6 / count
    return MeasuredDecoding(count, count * 1e6 / elapsed, sizes, waiting, overhead_s)


def token_costs(model: Model, ids: list[int]) -> Generator[Counter[str]]:
    """For each decoded token: its bytes by tier, its microseconds, and those that made nothing.

    `ids` gets all the tokens.
    """
    for opening in OPENINGS:
        with contextlib.closing(model.complete(opening, max_new=None)) as reply:
            before, first = None, len(ids)
            for _ in reply:
                ids[first:] = reply.output_ids
                stats, phases = reply.stats, reply.profile.get("decode", {})
                spent = Counter({name: stats.passes * phases[name]["seconds"] for name in phases})
                times = {"microseconds": stats.decode_s, "overhead": spent[Phase.OVERHEAD]}
                times["waiting"] = spent[Phase.SPINE_WAIT] + spent[Phase.EXPERT_WAIT]
                now = Counter(stats.bytes | {key: round(1e6 * s) for key, s in times.items()})
                if before is not None and now != before:
                    yield now - before
                before = now
