"""Units and records that no model accounts for. They are reported, and never dropped unasked."""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from deltafin.tiers.catalog.checksums import CHECKSUMS
from deltafin.tiers.drives.drive_set import DriveSet
from deltafin.tiers.drives.unit_files import SUFFIX
from deltafin.tiers.errors import SlotHeld
from deltafin.tiers.home import Home
from deltafin.tiers.installed.install import INSTALL
from deltafin.tiers.installed.manifest import MANIFEST
from deltafin.tiers.recovery.inspection import inspect, unit_folders


@dataclass(frozen=True)
class Stray:
    id: str
    folders: list[Path]

    @property
    def problem(self) -> str:
        return (
            f"No installed model accounts for the files in {self.folders[-1]}: if their record was "
            "lost, `deltafin setup MODEL` takes them back. They may also be another commit's, or "
            f"another home's. `deltafin remove {self.id}` deletes them."
        )


def find_strays(home: Home, drives: DriveSet, ids: Collection[str]) -> list[Stray]:
    """Among those ids. The copy of another host's model has none of the files that count."""
    strays = []
    for id in ids:
        own = home.models / id
        folders = [own] * any((own / name).exists() for name in (MANIFEST, INSTALL, CHECKSUMS))
        for drive in (drive for drive in drives.all if drive.is_ours):
            with contextlib.suppress(OSError, SlotHeld):
                folders += [f for f in unit_folders(drive, id) if drive.run(partial(first_unit, f))]
        if folders and not inspect(home, drives, id):
            strays.append(Stray(id, folders))
    return strays


def first_unit(folder: Path) -> Path | None:
    """macOS may put a `._` file beside each, which is none."""
    return next(folder.rglob(f"[!.]*{SUFFIX}"), None)
