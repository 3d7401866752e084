"""Tells whether a folder holds a repo's weights, by comparing small samples with the hub."""

import re
from functools import partial
from pathlib import Path

import numpy as np

from deltafin.daemon.jobs.context import JobContext
from deltafin.daemon.models.open_model import OpenModel
from deltafin.tiers.catalog.safetensors import read_header
from deltafin.tiers.catalog.units import Catalog
from deltafin.tiers.errors import ModelError
from deltafin.tiers.folders.folder import Folder
from deltafin.tiers.installed.install import ImportRecord
from deltafin.tiers.sizes import KIB
from deltafin.tiers.sources import imported
from deltafin.tiers.sources.repo import RepoSource
from deltafin.tiers.system.hung_calls import HungCallGuard

SAMPLES = 4
SAMPLE = KIB
WORKERS = 8


class Foreign(ModelError):
    """The folder holds other weights than the repo."""


def finished_shards(
    job: JobContext, catalog: Catalog, path: Path, lines: list[str]
) -> tuple[tuple[str, int, int], ...]:
    """Each with its stamp. `lines` are told of those that are there and not whole."""
    folder, guard, shards = Folder(path), HungCallGuard(str(path)), []

    def look(number: int, file: str) -> None:
        if (stamp := folder.stamp(file)) is None:
            return
        try:
            tensors = read_header(folder, file, number)
        except ModelError as error:
            lines.append(f"{error} It is not used.")
            return
        ours = catalog.extents[catalog.extents["file"] == number]
        end = max((tensor.offset + tensor.length for tensor in tensors), default=0)
        if folder.stamp(f"{file}.aria2") or (ours["offset"] + ours["length"] > end).any():
            lines.append(f"{file} is unfinished, and is not used.")
        else:
            shards.append((file, *stamp))

    for number, file in enumerate(catalog.files):
        job.check()
        guard.call(partial(look, number, file))
    return tuple(shards)


def differing_shards(job: JobContext, source: RepoSource, record: ImportRecord) -> list[str]:
    folder, guard = Folder(Path(record.path)), HungCallGuard(record.path)
    repo = source.connect(job.hub)
    count, differing = job.counter("Sampling", sum(size for _, size, _ in record.shards)), []

    def look(shard: tuple[str, int, int]) -> None:
        file, size, _ = shard
        blob = guard.call((folder.path / file).resolve).name  # The hub's cache names it by hash.
        is_other = re.fullmatch("[0-9a-f]{64}", blob) and repo.sha256(file) not in (None, blob)
        places = guard.call(partial(_places, folder, file, size))
        alike = (guard.call(partial(folder.read, file, *p)) == repo.read(file, *p) for p in places)
        if is_other or repo.size(file) != size or not all(alike):
            differing.append(file)
        count(size)

    job.each(record.shards, look, WORKERS)
    return sorted(differing)


def _places(folder: Folder, file: str, size: int) -> list[tuple[int, int]]:
    """The header, the end, and a part of every matrix, since a fine-tune may change only few.

    A layer's experts count as one.
    """
    tensors = read_header(folder, file, 0)
    kinds = {re.sub(r"(?<=experts\.)\d+", "", t.name): t for t in tensors if len(t.shape) > 1}
    parts = [(t.offset + t.length // 2, min(SAMPLE, t.length // 2)) for t in kinds.values()]
    tail = min(SAMPLE, size)
    return [(0, tensors[0].offset), (size - tail, tail), *(part for part in parts if part[1])]


def differing_units(
    job: JobContext, model: OpenModel, source: RepoSource, record: ImportRecord
) -> list[int]:
    """Those of a few that differ from the hub's."""
    catalog, repo = model.catalog, source.connect(job.hub)
    found = imported.ImportedFolder.of(record, catalog, source.replicas.checksums)
    held, slot = np.flatnonzero(found.mask()), job.buffer(model.slot_size)
    units = [int(part[0]) for part in np.array_split(held, 2 * SAMPLES) if len(part)]
    differing = []
    for unit in units:
        file, offset, length = catalog.extents_of(unit)[0]
        theirs = repo.read(catalog.files[file], offset, min(length, SAMPLE))
        try:
            start = found.guard.call(lambda unit=unit: found.files.read(unit, slot))[0]  # type: ignore[misc]
        except OSError:
            start = None
        if start is None or slot[start : start + len(theirs)] != theirs:
            differing.append(unit)
    if len(differing) > len(units) // 2:
        raise Foreign(f"{record.path} holds other weights than {model.manifest.name}.")
    return differing
