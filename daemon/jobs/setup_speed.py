"""Measures what a dry run does not know yet, and says what speed to expect."""

import time
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from deltafin.daemon.cache.budget import Budget
from deltafin.daemon.jobs.balance import spare_experts
from deltafin.daemon.jobs.context import JobContext
from deltafin.daemon.jobs.setup_plan import SetupWork
from deltafin.daemon.models.open_model import OpenModel
from deltafin.daemon.protocol.jobs import Setup, SetupPlan
from deltafin.tiers.catalog.packing import Packing
from deltafin.tiers.catalog.payload import Mask
from deltafin.tiers.catalog.units import Catalog, Indices, Kind
from deltafin.tiers.drives.drive import Drive
from deltafin.tiers.drives.drive_set import measured
from deltafin.tiers.drives.speed import read_speed, sample_of
from deltafin.tiers.sizes import GIB, MIB
from deltafin.tiers.sources.forms import choose_form
from deltafin.tiers.sources.repo import RepoSource
from deltafin.tiers.system.machine import read_memory

LINK_SAMPLE = 2 * MIB
LINK_SAMPLE_S = 1.0
FOLDER_SAMPLE_S = 0.5
LAYER_S, READ_S = 3e-3, 2e-4
"""The engine's own overhead, as docs/performance.md has measured it: a K3 layer's on a GPU,
which is more than on the CPU, and that of each unit that is read."""


def project(
    job: JobContext, model: OpenModel, source: RepoSource, work: SetupWork, request: Setup
) -> SetupPlan:
    """The plan, with the seconds that a token's reads and the engine itself would take."""
    plan, catalog, own = work.plan, model.catalog, _own_speed(job)
    spine_speed, expert_speed = (
        _speed_of(kind, catalog, work.placement.targets, own) for kind in (Kind.MATRIX, Kind.EXPERT)
    )
    local = _local_part(source, work)
    rate = source.install.record.rate
    if not rate and (plan.bytes_to_fetch or local < 1):
        rate = _sample_link(job, source)
    form = choose_form(request.spine or "auto", model.folder)
    used = form.derive(catalog) if form else catalog
    sizes = Packing(used).sizes_if(source.replicas.packs) if form else source.replicas.sizes
    slowest = min(filter(None, (rate, request.rate_limit)), default=None)
    speeds = spine_speed, expert_speed, rate or 1.0
    return _timed(job, model, request, replace(plan, rate=slowest), used, sizes, speeds, local)


def project_folder(job: JobContext, model: OpenModel, plan: SetupPlan, request: Setup) -> SetupPlan:
    """As `project`. A folder is read where it lies, but for a spine that is built on the drives."""
    source, name = model.source, model.manifest.name
    sample = sample_of(name, [Path(name)])
    in_place = read_speed([sample], FOLDER_SAMPLE_S) if sample.blocks else _own_speed(job)
    if form := choose_form(request.spine or "auto", model.folder):
        used, is_built = form.derive(model.catalog), True
        sizes = Packing(used).sizes_if(bool(source.replicas and source.replicas.packs))
    else:
        used, packed = model.catalog, source.packed() | (model.to_pack()[1] & request.pack)
        sizes, is_built = source.packing.sizes_if(packed), bool(packed.any())
    speeds = _own_speed(job) if is_built else in_place, in_place, 1.0
    return _timed(job, model, request, plan, used, sizes, speeds, local=1.0)


def _timed(
    job: JobContext,
    model: OpenModel,
    request: Setup,
    plan: SetupPlan,
    used: Catalog,
    sizes: Indices,
    speeds: tuple[float, float, float],
    local: float,
) -> SetupPlan:
    """`used` is the catalog of the form that would run. `seconds_per_token` explains the rest."""
    common = used, job.opener.top_k(model), _cache_size(job, used, request.memory)
    hosts = plan.host_share.hosts
    reading_s = seconds_per_token(*common, speeds, local, hosts, sizes)
    # At one unit a second, the seconds are a count of reads.
    spine, expert = (float(sizes[used.is_of(kind)].mean()) for kind in (Kind.MATRIX, Kind.EXPERT))
    reads = seconds_per_token(*common, (spine, expert, used.expert_size), local, hosts, sizes)
    overhead_s = LAYER_S * (max(used.layers) + 1) + READ_S * reads
    return replace(plan, seconds_per_token=reading_s + overhead_s, overhead_s=overhead_s)


def _own_speed(job: JobContext) -> float:
    own = job.opener.drives.own
    return own.entry.speed or measured(own) or own.speed


def _speed_of(kind: Kind, catalog: Catalog, targets: dict[Drive, Mask], unmeasured: float) -> float:
    """Bytes a second at which the drives would give the units of one kind."""
    speeds = {drive: drive.entry.speed or unmeasured for drive in targets}
    sizes = catalog.sizes * catalog.is_of(kind)
    holders = np.zeros(len(sizes), np.int64)
    for number, mask in enumerate(targets.values()):
        holders |= mask.astype(np.int64) << number
    by_set = {int(bits): int(sizes @ (holders == bits)) for bits in np.unique(holders) if bits}
    if not (total := sum(by_set.values())):
        return max(speeds.values())

    def seconds(group: int) -> float:
        """For some drives to give all that no other has."""
        speed = sum(each for number, each in enumerate(speeds.values()) if group >> number & 1)
        return sum(size for bits, size in by_set.items() if not bits & ~group) / speed

    every = (1 << len(speeds)) - 1
    # The slowest group sets the pace. Of very many drives, only the likely groups are tried.
    groups = range(1, every + 1) if len(speeds) <= 8 else [*by_set, every]
    return total / max(map(seconds, groups))


def _local_part(source: RepoSource, work: SetupWork) -> float:
    """Of the host's experts, once the install is done and has grown to its cap."""
    experts = work.wanted & source.catalog.is_of(Kind.EXPERT)
    count = int((source.local() | work.units)[experts].sum())
    if work.plan.cap is not None:
        count += spare_experts(source, work.plan.cap, work.units, work.wanted)
    return count / int(experts.sum()) if experts.any() else 1.0


def _cache_size(job: JobContext, catalog: Catalog, setting: int | None) -> int:
    # A client without MLX cannot measure what it would need.
    growth = job.client_growth or catalog.bytes_of(Kind.RESIDENT) + GIB // 2
    budget = Budget(setting, memory := read_memory())
    budget.plan(memory, used=0, growth=growth, limit=None)
    return budget.size


def _sample_link(job: JobContext, source: RepoSource) -> float:
    catalog, repo, done = source.catalog, source.connect(job.hub), list[int]()
    extents = [catalog.extents_of(unit)[0] for unit in catalog.of_kind(Kind.EXPERT)[:24].tolist()]
    started = time.perf_counter()

    def fetch(extent: tuple[int, int, int]) -> None:
        file, offset, length = extent
        if not done or time.perf_counter() - started < LINK_SAMPLE_S:
            done.append(len(repo.read(catalog.files[file], offset, min(length, LINK_SAMPLE))))

    job.each(extents, fetch, workers=6)
    return sum(done) / (time.perf_counter() - started)


def seconds_per_token(
    catalog: Catalog,
    top_k: int,
    cache: int,
    speeds: tuple[float, float, float],
    local: float,
    hosts: int = 1,
    sizes: Indices | None = None,
) -> float:
    """`speeds` are those of the spine, of local experts and of the remote, and `local` is the
    share of experts on the drives. Every expert counts as equally likely, and computing as free.
    With several `hosts`, these are the reads of one. `sizes` are the units' as they are stored.
    """
    spine_speed, expert_speed, remote_speed = speeds
    sizes = catalog.sizes if sizes is None else sizes
    spine, experts = (int(sizes @ catalog.is_of(k)) / hosts for k in (Kind.MATRIX, Kind.EXPERT))
    routed = top_k * len(catalog.expert_ranges) * catalog.expert_size / hosts
    shrunk = experts * hosts / catalog.bytes_of(Kind.EXPERT)
    cached = min(1.0, max(0, cache - spine) / experts)
    from_drives, from_remote = max(0.0, local - cached), 1 - max(local, cached)
    return max(0, spine - cache) / spine_speed + routed * (
        from_drives * shrunk / expert_speed + from_remote / remote_speed
    )
