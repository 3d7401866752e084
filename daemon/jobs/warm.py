"""Fetches absent experts in a given order, and holds still while anyone uses a model."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from deltafin.daemon.jobs.context import JobContext
from deltafin.daemon.jobs.convert import convert_legacy
from deltafin.daemon.jobs.download import WORKERS, download_part
from deltafin.daemon.jobs.range_requests import BATCH_BYTES
from deltafin.daemon.jobs.surplus import SpareRoom, lacking
from deltafin.daemon.models.open_model import OpenModel
from deltafin.daemon.protocol import Done
from deltafin.daemon.protocol.jobs import Warm
from deltafin.tiers.errors import DaemonError, StoreError
from deltafin.tiers.sources.repo import RepoSource


def warm(job: JobContext, request: Warm) -> Done:
    model = job.opener.open(request.open, job.on_header, "known")
    source, experts = model.repo, model.heat.values.size
    if not source:
        return Done()
    valid = range(model.catalog.first_expert, len(model.catalog))
    if len(request.uses) not in (0, experts) or not all(unit in valid for unit in request.units):
        raise DaemonError("The plan does not fit the model: run the command again.")
    if source.problems:
        raise StoreError(f"{source.problems[0]} Until then, what it holds would be fetched again.")
    lines = []
    if request.convert:
        lines = convert_legacy(job, source) or ["Nothing was imported from upstream to convert."]
    if request.uses:
        # Else a full install would not admit these experts, or would soon evict them.
        model.heat.raise_to(np.reshape(request.uses, model.heat.values.shape))
        with contextlib.suppress(OSError):
            model.heat.save(is_last=False)
    fetched = _fetch(job, model, source, list(dict.fromkeys(request.units)), request.rate_limit)
    if left := sum(not source.is_local(unit) for unit in request.units):
        lines.append(f"{left:,} experts did not fit: free some space, or raise --cap with `setup`.")
    return Done(lines, fetched=fetched)


def _fetch(
    job: JobContext, model: OpenModel, source: RepoSource, units: list[int], rate_limit: int | None
) -> int:
    units, catalog = [unit for unit in units if not source.is_local(unit)], model.catalog
    count = job.counter("Warming", int(catalog.sizes[units].sum()))
    job.is_yielding = True  # A download checks between chunks, so that frees the link at once.
    fetched, spare = 0, SpareRoom(job.opener, job.check)
    for chunk in _chunks(units, max(WORKERS, 4 * WORKERS * BATCH_BYTES // catalog.expert_size)):
        job.check()
        if source.problems:
            raise StoreError(f"{source.problems[0]} What was fetched is kept.")
        sizes = source.replicas.sizes[[unit for unit in chunk if not source.is_local(unit)]]
        spare.free_until(partial(lacking, job.opener.drives.all, sizes))
        # A chat may have fetched some meanwhile.
        wanted = [unit for unit in chunk if not source.is_local(unit) and source.would_keep(unit)]
        fetched += len(download_part(job, source, wanted, count, rate_limit, source.admit))
        count(int(catalog.sizes[list(chunk)].sum() - catalog.sizes[wanted].sum()))
    return fetched


def _chunks(units: Sequence[int], longest: int) -> Iterator[Sequence[int]]:
    """A chunk is fetched in the files' order, so the first, whose order matters most, are short."""
    start = 0
    while start < len(units):
        length = min(max(WORKERS, start // 2), longest)
        yield units[start : start + length]
        start += length
