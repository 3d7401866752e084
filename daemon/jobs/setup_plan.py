"""Works out what a setup fetches, where it goes, and what speed to expect."""

import time
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from deltafin.daemon.jobs import int8
from deltafin.daemon.jobs.balance import Layout, spare_experts
from deltafin.daemon.jobs.job import Job
from deltafin.daemon.jobs.projection import seconds_per_token
from deltafin.daemon.opening import Model
from deltafin.daemon.planner import headroom
from deltafin.daemon.protocol.jobs import Setup, SetupPlan
from deltafin.tiers import volumes
from deltafin.tiers.catalog import Indices, Kind
from deltafin.tiers.drive import Drive
from deltafin.tiers.errors import InputError
from deltafin.tiers.int8_source import is_built
from deltafin.tiers.machine import read_memory
from deltafin.tiers.models import MANIFEST
from deltafin.tiers.payload import Mask
from deltafin.tiers.sizes import GIB, MIB, format_need
from deltafin.tiers.sources import RepoSource

CAP_SHARE = 0.75
"""Of the room for experts, by default: a cache must not quietly fill a disk."""
LINK_SAMPLE = 2 * MIB
LINK_SAMPLE_S = 1.0
NOTHING: Indices = np.zeros(0, np.int64)


@dataclass(frozen=True)
class Planned:
    plan: SetupPlan
    units: Mask
    """To be fetched."""
    layout: Layout


def wanted_layers(model: Model, request: Setup) -> tuple[int, int]:
    layers = list(model.catalog.expert_ranges)
    first, last = request.layers or (layers[0], layers[-1])
    if not 0 <= first <= last <= layers[-1] or last < layers[0]:
        raise InputError(f"--layers: this model's experts are in {layers[0]}-{layers[-1]}.")
    return first, last


def plan_setup(
    model: Model,
    source: RepoSource,
    drives: list[Drive],
    request: Setup,
    to_build: Indices = NOTHING,
) -> Planned:
    """`to_build` has the sizes of the int8 units that need room too."""
    catalog, copies = model.catalog, source.copies
    sizes, absent = catalog.sizes, ~source.local()
    layers, is_spine = catalog.units["layer"][:-1], catalog.units["kind"][:-1] != Kind.EXPERT
    first, last = wanted_layers(model, request)
    units = absent & (is_spine | ((first <= layers) & (layers <= last)))
    layout = Layout(model, copies, drives, units, spare_experts(model, None, units))

    def lacking() -> int:
        both = int8.lacking(drives, np.append(sizes[units], to_build)) if len(to_build) else 0
        return max(both, layout.lacking if units.any() else 0)

    to_free = lacking()
    # To change the spine of a streaming install is not to ask for all experts.
    is_streaming = (model.folder / MANIFEST).exists() and source.install.terms.mode == "stream"
    stays = request.spine and is_streaming
    mode = request.mode or ("stream" if to_free or request.cap or stays else "full")
    cap = None
    if mode == "stream":
        units = absent & is_spine
        least = int(sizes @ (is_spine & (units | copies.mask())))
        if request.cap is not None and request.cap < least:
            raise InputError(f"--cap: the spine alone takes {format_need(least)}.")
        share = least + int(max(0, layout.room - least) * CAP_SHARE)
        cap = request.cap or source.install.terms.cap or min(catalog.total_bytes, share)
        layout = Layout(model, copies, drives, units, spare_experts(model, cap, units))
    placed = {
        drive.name: (int(sizes @ (mask & is_spine)), int(sizes @ (mask & ~is_spine)))
        for drive, mask in layout.targets.items()
        if mask.any() and len(drives) > 1
    }
    devices = {drive.space.device: drive.space.free for drive in drives if drive.takes(0, True)}
    plan = SetupPlan(
        mode,
        bytes_to_fetch=int(sizes @ units),
        bytes_to_free=to_free,
        bytes_left_remote=int(sizes @ (absent & ~units)),
        lacking=lacking(),
        free=sum(devices.values()),
        cap=cap,
        placed=placed,
        volumes={str(v): room for v, room in volumes.with_room(to_free, set(devices))}
        if to_free
        else {},
        rate=request.rate_limit or source.install.terms.rate,
        bytes_to_build=int(to_build.sum()),
    )
    return Planned(plan, units, layout)


def project(job: Job, model: Model, planned: Planned, request: Setup) -> SetupPlan:
    """Measures what is not known yet, and adds the seconds that a token's reads would take."""
    plan, catalog, source, drives = planned.plan, model.catalog, model.source, job.opener.drives
    assert isinstance(source, RepoSource)
    own = drives.own.entry.speed or drives.measure_own() or drives.own.speed
    speeds = {drive: drive.entry.speed or own for drive in planned.layout.targets}
    experts = catalog.of_kind(Kind.EXPERT)

    targets = planned.layout.targets
    placed = np.any(list(targets.values()), axis=0)

    def speed_of(units: Mask) -> float:
        shares = {drive: int(catalog.sizes @ (mask & units)) for drive, mask in targets.items()}
        total = int(catalog.sizes @ (units & placed))
        if not total:
            return max(speeds.values())
        # All drives at once, unless one of them alone has more than its share.
        seconds = total / sum(speeds[drive] for drive, share in shares.items() if share)
        others = {
            drive: total - sum(n for d, n in shares.items() if d is not drive) for drive in shares
        }
        return total / max(seconds, *(alone / speeds[drive] for drive, alone in others.items()))

    local = float((source.local() | planned.units)[experts].mean())
    if plan.cap is not None:
        local += spare_experts(model, plan.cap, planned.units) / len(experts)
    rate = source.install.terms.rate or (
        _sample_link(job, source) if plan.bytes_to_fetch or local < 1 else None
    )
    memory = read_memory()
    free = memory.available - headroom(memory.total) - catalog.bytes_of(Kind.RESIDENT) - GIB // 2
    kinds = catalog.units["kind"][:-1]
    all_speeds = speed_of(kinds == Kind.MATRIX), speed_of(kinds == Kind.EXPERT), rate or 1.0
    cache = max(0, min(request.memory or free, free))
    if request.spine == "int8" or (request.spine is None and is_built(model.folder)):
        catalog = job.opener.with_int8(model).catalog
    seconds = seconds_per_token(catalog, job.opener.top_k(model), cache, all_speeds, local)
    return replace(
        plan,
        rate=min(filter(None, (rate, request.rate_limit)), default=None),
        seconds_per_token=seconds,
    )


def _sample_link(job: Job, source: RepoSource) -> float:
    catalog, repo, done = source.catalog, source.repo(job.hub), list[int]()
    extents = [catalog.extents_of(unit)[0] for unit in catalog.of_kind(Kind.EXPERT)[:24].tolist()]
    started = time.perf_counter()

    def fetch(extent: tuple[int, int, int]) -> None:
        file, offset, length = extent
        if not done or time.perf_counter() - started < LINK_SAMPLE_S:
            done.append(len(repo.read(catalog.files[file], offset, min(length, LINK_SAMPLE))))

    job.each(extents, fetch, workers=6)
    return sum(done) / (time.perf_counter() - started)
