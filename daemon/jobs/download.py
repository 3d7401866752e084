"""Fetches many units to the drives: in parallel, within a rate limit, and behind any chat."""

import contextlib
import threading
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial

from deltafin.daemon.jobs.context import YIELD_S, JobContext
from deltafin.daemon.jobs.range_requests import BATCH_BYTES, RangeRequest, batches
from deltafin.tiers.catalog.payload import Starts
from deltafin.tiers.drives.drive import Drive
from deltafin.tiers.errors import attempt
from deltafin.tiers.sources.repo import RepoSource

WORKERS = 6

Store = Callable[[int, memoryview, Starts], bool]
"""Given a fetched unit, says whether it stored it. Raises OSError."""


def download(
    job: JobContext,
    source: RepoSource,
    units: Collection[int],
    label: str,
    rate_limit: int | None = None,
    store: Store | None = None,
) -> list[int]:
    """Returns the units that were stored. Each is kept as it arrives, whatever fails later."""
    count = job.counter(label, int(source.catalog.sizes[list(units)].sum()))
    return download_part(job, source, units, count, rate_limit, store or source.keep)


def download_part(
    job: JobContext,
    source: RepoSource,
    units: Collection[int],
    count: Callable[[int], None],
    rate_limit: int | None,
    store: Store,
) -> list[int]:
    """As `download`, within a progress report that the caller has begun."""
    catalog, stored = source.catalog, []
    throttle = _throttle(job, source, rate_limit)
    # Under a low limit, a full batch would take minutes to give a chat its turn.
    limit = min(BATCH_BYTES, rate_limit or BATCH_BYTES)

    def read(target: memoryview, file: str, offset: int) -> None:
        with contextlib.nullcontext() if rate_limit else source.link.reading(len(target)):
            source.connect(job.hub).read_into(target, file, offset, throttle)
        job.has_downloaded = True

    def fetch(batch: RangeRequest) -> None:
        while source.is_in_demand():
            job.pause(YIELD_S)
        buffer, used = job.buffer(batch.size), 0
        for file, offset, length in batch.ranges:
            job.patiently(partial(read, buffer[used : used + length], catalog.files[file], offset))
            used += length
        remedy = "mend that or add a drive, and run the command again. What was fetched is kept."
        for unit, starts in batch.starts.items():
            with attempt("write to", remedy, "any drive"):
                if store(unit, buffer, starts):
                    stored.append(unit)
        count(batch.size)

    job.each(batches(catalog, units, limit), fetch, WORKERS)
    if stored:
        source.save_rate()
    return stored


def onto(source: RepoSource, takers_of: Callable[[int], Sequence[Drive]]) -> Store:
    return lambda unit, data, starts: source.keep(unit, data, starts, takers_of(unit))


def _throttle(job: JobContext, source: RepoSource, rate_limit: int | None) -> Callable[[int], None]:
    """Called between chunks, so that a chat gets the link at once."""
    lock, free_at = threading.Lock(), 0.0

    def throttle(size: int) -> None:
        nonlocal free_at
        job.check()
        while source.is_in_demand():
            job.pause(YIELD_S)
        if rate_limit:
            with lock:
                now = time.monotonic()
                until = free_at = max(free_at, now) + size / rate_limit
            job.pause(until - now)

    return throttle
