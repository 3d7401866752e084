"""Keeps each model's folder sound: mends it from the drives' copies, and keeps those current."""

import contextlib
import logging
from functools import partial
from pathlib import Path

from deltafin.tiers.drives.drive import COPIES, Drive
from deltafin.tiers.drives.drive_set import DriveSet
from deltafin.tiers.errors import SlotHeld, StoreError, attempt
from deltafin.tiers.home import Home
from deltafin.tiers.installed import default_model, packing_mark
from deltafin.tiers.installed.manifest import MANIFEST, Manifest, tower_id
from deltafin.tiers.installed.registry import Registry
from deltafin.tiers.recovery import inspection
from deltafin.tiers.recovery.inspection import Inspection, Place, inspect
from deltafin.tiers.recovery.strays import Stray, find_strays
from deltafin.tiers.sources.forms import FORMS, Form, begun_forms
from deltafin.tiers.system.files import private_folder, sweep
from deltafin.tiers.system.records import contents_of, keep_file

log = logging.getLogger(__name__)

Files = dict[str, bytes | None]
"""By name. None is a file that must not be there."""


class Keeper:
    """For whoever holds the home's lock, on any thread."""

    def __init__(self, home: Home, drives: DriveSet) -> None:
        self.registry = Registry(home.models)
        self.lock = drives.lock
        """Also held while a model's folder or its copies change."""
        self._home, self._drives = home, drives
        self._news = drives.news
        self._copied: set[tuple[str, Path]] = set()
        self.registry.sweep()

    def take_news(self) -> list[str]:
        """What has been mended since anyone last asked, as sentences for the user."""
        with self.lock:
            return [self._news.pop(0) for _ in range(len(self._news))]

    def tell(self, sentence: str) -> None:
        log.warning("%s", sentence)
        self._news.append(sentence)

    def manifests(self) -> list[Manifest]:
        """Of all models, once those that only a drive knows of are back in the home."""
        with self.lock:
            known = {manifest.id: manifest for manifest in self.registry.manifests()}
            for id in inspection.model_ids(self._home, self._drives):
                if id not in known and (found := self._mended(id)):
                    known[id] = found.manifest
                    self._recall_default(found.manifest.name)
            return sorted(known.values(), key=lambda manifest: manifest.id)

    def strays(self) -> list[Stray]:
        with self.lock:
            known = {manifest.id for manifest in self.manifests()}
            ids = inspection.model_ids(self._home, self._drives)
            return find_strays(self._home, self._drives, [id for id in ids if id not in known])

    def check(self, id: str, is_thorough: bool = False) -> Inspection | None:
        """Mends the home's folder. Each drive's copy is read once, or again if `is_thorough`."""
        with self.lock:
            found = self._mended(id)
            if found and not found.lost and self._has_units(found.manifest):
                files = dict.fromkeys(inspection.RECORDS.keys() - found.later) | found.files
                for place in inspection.copies_of(self._drives, id):
                    if is_thorough or (id, place.folder) not in self._copied:
                        self._copy(id, place, files)
            return found

    def check_all(self) -> None:
        """Of the home's own records too. What fails here fails again where it is needed."""
        with self.lock:
            self._drives.keep_list()
            with contextlib.suppress(StoreError, OSError):
                for manifest in self.manifests():
                    for id in (manifest.id, tower_id(manifest.id)):
                        with contextlib.suppress(StoreError, OSError):
                            self.check(id, is_thorough=True)
                self._copy_default()

    def overwrite_copies(self, drive: Drive) -> None:
        """A drive that was given up and comes back has missed changes, and is not believed."""
        with self.lock:
            for manifest in self.registry.manifests() if drive.is_ours else ():
                for id in (manifest.id, *self.registry.towers(manifest.id)):
                    self._delete_copy(drive, id, *inspection.RECORDS)

    def unmark(self, id: str, form: Form) -> None:
        """Turns a form off. The copies go first, or one would turn it on again."""
        mark = form.mark(self._home.models / id)
        with self.lock:
            for drive in self._drives.all:
                self._delete_copy(drive, id, mark.name)
            with attempt(f"delete {mark}", "mend that, and run the command again."):
                mark.unlink(missing_ok=True)

    def _has_units(self, manifest: Manifest) -> bool:
        """Whether the drives may hold any. A plain folder needs no copies: it is its own."""
        folder = self.registry.folder(manifest)
        return bool(manifest.revision or begun_forms(folder) or packing_mark.is_begun(folder))

    def remove(self, id: str) -> None:
        """The units go first, so that a removal that is cut short can be asked for again."""
        self._drives.remove_model(id)
        with self.lock:
            self._drives.remove_model(id)  # A copy may have been made meanwhile.
            self._copied = {each for each in self._copied if not each[0].startswith(id)}
            with attempt("delete", "mend that, and run the command again.", str(self._home.models)):
                self.registry.remove(id)

    def remove_named(self, name: str) -> set[str]:
        """All that is stored of a model, or under an id that has no record. Gives the ids."""
        known = self.manifests()
        if name in inspection.model_ids(self._home, self._drives):
            if all(manifest.id != name for manifest in known):
                self._drives.require_all()
                self.remove(name)
            return {name}
        manifests = [manifest for manifest in known if manifest.name == name]
        if any(map(self._has_units, manifests)):
            self._drives.require_all()
        with attempt("delete", "mend that, and run the command again.", str(self._home.models)):
            default_model.unset_default(self._home, name)
        for manifest in manifests:
            self.remove(manifest.id)
        self._copy_default()
        return {manifest.id for manifest in manifests}

    def _mended(self, id: str) -> Inspection | None:
        if not (found := inspect(self._home, self._drives, id)):
            return None
        folder, remedy = self._home.models / id, "free some space, or check the disk."
        # The manifest last, since a folder without one is restored again.
        for name in sorted(found.files, key=MANIFEST.__eq__):
            if name in found.copied:
                with attempt(f"restore {folder / name}", remedy):
                    private_folder(self._home.models)
                    keep_file(private_folder(folder) / name, found.files[name])
            elif name in (MANIFEST, *inspection.RECORDS) and (id, folder) not in self._copied:
                with contextlib.suppress(OSError):  # It only gains a checksum.
                    keep_file(folder / name, found.files[name])
        if found.copied:
            self.tell(_restored(found))
        if (id, folder) not in self._copied:
            self._copied.add((id, folder))
            self._notice_forms(id, folder)
        return found

    def _notice_forms(self, id: str, folder: Path) -> None:
        """Of a build that was not finished, only its checksums tell, and they have no copy."""
        for drive in (drive for drive in self._drives.all if drive.is_ours):
            with contextlib.suppress(OSError, SlotHeld):
                names = {path.name for path in inspection.unit_folders(drive, id)}
                for form in set(FORMS) - set(begun_forms(folder)):
                    if form.id(id) in names:
                        form.checksums(folder).touch(0o600)

    def _copy(self, id: str, place: Place, files: Files) -> None:
        drive = place.drive
        assert drive
        if drive.space.is_read_only or (drive.entry.is_draining and not drive.is_home):
            return
        due = {name: data for name, data in files.items() if place.read(name) != data}

        def write() -> None:
            for folder in (place.folder.parent, place.folder):
                folder.mkdir(mode=0o700, exist_ok=True)
            sweep(place.folder)
            for name in sorted(due, key=MANIFEST.__eq__):
                _put(place.folder / name, due[name])

        try:
            if due:
                drive.change(write)
            self._copied.add((id, place.folder))
        except OSError as error:
            self._copied.discard((id, place.folder))
            log.warning("Cannot copy a model's records to %s (%s).", drive.name, error.strerror)

    def _delete_copy(self, drive: Drive, id: str, *names: str) -> None:
        place = Place(drive.root / id / COPIES, drive)
        for name in names if drive.is_up else ():
            if place.read(name) is not None:
                with attempt(f"write to {drive.name}", "mend that, and run the command again."):
                    drive.change(partial(_put, place.folder / name, None))

    def _copy_default(self) -> None:
        try:
            data = default_model.encoded(default_model.default_name(self._home))
        except (StoreError, OSError):
            return
        path = self._home.models / default_model.FILE
        with contextlib.suppress(OSError):
            if data is not None:
                keep_file(path, data)
        for drive in (d for d in self._drives.all if d.is_home or not d.entry.is_draining):
            path = drive.root / default_model.FILE
            with contextlib.suppress(OSError, SlotHeld):
                if drive.is_ours and drive.run(partial(contents_of, path)) != data:
                    drive.change(partial(_put, path, data))

    def _recall_default(self, name: str) -> None:
        """A home that was lost has the default of its drives again."""
        with contextlib.suppress(StoreError, OSError):
            drives = (drive for drive in self._drives.all if drive.is_ours)
            names = (drive.run(partial(default_model.name_in, drive.root)) for drive in drives)
            if default_model.default_name(self._home) is None and name in names:
                default_model.set_default(self._home, name)


def _put(path: Path, data: bytes | None) -> None:
    """A copy is not worth a full flush: a job ends with one, and a damaged copy is made again."""
    if data is None:
        path.unlink(missing_ok=True)
    else:
        keep_file(path, data, is_durable=False)


def _restored(found: Inspection) -> str:
    names, name = list(found.copied), found.manifest.title
    drive = found.copied[names[0]].drive
    assert drive
    what = f"{names[0]} of {name} was" if len(names) == 1 else f"{len(names)} files of {name} were"
    verb = "is" if len(names) == 1 else "are"
    return f"{what} missing or damaged, and {verb} restored from the copy on {drive.name}."
