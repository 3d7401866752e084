"""Counts what a home holds of each model, with or without a daemon. It writes nothing."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from deltafin.tiers.catalog.checksums import CHECKSUMS, Checksums
from deltafin.tiers.catalog.owners import installed_for
from deltafin.tiers.catalog.payload import Mask
from deltafin.tiers.catalog.units import CATALOG, Catalog, Kind
from deltafin.tiers.drives.drive_set import DriveSet
from deltafin.tiers.drives.health import Health
from deltafin.tiers.drives.replicas import Replicas
from deltafin.tiers.drives.volumes import glance
from deltafin.tiers.errors import StoreError
from deltafin.tiers.folders.folder import Folder
from deltafin.tiers.home import Home
from deltafin.tiers.installed import packing_mark
from deltafin.tiers.installed.install import INSTALL, Install
from deltafin.tiers.installed.manifest import MANIFEST, VERSION, Manifest, tower_id
from deltafin.tiers.names.host_share import WHOLE
from deltafin.tiers.names.origin import Hub, short_name
from deltafin.tiers.recovery.inspection import Inspection, inspect, model_ids
from deltafin.tiers.recovery.strays import Stray, find_strays
from deltafin.tiers.sources.forms import FORMS, Form, begun_forms
from deltafin.tiers.sources.repo import RepoSource
from deltafin.tiers.system.files import NewerFormatError
from deltafin.tiers.system.records import read_record


@dataclass(frozen=True)
class Holding:
    name: str
    source: str
    revision: str | None
    family: str
    id: str
    experts_total: int = 0
    experts_local: int = 0
    bytes_total: int = 0
    bytes_missing: int = 0
    bytes_in_place: int = 0
    bytes_on_drives: dict[str, int] = field(default_factory=dict)
    """By the drive's path, replicas and a vision tower included."""
    mode: str = "in place"
    """Or `full`, or `stream`. An import that lacks nothing is read in place, as a folder is."""
    cap: int | None = None
    rate: float | None = None
    """Bytes a second of the latest downloads."""
    problem: str | None = None
    forms: dict[Form, str] = field(default_factory=dict)
    """Each one begun: `built` or `unfinished`. Their bytes count in `bytes_on_drives`."""
    is_place_away: bool = False
    """A folder that is read in place cannot be read now."""
    share: str | None = None
    """Such as `1/2`, where that is what is installed. The totals above are then of the share."""
    bytes_unverified: int = 0
    """Imported, and not yet compared with the hub."""
    stored: tuple[int, int] = 0, 1
    """The bytes that count against the cap, and those that one more expert would."""

    def as_dict(self) -> dict[str, Any]:
        """For `status`, where every form has a key of its own."""
        others = {key: value for key, value in vars(self).items() if key not in ("forms", "stored")}
        return others | {form.name: self.forms.get(form) for form in FORMS}


@dataclass(frozen=True)
class Survey:
    drives: list[Health]
    holdings: list[Holding]
    units: dict[str, tuple[Catalog, Mask]]
    """By a model's id: its catalog, and which units are local."""
    strays: list[Stray]


def census(home: Home) -> list[Holding]:
    return survey(home).holdings


def survey(home: Home, avoid: Collection[str] = ()) -> Survey:
    """Waits a second at most for a drive, and not at all for those whose paths are in `avoid`."""
    drives = DriveSet(home, is_writer=False)
    drives.look(avoid)
    units: dict[str, tuple[Catalog, Mask]] = {}
    holdings, unknown = [], []
    for id in model_ids(home, drives):
        try:
            found = inspect(home, drives, id)
        except NewerFormatError as error:
            # If the manifest itself is the later one, this raises again.
            manifest = read_record(home.models / id / MANIFEST, Manifest, VERSION)
            holdings.append(Holding(*_names(manifest), problem=str(error)))
            continue
        if found:
            holdings.append(_with_damage(_count(home, found, drives, units), found))
        else:
            unknown.append(id)
    return Survey(drives.health(), holdings, units, find_strays(home, drives, unknown))


def _names(manifest: Manifest) -> tuple[str, str, str | None, str, str]:
    name = manifest.name
    return short_name(name), name, manifest.revision, manifest.family, manifest.id


def _with_damage(holding: Holding, found: Inspection) -> Holding:
    damaged = [*found.lost, *found.copied]
    if not damaged or INSTALL in found.lost:  # Reading that one has given its own remedy.
        return holding
    what = f"{damaged[0]} is" if len(damaged) == 1 else f"{len(damaged)} of its files are"
    how = "makes that again" if found.lost else "restores that from a copy"
    problem = f"{what} missing or damaged: the model's next use, or `deltafin verify`, {how}."
    return replace(holding, problem=problem)


def _count(
    home: Home, found: Inspection, drives: DriveSet, units: dict[str, tuple[Catalog, Mask]]
) -> Holding:
    manifest, names = found.manifest, _names(found.manifest)
    # Where the home's folder is damaged, a drive's copy of it is counted.
    folder = next((place.folder for place in found.copied.values()), home.models / manifest.id)
    try:
        catalog = Catalog.load(folder / CATALOG)
    except StoreError as error:
        return Holding(*names, problem=str(error))
    holding, share, checksums = Holding(*names), WHOLE, Checksums(folder / CHECKSUMS)
    if manifest.revision:
        replicas = Replicas(drives, manifest.id, catalog, checksums)
        try:
            source = RepoSource(replicas, Install(folder), np.zeros(0, np.float32), _no_remote)
        except StoreError as error:
            return replace(holding, problem=str(error))
        local, holding = source.local(), _with_install(holding, source)
        share = source.install.record.host_share
    elif _is_unchanged(manifest):
        local = np.ones(len(catalog), bool)
        holding = replace(holding, bytes_in_place=catalog.total_bytes)
    else:
        local = np.zeros(len(catalog), bool)
        problem = "The folder is absent, or has changed since it was last used."
        holding = replace(holding, problem=problem, is_place_away=True)
    if not manifest.revision and packing_mark.is_begun(folder):
        holding = _with_units(holding, Replicas(drives, manifest.id, catalog, checksums))
    for form in (forms := begun_forms(folder)):
        holding = _with_form(holding, form, catalog, drives, folder)
    holding = _with_tower(holding, home, drives)
    units[manifest.id] = catalog, local
    wanted = installed_for(share, catalog, bool(forms))
    experts = wanted & catalog.is_of(Kind.EXPERT)
    return replace(
        holding,
        share=None if share.is_whole else str(share),
        experts_total=int(experts.sum()),
        experts_local=int(local[experts].sum()),
        bytes_total=int(catalog.sizes @ wanted),
        bytes_missing=int(catalog.sizes @ (wanted & ~local)),
    )


def _with_install(holding: Holding, source: RepoSource) -> Holding:
    replicas, sizes, record = source.replicas, source.catalog.sizes, source.install.record
    problem = next(filter(None, (each.problem for each in source.imports)), None)
    if record.wrong:
        problem = _differs(record.wrong[0])
    up = [drive for drive in replicas.drives.all if drive.is_up]
    stored = replicas.sizes
    return replace(
        holding,
        bytes_in_place=int(sizes @ (source.imported() & ~replicas.mask())),
        bytes_on_drives={drive.name: int(replicas.sizes_on(drive).sum()) for drive in up},
        stored=(
            int(stored @ replicas.mask()),
            source.catalog.mean_size(Kind.EXPERT, stored),
        ),
        mode="in place" if record.mode == "stream" and source.imported().all() else record.mode,
        bytes_unverified=int(sizes @ source.unverified()),
        cap=record.cap,
        rate=record.rate,
        problem=problem,
        is_place_away=any(each.problem for each in source.imports),
    )


def _with_form(
    holding: Holding, form: Form, original: Catalog, drives: DriveSet, folder: Path
) -> Holding:
    try:
        state = "built" if form.is_built(folder) else "unfinished"
    except StoreError as error:
        return replace(holding, problem=str(error))
    catalog, checksums = form.derive(original), Checksums(form.checksums(folder))
    holding = _with_units(holding, Replicas(drives, form.id(holding.id), catalog, checksums))
    return replace(holding, forms=holding.forms | {form: state})


def _with_tower(holding: Holding, home: Home, drives: DriveSet) -> Holding:
    id = tower_id(holding.id)
    try:
        if not (found := inspect(home, drives, id)):
            return holding
        folder = next((place.folder for place in found.copied.values()), home.models / id)
        catalog, wrong = Catalog.load(folder / CATALOG), Install(folder).record.wrong
    except StoreError as error:
        return replace(holding, problem=holding.problem or str(error))
    if wrong:
        holding = replace(holding, problem=_differs(wrong[0]))
    return _with_units(holding, Replicas(drives, id, catalog, Checksums(folder / CHECKSUMS)))


def _differs(shard: str) -> str:
    return f"{shard} differs from the hub's: run `deltafin verify --repair`."


def _with_units(holding: Holding, replicas: Replicas) -> Holding:
    stored, up = Counter(holding.bytes_on_drives), (d for d in replicas.drives.all if d.is_up)
    stored.update({drive.name: int(replicas.sizes_on(drive).sum()) for drive in up})
    return replace(holding, bytes_on_drives=dict(stored))


def _is_unchanged(manifest: Manifest) -> bool:
    folder = Folder(Path(manifest.name))
    try:
        return glance(folder.path).call(lambda: folder.is_unchanged(folder.name, manifest.stamps))
    except StoreError:
        return False


def _no_remote(hub: Hub) -> NoReturn:
    raise StoreError("A count fetches nothing.")
