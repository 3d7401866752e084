"""Tells whether two hosts have the same weights, without reading them all."""

import os
from pathlib import Path

import numpy as np
import xxhash

from deltafin.client.session import Session
from deltafin.tiers.catalog import CATALOG, Catalog

SAMPLES = 1024
SAMPLE_BYTES = 4096


def fingerprint(session: Session) -> str:
    catalog, digest = session.catalog, xxhash.xxh3_128()
    digest.update((session.folder / "config.json").read_bytes())
    for table in (catalog.units, catalog.pieces):
        digest.update(table.tobytes())
    if session.origin.is_folder:
        # A folder's id holds the times of its files, which differ between copies.
        digest.update(_samples(Path(session.origin.name), Catalog.load(session.folder / CATALOG)))
    else:
        digest.update(session.model.id.encode())
    return digest.hexdigest()


def _samples(folder: Path, catalog: Catalog) -> bytes:
    """Of every kind of unit, since a fine-tune may have changed only one."""
    found = []
    for kind in sorted(set(catalog.kinds)):
        units = catalog.of_kind(kind)
        for unit in units[np.unique(np.arange(SAMPLES) * len(units) // SAMPLES)].tolist():
            file, offset, length = catalog.extents_of(unit)[0]
            with (folder / catalog.files[file]).open("rb", buffering=0) as shard:
                found.append(os.pread(shard.fileno(), min(length, SAMPLE_BYTES), offset))
    return b"".join(found)
