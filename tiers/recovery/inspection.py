"""Finds a sound copy of each file of a model's folder, in the home or on a drive. It only reads."""

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from deltafin.tiers.catalog.units import CATALOG, Catalog
from deltafin.tiers.drives.drive import COPIES, Drive
from deltafin.tiers.drives.drive_set import DriveSet
from deltafin.tiers.errors import SlotHeld, StoreError
from deltafin.tiers.home import Home
from deltafin.tiers.installed import install, packing_mark, registry
from deltafin.tiers.installed.manifest import ID, MANIFEST, VERSION, Manifest, model_id
from deltafin.tiers.installed.registry import CONFIG, Registry, checksum_of
from deltafin.tiers.sources import forms
from deltafin.tiers.system.files import NewerFormatError, twice
from deltafin.tiers.system.records import checked_fields, encode_record

RECORDS = {
    install.INSTALL: install.VERSION,
    packing_mark.MARK: packing_mark.VERSION,
    **{form.mark(Path()).name: forms.VERSION for form in forms.FORMS},
}
"""Those that change, and may never have been written, each with its latest version."""


class Place(NamedTuple):
    """A folder with a model's files: the home's, or the copy on a drive."""

    folder: Path
    drive: Drive | None = None

    def read(self, name: str) -> bytes | None:
        """None if it is absent. What cannot be read counts as empty, and so as damaged."""
        read = partial(twice, (self.folder / name).read_bytes)
        try:
            return self.drive.run(read) if self.drive else read()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, SlotHeld):
            return b""


@dataclass
class Inspection:
    manifest: Manifest
    files: dict[str, bytes] = field(default_factory=dict)
    """What the home's folder should hold."""
    copied: dict[str, Place] = field(default_factory=dict)
    """Those of them that are missing or damaged there, and where each was found."""
    lost: list[str] = field(default_factory=list)
    """Those that are sound nowhere."""
    later: list[str] = field(default_factory=list)
    """Records that a later release wrote. They and their copies are left as they are."""


def inspect(home: Home, drives: DriveSet, id: str) -> Inspection | None:
    """None if no sound manifest is left, or only a drive has this commit of an installed repo.

    Raises NewerFormatError.
    """
    own, *copies = places = [Place(home.models / id), *copies_of(drives, id)]
    if not (best := _best_manifest(places, id)):
        return None
    found = Inspection(best[0])
    if best[1] != own:
        others = (each for each in Registry(home.models).manifests() if each.id != model_id(id))
        if found.manifest.revision and any(each.name == found.manifest.name for each in others):
            return None
        found.copied[MANIFEST] = best[1]

    def take(name: str, sound: Callable[[bytes], bytes | None]) -> None:
        for place in (own, *copies):
            if (data := place.read(name)) is not None and (data := sound(data)) is not None:
                found.files[name] = data
                if place != own:
                    found.copied[name] = place
                return

    for name, checksum in found.manifest.files.items():
        take(name, partial(_if_agreeing, checksum))
    found.lost = [name for name in found.manifest.files if name not in found.files]
    if CATALOG in found.copied or CATALOG in found.lost:
        _is_catalog(own.folder)  # One of a later format must not be replaced.
    if not found.manifest.files:
        _adopt(found, own)
    for name, version in RECORDS.items():
        try:
            take(name, partial(_if_record, own.folder / name, version))
        except NewerFormatError:
            found.later.append(name)  # Whoever needs it says so.
    if (
        install.INSTALL not in (*found.files, *found.later)
        and own.read(install.INSTALL) is not None
    ):
        found.lost.append(install.INSTALL)
    found.files[MANIFEST] = encode_record(found.manifest)
    return found


def copies_of(drives: DriveSet, id: str) -> list[Place]:
    return [Place(drive.root / id / COPIES, drive) for drive in drives.all if drive.is_ours]


def model_ids(home: Home, drives: DriveSet) -> list[str]:
    """Of every model that the home or a drive has a folder for."""
    names = {path.name for path in _listed(home.models) if fnmatch(path.name, ID)}
    for drive in (drive for drive in drives.all if drive.is_ours):
        with contextlib.suppress(OSError, SlotHeld):  # The next look at it says so.
            names |= {model_id(path.name) for path in unit_folders(drive)}
    return sorted(names)


def unit_folders(drive: Drive, id: str = ID) -> list[Path]:
    """A model's own, and those of its other forms. Raises OSError or SlotHeld."""
    paths = drive.run(partial(_listed, drive.root))
    return [path for path in paths if fnmatch(path.name, id) or fnmatch(path.name, f"{id}-*")]


def _listed(folder: Path) -> list[Path]:
    """Not by `glob`, which in later Pythons takes an error for an empty folder."""
    try:
        return twice(lambda: sorted(folder.iterdir()))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _best_manifest(places: list[Place], id: str) -> tuple[Manifest, Place] | None:
    """The first that has checksums, or else the first."""
    first = None
    for manifest, place in _manifests(places, id):
        if manifest.files:
            return manifest, place
        first = first or (manifest, place)
    return first


def _manifests(places: list[Place], id: str) -> Iterator[tuple[Manifest, Place]]:
    for place in places:
        data, path = place.read(MANIFEST) or b"", place.folder / MANIFEST
        try:
            manifest = msgspec.convert(checked_fields(path, data, VERSION), Manifest)
        except ValueError:
            continue
        if manifest.id == id:
            yield manifest, place


def _adopt(found: Inspection, own: Place) -> None:
    """The first release kept no checksums. Those made now say only "as it was found"."""
    names = (CATALOG, CONFIG, *registry.SMALL_FILES)
    files = {name: data for name in names if (data := own.read(name)) is not None}
    tables = {name: _table(data) for name, data in files.items() if name.endswith(".json")}
    found.lost = [name for name, table in tables.items() if table is None and name != CONFIG]
    found.lost += [name for name, data in files.items() if not data and name.endswith(".model")]
    if (tables.get(CONFIG) or {}).get("model_type") != found.manifest.family:
        found.lost.append(CONFIG)
    if not _is_catalog(own.folder):
        found.lost.append(CATALOG)
    if not found.lost:
        found.files = files
        checksums = {name: checksum_of(data) for name, data in files.items()}
        found.manifest = msgspec.structs.replace(found.manifest, files=checksums)


def _table(data: bytes) -> dict[str, object] | None:
    with contextlib.suppress(ValueError, RecursionError):
        return table if isinstance(table := json.loads(data), dict) else None
    return None


def _is_catalog(folder: Path) -> bool:
    try:
        Catalog.load(folder / CATALOG)
    except NewerFormatError:
        raise
    except StoreError:
        return False
    return True


def _if_agreeing(checksum: str, data: bytes) -> bytes | None:
    return data if checksum_of(data) == checksum else None


def _if_record(path: Path, version: int, data: bytes) -> bytes | None:
    """With a checksum, also if it had none."""
    try:
        return encode_record(checked_fields(path, data, version))
    except ValueError:
        return None
