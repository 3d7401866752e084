"""Counts what a home holds of each model, with or without a daemon."""

from dataclasses import dataclass

from deltafin.tiers.catalog import Kind
from deltafin.tiers.drive import Drive
from deltafin.tiers.errors import StoreError
from deltafin.tiers.folder import Folder
from deltafin.tiers.home import Home
from deltafin.tiers.models import Manifest, Models
from deltafin.tiers.names import short_name


@dataclass(frozen=True)
class Holding:
    name: str
    source: str
    revision: str | None
    family: str
    experts_total: int = 0
    experts_local: int = 0
    bytes_total: int = 0
    bytes_missing: int = 0
    problem: str | None = None


def census(home: Home) -> list[Holding]:
    models = Models(home.models)
    return [_count(home, models, manifest) for manifest in models.manifests()]


def _count(home: Home, models: Models, manifest: Manifest) -> Holding:
    names = short_name(manifest.name), manifest.name, manifest.revision, manifest.family
    try:
        catalog = models.catalog(manifest)
    except StoreError as error:
        return Holding(*names, problem=f"{error} The model's next use rebuilds it.")
    problem = None
    if manifest.revision:
        local = Drive(home.drive).shelf(manifest.id, catalog).units()
    elif Folder.is_unchanged(manifest.name, manifest.stamps):
        local = set(range(len(catalog)))
    else:
        local, problem = set(), "The folder is absent, or has changed since it was last used."
    experts = catalog.of_kind(Kind.EXPERT).tolist()
    total = catalog.total_bytes
    missing = total - int(catalog.sizes[list(local)].sum())
    return Holding(*names, len(experts), len(local.intersection(experts)), total, missing, problem)
