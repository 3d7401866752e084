"""Fetches many units to the drive: in parallel, within a rate limit, and behind any chat."""

import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from deltafin.daemon.jobs.batches import BATCH_BYTES, Batch, batches
from deltafin.daemon.jobs.job import Job
from deltafin.tiers.errors import StoreError
from deltafin.tiers.sources import RepoSource

WORKERS = 6
YIELD_S = 0.1


def download(
    job: Job, source: RepoSource, units: Collection[int], label: str, rate_limit: int | None = None
) -> int:
    """Returns the bytes fetched. Each unit is kept as it arrives, whatever fails later."""
    catalog = source.catalog
    total = int(catalog.sizes[list(units)].sum())
    count, pace, failed = job.counter(label, total), _pacer(job, rate_limit), threading.Event()
    # Under a low limit, a full batch would take minutes to give a chat its turn.
    limit = min(BATCH_BYTES, rate_limit or BATCH_BYTES)

    def fetch(batch: Batch) -> None:
        while source.is_in_demand():
            job.pause(YIELD_S)
        if failed.is_set():
            return
        buffer, used = memoryview(bytearray(batch.size)), 0
        for file, offset, length in batch.ranges:
            source.repo(job.hub).read_into(
                buffer[used : used + length], catalog.files[file], offset, pace
            )
            used += length
        for unit, starts in batch.starts.items():
            try:
                source.keep(unit, buffer, starts)
            except OSError as error:
                raise StoreError(
                    f"Cannot write to {job.home.drive} ({error.strerror}): free some space and "
                    "run the command again. What was fetched is kept."
                ) from error
        count(batch.size)

    with ThreadPoolExecutor(WORKERS) as workers:
        futures = [workers.submit(fetch, batch) for batch in batches(catalog, units, limit)]
        wait(futures, return_when=FIRST_EXCEPTION)
        failed.set()
    for future in futures:
        future.result()
    return total


def _pacer(job: Job, rate_limit: int | None) -> Callable[[int], None]:
    lock, free_at = threading.Lock(), 0.0

    def pace(size: int) -> None:
        nonlocal free_at
        job.check()
        if rate_limit:
            with lock:
                now = time.monotonic()
                until = free_at = max(free_at, now) + size / rate_limit
            job.pause(until - now)

    return pace
