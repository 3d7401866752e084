"""Compares local units with the SHA-256 that the hub has for each whole shard."""

import hashlib
import itertools
import mmap
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle

import numpy as np

from deltafin.daemon.jobs import forms
from deltafin.daemon.jobs.context import JobContext
from deltafin.daemon.jobs.download import download
from deltafin.daemon.models.open_model import OpenModel
from deltafin.daemon.models.usability import differs_from_hub
from deltafin.daemon.protocol import Open
from deltafin.tiers.catalog import payload
from deltafin.tiers.catalog.payload import Mask, Starts
from deltafin.tiers.catalog.units import Catalog, Extent
from deltafin.tiers.errors import ModelError, StoreError
from deltafin.tiers.names.origin import short_name
from deltafin.tiers.sizes import MIB
from deltafin.tiers.sources.forms import begun_forms
from deltafin.tiers.sources.repo import RepoSource
from deltafin.tiers.system import hung_calls

LABEL = "Comparing with the hub's hashes"
AHEAD = 4
LARGEST_GAPS = 128 * MIB
"""The header and unused tensors are not stored, so they are fetched to complete the hash."""


@dataclass(frozen=True)
class Shard:
    name: str
    extents: list[tuple[Extent, int, int]]
    """In order, each with its unit and its number there."""

    @property
    def units(self) -> list[int]:
        return list({unit for _, unit, _ in self.extents})

    @property
    def stored(self) -> int:
        return sum(extent.length for extent, _, _ in self.extents)


def whole_shards(catalog: Catalog, local: Mask) -> list[Shard]:
    """Those whose every unit is local."""
    by_file = defaultdict(list)
    for unit in range(len(catalog)):
        for number, extent in enumerate(catalog.extents_of(unit)):
            by_file[extent.file].append((extent, unit, number))
    shards = [Shard(catalog.files[file], sorted(by_file[file])) for file in sorted(by_file)]
    return [shard for shard in shards if local[shard.units].all()]


@dataclass(frozen=True)
class ShardChecker:
    """Compares one install with the hub, and repairs it from there."""

    job: JobContext
    model: OpenModel
    source: RepoSource
    was_read: bool = True
    """If no unit ever was, no client can have computed with a wrong one."""

    def compare(
        self,
        shard: Shard,
        count: Callable[[int], None],
        wait_for: Callable[[int], None] = lambda unit: None,
    ) -> bool | None:
        """Whether the shard has the hub's hash, which is recorded. None if that cannot be told."""
        job, source = self.job, self.source
        repo, name = source.connect(job.hub), shard.name
        size, expected = job.patiently(lambda: (repo.size(name), repo.sha256(name)))
        if not size or not expected or size - shard.stored > LARGEST_GAPS:
            count(shard.stored)
            return None
        digest, end = hashlib.sha256(), 0

        def load(unit: int, slot: memoryview) -> Starts:
            wait_for(unit)
            if starts := source.read_local(unit, slot, []):
                return starts
            if source.problems:  # What a drive took with it is not fetched again.
                raise StoreError(source.problems[0])
            return source.load(unit, slot, job.hub, is_guess=True).starts

        for extent, data in _in_order(shard, load, self.model.slot_size):
            if extent.offset > end:
                digest.update(job.patiently(partial(repo.read, name, end, extent.offset - end)))
            digest.update(data)
            end = extent.offset + extent.length
            count(extent.length)
        if size > end:
            digest.update(job.patiently(partial(repo.read, name, end, size - end)))
        agrees = digest.hexdigest() == expected
        if not agrees and self.was_read:
            self._void(differs_from_hub(name, short_name(self.model.manifest.name)))
        source.install.note_hash(name, agrees)
        return agrees

    def compare_files(self, may_wait: bool = False) -> list[str]:
        """The config and tokenizer, if they are unverified. `may_wait` passes over a lost hub."""
        job, manifest = self.job, self.model.manifest
        request = Open(manifest.name, job.hub.endpoint, job.hub.token, job.hub.path)
        try:
            replaced = job.opener.verify_files(self.model, request, job.on_header)
        except (StoreError, ModelError) as error:
            if not may_wait:
                raise
            return [f"The config and tokenizer stay unverified: {error}"]
        lines = [f"{name} differed from the hub's, and is replaced." for name in replaced]
        if lines:
            self._void(lines[0])
        return lines

    def refetch(
        self, units: list[int], label: str, rate_limit: int | None = None, is_damaged: bool = False
    ) -> list[int]:
        """Fetches units that were read before, and stores only those that differ: an imported
        shard has no room for a second copy. Damaged ones are stored in any case."""
        job, model, source = self.job, self.model, self.source
        derived = [forms.source_of(job, model, form) for form in begun_forms(model.folder)]

        def store(unit: int, data: memoryview, starts: Starts) -> bool:
            checksum = payload.checksum(data, starts, model.catalog.extents_of(unit))
            differs = checksum != (recorded := source.replicas.checksums.recorded(unit))
            if differs and recorded is not None and self.was_read:
                self._void(f"Unit {model.catalog.key(unit)} differed from the hub's.")
            # First, so that no crash leaves converted units that were made from the wrong bytes.
            for each in derived if differs else ():
                each.disown(unit)
            if not (differs or is_damaged) and source.is_local(unit):
                return False
            try:
                source.store(unit, data, starts, checksum=checksum)
            finally:
                if differs:  # At once, or a new client would save states made from the old bytes.
                    job.drop_cached(model)
            return True

        return download(job, source, units, label, rate_limit, store)

    def repair(self, shard: Shard, rate_limit: int | None = None) -> str:
        """A hash does not say which unit is wrong, so all are fetched. Says what was done."""
        name = shard.name
        replaced = self.refetch(shard.units, f"Downloading {name} again", rate_limit)
        if not self.compare(shard, self.job.counter(LABEL, shard.stored)):
            raise StoreError(
                f"{name} differs from its SHA-256 even when fetched again, so the model is not "
                "to be trusted: check the mirror or proxy, then run `deltafin verify --repair`."
            )
        return f"{name} was damaged: {name_units(self.model.catalog, replaced)} fetched again."

    def repair_rest(self) -> list[str]:
        """Shards that were found wrong and are no longer whole: what is left of them is fetched."""
        catalog, source, wrong = self.model.catalog, self.source, self.source.install.record.wrong
        for name in wrong:
            within = catalog.in_files([file == name for file in catalog.files]) & source.local()
            self.refetch(np.flatnonzero(within).tolist(), f"Downloading {name} again")
            source.install.note_hash(name, None)
        return [f"What is local of {name} now agrees with the hub." for name in wrong]

    def _void(self, why: str) -> None:
        self.job.void(self.model.manifest.name, f"{why} This run must load the model again.")


def _in_order(
    shard: Shard, load: Callable[[int, memoryview], Starts], slot_size: int
) -> Iterator[tuple[Extent, memoryview]]:
    """Each extent's bytes, good until the next. The next units are read meanwhile."""
    runs = [(unit, list(run)) for unit, run in itertools.groupby(shard.extents, lambda e: e[1])]
    slots = [memoryview(mmap.mmap(-1, slot_size)) for _ in range(AHEAD)]
    reads = (hung_calls.start(partial(load, run[0], slot)) for run, slot in zip(runs, cycle(slots)))
    pending = deque(itertools.islice(reads, AHEAD))
    for (_, run), slot in zip(runs, cycle(slots)):
        starts = pending.popleft().result()
        for extent, _, number in run:
            yield extent, slot[starts[number] : starts[number] + extent.length]
        pending.extend(itertools.islice(reads, 1))


def name_units(catalog: Catalog, units: list[int]) -> str:
    names = ", ".join(map(catalog.key, sorted(units)[:5])) + ", ..." * (len(units) > 5)
    return f"unit {names} was" if len(units) == 1 else f"{len(units):,} units ({names}) were"
