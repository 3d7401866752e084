"""Installs a model: whole, or its spine with the experts left to come on demand."""

import threading
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from deltafin.daemon.jobs import drives as drive_jobs
from deltafin.daemon.jobs import forms, hashes, packing, surplus
from deltafin.daemon.jobs.context import Cancelled, JobContext
from deltafin.daemon.jobs.download import download, onto
from deltafin.daemon.jobs.setup_plan import SetupWork, plan_setup, wanted_layers
from deltafin.daemon.jobs.setup_speed import project, project_folder
from deltafin.daemon.models.open_model import OpenModel
from deltafin.daemon.protocol.jobs import Done, Setup, SetupPlan
from deltafin.tiers.catalog.owners import owned_by
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.errors import InputError, StoreError, attempt
from deltafin.tiers.installed.default_model import set_default
from deltafin.tiers.installed.manifest import MANIFEST
from deltafin.tiers.sizes import format_need, format_size
from deltafin.tiers.sources.forms import form_named
from deltafin.tiers.sources.repo import RepoSource
from deltafin.tiers.system import hung_calls

FOLLOW_S = 0.05


def set_up(job: JobContext, request: Setup) -> Done:
    # Before the model is looked up, since such a drive may have it at an earlier commit.
    for path in drive_jobs.used_before(job, request.drives):
        if request.dry_run:
            job.opener.keeper.tell(
                f"{path} already has a model, which this plan does not count: "
                "add it with `deltafin drives add` first."
            )
        else:
            drive_jobs.add(job, path)
    model = job.opener.open(request.open, job.on_header, "look")
    wanted_layers(model, request)
    if request.asks_first:
        job.ask_first(model)
        request = replace(request, asks_first=False)
    if not request.pack or (model.repo and not (model.folder / MANIFEST).exists()):
        return _install(job, model, request)
    if not model.repo:
        lines = _install(job, model, request).lines
        return Done([*lines, *packing.pack(job, model, request.dry_run)])
    # First, since it frees room for whatever else is asked.
    lines = packing.pack(job, model, request.dry_run)
    if request != Setup(request.open, dry_run=request.dry_run, memory=request.memory, pack=True):
        return Done([*lines, *_install(job, model, request).lines])
    job.tell(unchanged_plan(job, model.repo))
    if not request.dry_run:
        set_default(job.home, model.manifest.name)
    return Done(lines)


def unchanged_plan(job: JobContext, source: RepoSource) -> SetupPlan:
    """The plan of a setup that fetches nothing, and leaves the install's mode as it is."""
    record, catalog, free = source.install.record, source.catalog, job.opener.drives.own.space.free
    absent = int(catalog.sizes @ (owned_by(record.host_share, catalog) & ~source.local()))
    return SetupPlan(record.mode, 0, 0, absent, 0, free, record.cap, host_share=record.host_share)


def _install(job: JobContext, model: OpenModel, request: Setup) -> Done:
    if not (source := model.repo):
        return _set_up_folder(job, model, request)
    drives, lines = job.opener.drives, []
    new = [Path(path) for path in dict.fromkeys(request.drives)]
    for path in [] if request.dry_run else new:
        lines += drive_jobs.add(job, path)
    drives.require_all()
    if problems := source.problems:
        raise StoreError(problems[0])
    tried = [drives.candidate(path) for path in new if request.dry_run and not drives.find(path)]
    if tried:
        drives.measure()
    form = form_named(request.spine)
    derived = forms.source_of(job, model, form) if form else None
    if request.spine == "original" and not request.dry_run:
        lines += forms.delete(job, model)
    to_build = forms.sizes_to_store(derived)
    work = plan_setup(job, model, source, [*drives.all, *tried], request, to_build)
    plan = work.plan
    job.tell(project(job, model, source, work, request) if request.dry_run else plan)
    if request.dry_run:
        return Done()
    if plan.lacking and plan.bytes_to_build and not plan.bytes_to_fetch:
        raise surplus.no_room(request.spine, plan.lacking)
    if plan.lacking:
        what = "the whole model" if plan.mode == "full" else "even the spine"
        if plan.mode == "full" and not plan.host_share.is_whole:
            what = f"share {plan.host_share}"
        what += f" with its {request.spine} copy" * bool(plan.bytes_to_build)
        remedy = "use --stream, or add a --drive" if plan.mode == "full" else "add a --drive"
        if plan.bytes_outside_share and not request.prune:
            remedy = f"use --prune, {remedy}"
        raise StoreError(
            f"There is no room for {what}: free {format_need(plan.lacking)}, {remedy}."
        )
    job.opener.install(model)
    source.install.change(mode=plan.mode, cap=plan.cap, host_share=plan.host_share)
    set_default(job.home, model.manifest.name)

    def placed_anew() -> SetupWork:
        """The same plan, for drives whose room has changed."""
        same = replace(request, mode=plan.mode)
        rest = plan_setup(job, model, source, drives.all, same, forms.sizes_to_store(derived))
        return SetupWork(plan, work.units, rest.placement, work.wanted)

    if request.prune:
        lines.append(_prune(job, source, work))
        work = placed_anew()
    lines += work.placement.apply(job)
    if derived:
        # Before the experts, which take days and would fill the fastest drive.
        spine = np.flatnonzero(work.units[: model.catalog.first_expert]).tolist()
        store = onto(source, work.placement.takers_of)
        download(job, source, spine, "Downloading the spine", request.rate_limit, store)
        lines += forms.build(job, model, derived)
        work = placed_anew()
    return Done(lines + _fetch(hashes.ShardChecker(job, model, source), work, request.rate_limit))


def _prune(job: JobContext, source: RepoSource, work: SetupWork) -> str:
    replicas = source.replicas
    for unit in np.flatnonzero(replicas.mask() & ~work.wanted).tolist():
        job.check()
        for drive in replicas.holders(unit):
            with attempt(f"delete from {drive.name}", "mend that, and run the command again."):
                replicas.delete(drive, unit)
    job.opener.drives.look()
    return f"Deleted {format_size(work.plan.bytes_outside_share)} outside the share."


def _set_up_folder(job: JobContext, model: OpenModel, request: Setup) -> Done:
    if request.drives or request.cap or request.layers or request.mode == "stream":
        raise InputError(
            "A folder is read in place, so --stream, --cap, --layers and --drive do not apply: "
            "`deltafin import` joins a folder to its repo."
        )
    if request.host_share or request.prune:
        raise InputError(
            "A folder is read in place, so --share and --prune do not apply: in a pool, each host "
            "reads only its share of its own copy."
        )
    drives, derived = job.opener.drives, None
    if form := form_named(request.spine):
        drives.require_all()
        derived = forms.source_of(job, model, form)
    sizes = forms.sizes_to_store(derived)
    lacking = surplus.SpareRoom(job.opener, job.check).left_of(surplus.lacking(drives.all, sizes))
    free = drives.own.space.free
    plan = SetupPlan("full", 0, lacking, 0, lacking, free, bytes_to_build=int(sizes.sum()))
    job.tell(project_folder(job, model, plan, request) if request.dry_run else plan)
    lines = ["The folder is read in place, so there is nothing to fetch."]
    if request.dry_run:
        return Done(lines)
    if lacking:
        raise surplus.no_room(request.spine, lacking)
    job.opener.install(model)
    set_default(job.home, model.manifest.name)
    if request.spine:
        lines += forms.build(job, model, derived) if derived else forms.delete(job, model)
    return Done(lines)


def _fetch(checker: hashes.ShardChecker, work: SetupWork, rate_limit: int | None) -> list[str]:
    """The hashes follow the download on another thread, so that little is left of them after."""
    job, model, source = checker.job, checker.model, checker.source
    catalog, record = model.catalog, source.install.record
    whole = hashes.whole_shards(catalog, source.local() | work.units)
    shards = [s for s in whole if s.name not in record.checked or work.units[s.units].any()]
    is_over, has_failed = threading.Event(), threading.Event()
    count = job.counter(hashes.LABEL, sum(shard.stored for shard in shards), is_over)

    def wait_for(unit: int) -> None:
        while not source.is_local(unit) and not is_over.wait(FOLLOW_S):
            job.check()
        if has_failed.is_set():
            raise Cancelled("The download failed.")

    def check(shard: hashes.Shard) -> str | None:
        agrees = checker.compare(shard, count, wait_for)
        if agrees is False:  # At once, since chats are refused meanwhile.
            repaired.append(shard.name)
            return checker.repair(shard, rate_limit)
        return None if agrees else f"{shard.name} cannot be compared with a hash from the hub."

    repaired: list[str] = []
    results = hung_calls.start(lambda: [check(shard) for shard in shards])
    store = onto(source, work.placement.takers_of)
    is_spine = ~catalog.is_of(Kind.EXPERT)
    try:
        # The spine first: from then on the model can answer.
        for label, part in ("Downloading the spine", is_spine), ("Downloading experts", ~is_spine):
            units = np.flatnonzero(work.units & part & ~source.local()).tolist()
            download(job, source, units, label, rate_limit, store)
    except BaseException:
        has_failed.set()
        raise
    finally:
        is_over.set()
    lines = [f"Fetched {format_size(work.plan.bytes_to_fetch)}."]
    lines += filter(None, results.result())
    lines += checker.repair_rest()
    lines += checker.compare_files(may_wait=True)
    if repaired:
        lines += forms.verify(job, model, repair=True).lines
    job.opener.drives.require_all()
    if checked := len(source.install.record.checked):
        lines.append(f"{checked} of {len(catalog.files)} shards have the hub's SHA-256.")
    if checked < len(catalog.files) and not work.plan.host_share.is_whole:
        lines.append(
            "The hub has hashes only of whole shards: `deltafin verify --refetch` downloads the "
            "share again to compare it."
        )
    return lines
