"""An open model: its catalog, its source and its heat, and what a client is told of it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from deltafin.daemon.protocol import Opened
from deltafin.tiers.catalog import payload
from deltafin.tiers.catalog.owners import owned_by
from deltafin.tiers.catalog.packed_rows import can_pack
from deltafin.tiers.catalog.payload import Mask
from deltafin.tiers.catalog.units import Catalog, Indices, Kind
from deltafin.tiers.installed.manifest import Manifest
from deltafin.tiers.names.addresses import is_hosted
from deltafin.tiers.names.host_share import WHOLE, HostShare
from deltafin.tiers.sources.forms import Form
from deltafin.tiers.sources.repo import RepoSource
from deltafin.tiers.sources.source import Source
from deltafin.warmer.heat import Heat


@dataclass(frozen=True, eq=False)
class OpenModel:
    manifest: Manifest
    folder: Path
    source: Source
    heat: Heat
    repo: RepoSource | None = None
    """The source again, if it is a repo's: jobs download through it, and change its install."""
    form: Form | None = None
    original: "OpenModel | None" = None
    """For a model in another form, the same model in none."""
    host_share: HostShare = WHOLE
    whole: "OpenModel | None" = None
    """For a host's share, the model that it is a share of."""

    @property
    def id(self) -> str:
        if self.whole:
            return f"{self.whole.id}-{self.host_share}"
        return self.form.id(self.manifest.id) if self.form else self.manifest.id

    @property
    def spine(self) -> str:
        return self.form.name if self.form else "original"

    @functools.cached_property
    def catalog(self) -> Catalog:
        return self.source.catalog

    @functools.cached_property
    def slot_size(self) -> int:
        return payload.slot_size(self.catalog)

    @functools.cached_property
    def owned(self) -> Mask:
        """The units that its clients use."""
        return owned_by(self.host_share, self.catalog)

    @property
    def edition(self) -> str:
        """Of a vision tower."""
        return f"{self.id}.{self.repo.install.record.edition}" if self.repo else self.id

    def own(self, kind: Kind) -> Indices:
        units = self.catalog.of_kind(kind)
        return np.asarray(units[self.owned[units]])

    def to_pack(self) -> tuple[Mask, Mask]:
        """What `setup --pack` converts on the drives, and what it builds beside a folder."""
        replicas, stored = self.source.replicas, np.zeros(len(self.catalog), bool)
        if not replicas:
            return stored, stored
        for drive in (drive for drive in replicas.drives.all if drive.is_up):
            stored |= replicas.held_plain(drive)
        in_place = self.source.local() & ~replicas.mask() & self.catalog.is_of(Kind.MATRIX)
        return stored, in_place & (replicas.packing.sizes > 0) & self.owned

    def packing_gain(self) -> int:
        """0 where nearly all is packed, since the rest is likely to be what does not shrink."""
        if self.form or not can_pack():
            return 0
        source, units = self.source, np.logical_or(*self.to_pack())
        gains = (self.catalog.sizes - source.packing.sizes_if(True)) * source.local()
        return gain if (gain := int(gains @ units)) * 10 > gains @ source.packed() else 0

    def opened(self, notes: Sequence[str] = ()) -> Opened:
        absent = self.owned & self.source.to_download()
        first_expert = self.catalog.first_expert
        repo, name = (self.original or self).repo, self.manifest.name
        return Opened(
            (self.whole or self).id,
            self.manifest.family,
            str(self.folder),
            self.slot_size,
            np.flatnonzero(absent[:first_expert]).tolist(),
            int(absent[first_expert:].sum()),
            repo.install.record.rate if repo else None,
            [*notes, *self.source.problems],
            self.spine,
            name if is_hosted(name) else None,
            self.packing_gain(),
            self.edition if self.manifest.tower_of else "",
        )
