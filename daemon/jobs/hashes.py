"""Compares stored units with the SHA-256 that the hub has for each whole shard."""

import hashlib
import mmap
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from deltafin.daemon.jobs.job import Job
from deltafin.tiers.catalog import Extent
from deltafin.tiers.payload import slot_size
from deltafin.tiers.sizes import MIB
from deltafin.tiers.sources import RepoSource

LARGEST_GAPS = 128 * MIB
"""The header and unused tensors are not stored, so they are fetched to complete the hash."""


@dataclass(frozen=True)
class Shard:
    name: str
    extents: list[tuple[Extent, int, int]]
    """In order, each with its unit and its number there."""

    @property
    def units(self) -> set[int]:
        return {unit for _, unit, _ in self.extents}

    @property
    def stored(self) -> int:
        return sum(extent.length for extent, _, _ in self.extents)


def whole_shards(source: RepoSource) -> list[Shard]:
    """Those whose every unit is on the drive."""
    catalog, by_file = source.catalog, defaultdict(list)
    for unit in range(len(catalog)):
        for number, extent in enumerate(catalog.extents_of(unit)):
            by_file[extent.file].append((extent, unit, number))
    shards = [Shard(catalog.files[file], sorted(by_file[file])) for file in sorted(by_file)]
    return [shard for shard in shards if all(map(source.is_local, shard.units))]


def compare(
    job: Job, source: RepoSource, shards: list[Shard]
) -> Iterator[tuple[Shard, bool | None]]:
    """Whether each shard has the hub's hash; None where that cannot be told."""
    count = job.counter("Comparing with the hub's hashes", sum(shard.stored for shard in shards))
    slot = memoryview(mmap.mmap(-1, slot_size(source.catalog)))
    repo = source.repo(job.hub)
    for shard in shards:
        size, expected = repo.size(shard.name), repo.sha256(shard.name)
        if not size or not expected or size - shard.stored > LARGEST_GAPS:
            count(shard.stored)
            yield shard, None
        else:
            yield shard, _digest(job, source, shard, size, slot, count) == expected


def _digest(
    job: Job,
    source: RepoSource,
    shard: Shard,
    size: int,
    slot: memoryview,
    count: Callable[[int], None],
) -> str:
    repo, digest, end = source.repo(job.hub), hashlib.sha256(), 0
    in_slot, starts = None, []
    for extent, unit, number in shard.extents:
        if extent.offset > end:
            digest.update(repo.read(shard.name, end, extent.offset - end))
        if unit != in_slot:
            in_slot, starts = unit, source.load(unit, slot, job.hub).starts
        digest.update(slot[starts[number] : starts[number] + extent.length])
        end = extent.offset + extent.length
        count(extent.length)
    if size > end:
        digest.update(repo.read(shard.name, end, size - end))
    return digest.hexdigest()
