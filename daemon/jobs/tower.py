"""Fetches a model's vision tower, or finds it in an import, and compares it with the hub."""

from pathlib import Path

import numpy as np
from msgspec.structs import replace

from deltafin.daemon.jobs import hashes, spot_check
from deltafin.daemon.jobs.context import JobContext
from deltafin.daemon.jobs.download import download
from deltafin.daemon.jobs.setup import unchanged_plan
from deltafin.daemon.jobs.surplus import SpareRoom
from deltafin.daemon.models.describing import tower_absent
from deltafin.daemon.models.open_model import OpenModel
from deltafin.daemon.models.opener import Purpose
from deltafin.daemon.models.usability import differs_from_hub
from deltafin.daemon.protocol.jobs import Done, FetchTower
from deltafin.tiers.catalog.payload import Mask
from deltafin.tiers.errors import StoreError
from deltafin.tiers.installed.default_model import set_default
from deltafin.tiers.installed.install import Install
from deltafin.tiers.names.origin import short_name
from deltafin.tiers.remote.retries import Unreachable
from deltafin.tiers.sizes import format_need, format_size
from deltafin.tiers.sources.repo import RepoSource

LABEL = "Downloading the vision tower"


def fetch_tower(job: JobContext, request: FetchTower) -> Done:
    purpose: Purpose = "look" if request.dry_run else "known"
    tower = job.opener.open(replace(request.open, is_tower=True), job.on_header, purpose)
    if not (source := tower.repo):
        return Done(["The vision tower is read in place."])
    if not request.dry_run:
        follow_imports(job, tower, source)
    absent = ~source.local()
    size = int(tower.catalog.sizes @ absent)
    if request.is_setup and (repo := job.opener.open(request.open, job.on_header, purpose).repo):
        job.tell(replace(unchanged_plan(job, repo), bytes_to_fetch=size, bytes_to_store=size))
    if request.dry_run:
        return Done([f"To fetch for the vision tower: {format_size(size)}."])
    if request.is_setup:
        set_default(job.home, tower.manifest.name)
    job.is_patient = request.is_setup
    unread = source.replicas.checksums.unrecorded(range(len(absent)))
    checker = hashes.ShardChecker(job, tower, source, was_read=len(unread) < len(absent))
    lines = []
    if absent.any():
        _make_room(job, source, absent)
        try:
            download(job, source, np.flatnonzero(absent).tolist(), LABEL, request.rate_limit)
        except Unreachable as error:
            raise tower_absent(tower.manifest.name, error) from error
        lines.append(f"Fetched {format_size(size)} of the vision tower.")
    try:
        lines += _compare(checker, absent | source.unverified(), request.rate_limit)
    except Unreachable as error:
        name = short_name(tower.manifest.name)
        if wrong := source.install.record.wrong:
            raise StoreError(differs_from_hub(wrong[0], name)) from error
        remedy = f"`deltafin verify {name}` compares it with the hub, which cannot be reached now."
        return Done(lines, [f"The vision tower of {name} is unverified: {remedy}"])
    return Done(lines + checker.compare_files(may_wait=True))


def follow_imports(job: JobContext, tower: OpenModel, source: RepoSource) -> None:
    """The model's imports are the tower's too, with the shards of it that they have now."""
    records = []
    for record in Install(tower.folder.with_name(tower.manifest.tower_of)).record.imports:
        if record.kind == "shards" and (
            shards := spot_check.finished_shards(job, tower.catalog, Path(record.path), [])
        ):
            records.append(replace(record, shards=shards))
    if tuple(records) != source.install.record.imports:
        source.install.change(imports=tuple(records), compared=())
    source.scan_imports()
    source.doubt_unrecorded()


def _make_room(job: JobContext, source: RepoSource, units: Mask) -> None:
    """As the spine may, it takes the free space that experts leave."""
    drives, sizes = job.opener.drives, source.catalog.sizes[units]

    def lacking() -> int:
        drives.look()
        takers = {d.space.device: d for d in drives.all if d.takes(0, below_floor=True)}.values()
        needed = max((int(d.space.taken(sizes).sum()) for d in takers), default=int(sizes.sum()))
        return max(0, needed - sum(drive.space.free for drive in takers))

    if short := SpareRoom(job.opener, job.check).free_until(lacking):
        raise StoreError(
            f"There is no room for the vision tower: free {format_need(short)}, or add a drive "
            "with `deltafin drives add`."
        )


def _compare(checker: hashes.ShardChecker, units: Mask, rate_limit: int | None) -> list[str]:
    """The shards that have any of those units. One that differs is repaired at once."""
    source = checker.source
    whole = hashes.whole_shards(source.catalog, source.local())
    wrong = source.install.record.wrong
    shards = [shard for shard in whole if units[shard.units].any() or shard.name in wrong]
    count = checker.job.counter(hashes.LABEL, sum(shard.stored for shard in shards))
    differing = [shard for shard in shards if checker.compare(shard, count) is False]
    return [checker.repair(shard, rate_limit) for shard in differing]
