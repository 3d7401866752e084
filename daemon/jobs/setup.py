"""Installs a model: whole, or its spine with the experts left to come on demand."""

import contextlib

import msgspec

from deltafin.daemon.jobs import hashes
from deltafin.daemon.jobs.download import download
from deltafin.daemon.jobs.job import Job
from deltafin.daemon.opening import Model
from deltafin.daemon.protocol import Done, Setup, SetupPlan
from deltafin.tiers.catalog import Kind
from deltafin.tiers.default import set_default
from deltafin.tiers.drive import Drive
from deltafin.tiers.errors import InputError, StoreError
from deltafin.tiers.files import NewerFormatError, read_record, write_record
from deltafin.tiers.sizes import format_need, format_size
from deltafin.tiers.sources import RepoSource

VERSION = 1
CHECKED = "checked.json"


class _Checked(msgspec.Struct):
    """The shards that were found to have the hub's hash, so that a rerun does not read them."""

    version: int
    shards: list[str]


def set_up(job: Job, request: Setup) -> Done:
    model = job.opener.open(request.open, job.on_header, "look")
    plan, units = _plan(job, model, request)
    job.tell(plan)
    if request.dry_run:
        return Done()
    if plan.lacking:
        what = "the whole model" if plan.mode == "full" else "even the spine"
        remedy = "use --stream" if plan.mode == "full" else "set DELTAFIN_HOME to another drive"
        raise StoreError(
            f"There is no room for {what} in {job.home.root}: "
            f"free {format_need(plan.lacking)}, or {remedy}."
        )
    job.opener.install(model)
    set_default(job.home.models, model.manifest.name)
    source = model.source
    if not isinstance(source, RepoSource):
        return Done(["The folder is read in place, so there is nothing to fetch."])
    # The spine first: from then on the model can answer.
    spine = {unit for unit in units if model.catalog.kinds[unit] is not Kind.EXPERT}
    fetched = download(job, source, spine, "Downloading the spine", request.rate_limit)
    experts = [unit for unit in units if unit not in spine and not source.is_local(unit)]
    fetched += download(job, source, experts, "Downloading experts", request.rate_limit)
    return Done([f"Fetched {format_size(fetched)}.", *_check(job, model, source, request)])


def _plan(job: Job, model: Model, request: Setup) -> tuple[SetupPlan, list[int]]:
    catalog, drive = model.catalog, Drive(job.home.drive)
    layers = list(catalog.expert_ranges)
    first, last = request.layers or (layers[0], layers[-1])
    if not 0 <= first <= last <= layers[-1] or last < layers[0]:
        raise InputError(f"--layers: this model's experts are in {layers[0]}-{layers[-1]}.")
    absent = [unit for unit in range(len(catalog)) if not model.source.is_local(unit)]
    spine = [unit for unit in absent if catalog.kinds[unit] is not Kind.EXPERT]
    experts = [unit for unit in absent if catalog.kinds[unit] is Kind.EXPERT]
    full = spine + [unit for unit in experts if first <= catalog.layers[unit] <= last]
    space = drive.space()

    def lacking(units: list[int]) -> int:
        return max(0, space.needed(catalog.sizes[units]) - space.room) if units else 0

    mode = request.mode or ("stream" if lacking(full) else "full")
    units = full if mode == "full" else spine
    fetch = int(catalog.sizes[units].sum())
    later = int(catalog.sizes[absent].sum()) - fetch
    return SetupPlan(mode, fetch, lacking(full), later, lacking(units), space.free), units


def _check(job: Job, model: Model, source: RepoSource, request: Setup) -> list[str]:
    path, checked = model.folder / CHECKED, []
    try:
        checked = read_record(path, _Checked, VERSION).shards
    except NewerFormatError:
        raise
    except (OSError, StoreError):
        pass  # They are only read again.
    unchecked = [shard for shard in hashes.whole_shards(source) if shard.name not in checked]
    lines = []
    for shard, agrees in hashes.compare(job, source, unchecked):
        if agrees is False:
            refetch(job, model, source, shard, request.rate_limit)
            lines.append(f"{shard.name} arrived damaged, and was fetched again.")
        if agrees is None:
            lines.append(f"{shard.name} cannot be compared with a hash from the hub.")
            continue
        checked.append(shard.name)
        with contextlib.suppress(OSError):
            write_record(path, _Checked(VERSION, checked))
    if checked:
        lines.append(f"{len(checked)} of {len(model.catalog.files)} shards have the hub's SHA-256.")
    return lines


def refetch(
    job: Job, model: Model, source: RepoSource, shard: hashes.Shard, rate_limit: int | None = None
) -> None:
    """A hash does not say which unit is wrong, so each is replaced, and none is deleted."""
    try:
        download(job, source, shard.units, f"Downloading {shard.name} again", rate_limit)
    finally:
        job.drop_cached(model)
    if any(agrees is False for _, agrees in hashes.compare(job, source, [shard])):
        raise StoreError(
            f"{shard.name} differs from its SHA-256 even when fetched again, so the model is not "
            "to be trusted: check the mirror or proxy, then run `deltafin verify --repair`."
        )
