"""Tells whether two hosts have the same weights, without reading them all."""

import os
from pathlib import Path

import numpy as np
import xxhash

from deltafin.client.store.client import StoreClient
from deltafin.tiers.catalog.units import CATALOG, Catalog, Kind
from deltafin.tiers.errors import ModelError

SAMPLED_EXPERTS = 512
SAMPLE_BYTES = 4096


def fingerprint(store: StoreClient) -> str:
    catalog, digest = store.catalog, xxhash.xxh3_128()
    digest.update((store.folder / "config.json").read_bytes())
    for table in (catalog.units, catalog.pieces):
        digest.update(table.tobytes())
    if store.origin.is_folder:
        # A folder's id holds the times of its files, which differ between copies.
        digest.update(samples(Path(store.origin.name), Catalog.load(store.folder / CATALOG)))
    else:
        digest.update(store.model.id.encode())
    return digest.hexdigest()


def samples(folder: Path, catalog: Catalog) -> bytes:
    """The start of every tensor, since a fine-tune may change only one matrix of each layer."""
    experts = catalog.of_kind(Kind.EXPERT)
    some = experts[np.unique(np.arange(SAMPLED_EXPERTS) * len(experts) // SAMPLED_EXPERTS)]
    found = []
    for unit in [*np.flatnonzero(~catalog.is_of(Kind.EXPERT)).tolist(), *some.tolist()]:
        extents = catalog.extents_of(unit)
        for piece in catalog.pieces_of(unit):
            if not piece.row:
                file, start, length = extents[piece.extent]
                size = min(length - piece.offset, SAMPLE_BYTES)
                found.append(_read(folder / catalog.files[file], start + piece.offset, size))
    return b"".join(found)


def _read(path: Path, offset: int, size: int) -> bytes:
    try:
        with path.open("rb", buffering=0) as shard:
            return os.pread(shard.fileno(), size, offset)
    except OSError as error:
        raise ModelError(f"Cannot read {path} ({error.strerror}).") from error
