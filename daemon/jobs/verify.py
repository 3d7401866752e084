"""Reads all that is stored of a model, and reports or repairs what is damaged."""

import mmap

from deltafin.daemon.jobs import hashes
from deltafin.daemon.jobs.download import download
from deltafin.daemon.jobs.job import Job
from deltafin.daemon.jobs.setup import refetch
from deltafin.daemon.opening import Model
from deltafin.daemon.protocol import Done, Verify
from deltafin.tiers.errors import DeltafinError, StoreError
from deltafin.tiers.sizes import format_size
from deltafin.tiers.sources import RepoSource

MOST_NAMED = 20


def verify(job: Job, request: Verify) -> Done:
    model = job.opener.open(request.open, job.on_header, "known")
    source, sizes = model.source, model.catalog.sizes
    local = [unit for unit in range(len(model.catalog)) if source.is_local(unit)]
    total = int(sizes[local].sum())
    count, slot = job.counter("Checking", total), memoryview(mmap.mmap(-1, model.slot_size))
    damaged = {}
    for unit in local:
        try:
            source.check(unit, slot)
        except StoreError as error:
            damaged[unit] = str(error)
        count(int(sizes[unit]))
    lines = [f"Checked {len(local):,} units ({format_size(total)}), {len(damaged):,} damaged."]
    problems = list(damaged.values())[:MOST_NAMED]
    if not isinstance(source, RepoSource):
        lines.append("A folder is compared with its own first reading, and is never repaired.")
        return Done(lines, problems)
    if damaged and not request.repair:
        return Done(lines, problems)
    if damaged:
        download(job, source, damaged, "Downloading what was damaged")
        lines += [*problems, "They were fetched again."]
    return _compare(job, model, source, request.repair, lines)


def _compare(job: Job, model: Model, source: RepoSource, repair: bool, lines: list[str]) -> Done:
    """A unit's own checksum proves only that it is as it was fetched."""
    agreeing, wrong = 0, []
    try:
        for shard, agrees in hashes.compare(job, source, hashes.whole_shards(source)):
            agreeing += bool(agrees)
            wrong += [shard] * (agrees is False)
    except DeltafinError as error:
        job.check()
        lines.append(f"The hub's hashes were not all compared: {error}")
    if repair:
        for shard in wrong:
            refetch(job, model, source, shard)
            lines.append(f"{shard.name} differed from the hub's SHA-256, and was fetched again.")
        agreeing, wrong = agreeing + len(wrong), []
    lines.append(
        f"{agreeing} of {len(model.catalog.files)} shards are whole with the hub's SHA-256."
    )
    return Done(lines, [f"{shard.name} differs from the hub's SHA-256." for shard in wrong])
