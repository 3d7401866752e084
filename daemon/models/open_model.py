"""An open model: its catalog, its source and its heat, and what a client is told of it."""

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from deltafin.daemon.peers.source import HostedSource
from deltafin.daemon.protocol import Opened
from deltafin.tiers.catalog.owners import owned_by
from deltafin.tiers.catalog.payload import Mask
from deltafin.tiers.catalog.units import Catalog, Indices, Kind
from deltafin.tiers.installed.registry import Manifest
from deltafin.tiers.names.host_share import WHOLE, HostShare
from deltafin.tiers.sources.int8 import ID_SUFFIX
from deltafin.tiers.sources.repo import RepoSource
from deltafin.tiers.sources.source import Source
from deltafin.warmer.heat import Heat


@dataclass(frozen=True, eq=False)
class OpenModel:
    manifest: Manifest
    folder: Path
    catalog: Catalog
    source: Source
    slot_size: int
    heat: Heat
    original: "OpenModel | None" = None
    """For a model with its int8 spine, the same model without."""
    host_share: HostShare = WHOLE
    whole: "OpenModel | None" = None
    """For a host's share, the model that it is a share of."""

    @property
    def id(self) -> str:
        if self.whole:
            return f"{self.whole.id}-{self.host_share}"
        return self.manifest.id + (ID_SUFFIX if self.original else "")

    @functools.cached_property
    def owned(self) -> Mask:
        """The units that its clients use."""
        return owned_by(self.host_share, self.catalog)

    def own(self, kind: Kind) -> Indices:
        units = self.catalog.of_kind(kind)
        return np.asarray(units[self.owned[units]])

    def opened(self) -> Opened:
        spine = "int8" if self.original else "original"
        if isinstance(self.source, HostedSource):  # Nothing of it is to be downloaded first.
            manifest, notes = self.manifest, self.source.borrowed.notes
            known = self.id, manifest.family, str(self.folder), self.slot_size
            return Opened(*known, [], 0, notes=notes, spine=spine, name=manifest.name)
        absent = self.owned & ~self.source.local()
        first_expert = len(self.catalog) - self.heat.values.size
        source = (self.original or self).source
        repo = source if isinstance(source, RepoSource) else None
        return Opened(
            (self.whole or self).id,
            self.manifest.family,
            str(self.folder),
            self.slot_size,
            np.flatnonzero(absent[:first_expert]).tolist(),
            int(absent[first_expert:].sum()),
            repo.install.record.rate if repo else None,
            repo.problems if repo else [],
            spine=spine,
        )
