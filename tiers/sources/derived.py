"""Where the units of a model in another form come from.

A converted unit is stored on the drives, or read in place from upstream Deltafin's files.
Converting always gives the same bytes, so one that is lost is made again and no token changes.
"""

import contextlib
import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from deltafin.tiers.catalog import payload
from deltafin.tiers.catalog.checksums import Checksums
from deltafin.tiers.catalog.derived import Converter, Origins
from deltafin.tiers.catalog.payload import Mask, Starts
from deltafin.tiers.drives.drive_set import DriveSet
from deltafin.tiers.drives.replicas import Replicas
from deltafin.tiers.errors import SlotHeld, StoreError
from deltafin.tiers.installed.install import Install
from deltafin.tiers.names.origin import Hub
from deltafin.tiers.sources.forms import Form
from deltafin.tiers.sources.imported import DerivedFiles, ImportedFolder
from deltafin.tiers.sources.source import Loaded, Source, Tier
from deltafin.tiers.system.direct_reads import DirectRead

_rebuilding = threading.Semaphore(2)  # Each takes a buffer outside the cache.


class DerivedSource(Source):
    """Passes every unit but the converted ones on to the original model's source."""

    replicas: Replicas

    def __init__(
        self, form: Form, original: Source, drives: DriveSet, model: str, install: Install
    ) -> None:
        """`model` is the original's id."""
        self.form, self.original = form, original
        self._id, self._install, self._folder = form.id(model), install, install.folder
        form.is_built(self._folder)  # Refuses a later format before anything is touched.
        self.catalog = form.derive(original.catalog)
        self.origins = Origins(original.catalog, self.catalog)
        self.converted = self.origins.converted
        self.checksums = Checksums(form.checksums(self._folder))
        self.replicas = Replicas(drives, self._id, self.catalog, self.checksums)
        self.imports: list[ImportedFolder] = []
        self.scan_imports()

    def scan_imports(self) -> None:
        catalog, records = self.catalog, self._install.record.imports
        roots = [Path(record.path) for record in records if record.kind == "upstream"]
        if place := self.form.upstream:
            self.imports = [
                ImportedFolder(root, DerivedFiles(root / place, catalog), catalog, self.checksums)
                for root in roots
            ]

    @property
    def problems(self) -> list[str]:
        return self.original.problems

    def is_local(self, unit: int) -> bool:
        if unit not in self.converted:
            return self.original.is_local(self.origins.same_as(unit))
        return self.is_offered(unit) or all(
            map(self.original.is_local, self.origins.made_from(unit))
        )

    def is_offered(self, unit: int) -> bool:
        """Whether a drive or an import has a file for this converted unit."""
        return self.replicas.has(unit) or any(each.has(unit) for each in self.imports)

    def has(self, unit: int) -> bool:
        """As `is_offered`, but upstream's bytes count only once they were compared with ours."""
        return self.replicas.has(unit) or (self._is_compared(unit) and self.is_offered(unit))

    def local(self) -> Mask:
        return self._around(self.original.local(), [self.is_local(u) for u in self.converted])

    def packed(self) -> Mask:
        return self._around(self.original.packed(), [False] * len(self.converted))

    def would_keep(self, unit: int) -> bool:
        if unit not in self.converted:
            return self.original.would_keep(self.origins.same_as(unit))
        return self.replicas.choose(unit) is not None

    def balance(self, experts: Sequence[int]) -> None:
        self.original.balance([self.origins.same_as(unit) for unit in experts])

    def direct(self, unit: int, slot_size: int, packed: bool = False) -> DirectRead | None:
        if unit not in self.converted:
            return self.original.direct(self.origins.same_as(unit), slot_size, packed)
        return self.replicas.direct(unit, packed)

    def load_packed(self, unit: int, slot: memoryview, hub: Hub, is_guess: bool = False) -> Loaded:
        if unit not in self.converted:
            return self.original.load_packed(self.origins.same_as(unit), slot, hub, is_guess)
        return super().load_packed(unit, slot, hub, is_guess)

    def load(self, unit: int, slot: memoryview, hub: Hub, is_guess: bool = False) -> Loaded:
        if unit not in self.converted:
            return self.original.load(self.origins.same_as(unit), slot, hub, is_guess)
        notes: list[str] = []
        starts = self.replicas.read(unit, slot, notes)
        for each in self.imports if not starts and self._is_compared(unit) else ():
            if each.problem and not each.guard.is_hung:
                each.scan()  # It may be back, and looking costs less than converting.
            starts = starts or each.read(unit, slot, notes)
        if starts:
            return Loaded(starts, Tier.DRIVE, " ".join(notes) or None)
        return self._rebuild(unit, slot, hub, notes)

    def check(self, unit: int, slot: memoryview) -> list[str]:
        if unit not in self.converted:
            return self.original.check(self.origins.same_as(unit), slot)
        holders, notes = self.replicas.holders(unit), super().check(unit, slot)
        for each in self.imports if not holders and self._is_compared(unit) else ():
            if each.read(unit, slot, notes, set_aside=False):
                return []
        return notes

    def forget(self) -> None:
        super().forget()
        self.imports = []

    def converter(self, hub: Hub, reads: list[Loaded]) -> Converter:
        """`reads` collects how each original unit came."""

        def read(unit: int, buffer: memoryview) -> Starts:
            reads.append(self.original.load(unit, buffer, hub))
            return reads[-1].starts

        return Converter(self.origins, self.form.fill, read)

    def adopt(self, unit: int, checksum: int, scratch: memoryview) -> bool:
        """Reads the unit in place from now on, if an import has these very bytes."""
        extents = self.catalog.extents_of(unit)
        for each in (each for each in self.imports if each.has(unit)):
            with contextlib.suppress(OSError):
                starts = each.guard.call(partial(each.files.read, unit, scratch))
                if payload.checksum(scratch, starts, extents) == checksum:
                    self._overrule(unit, checksum)
                    self.checksums.record(unit, checksum)
                    return True
        return False

    def store(self, unit: int, data: memoryview, starts: Starts) -> None:
        """What was made just now, in place of its copies. Raises OSError."""
        checksum = payload.checksum(data, starts, self.catalog.extents_of(unit))
        self._overrule(unit, checksum)
        self.replicas.write(unit, data, starts, self.replicas.holders(unit), checksum)

    def disown(self, origin: int) -> None:
        """From now on, every copy of what was made from this original unit fails its check."""
        layer = self.origins.original.layers[origin]
        for unit in self.converted:
            is_near = self.catalog.layers[unit] == layer and self._is_compared(unit)
            if is_near and origin in self.origins.made_from(unit):
                self.checksums.record(unit, 0)

    def delete(self) -> None:
        """Once the form's mark is gone, so that a deletion that is cut short leaves it off."""
        self.replicas.drives.remove_model(self._id)
        self.form.checksums(self._folder).unlink(missing_ok=True)
        self.forget()

    def _around(self, theirs: Mask, ours: list[bool]) -> Mask:
        after = theirs[self.origins.same_as(self.converted.stop) :]
        return np.concatenate([theirs[: self.converted.start], ours, after])

    def _is_compared(self, unit: int) -> bool:
        return self.checksums.recorded(unit) is not None

    def _overrule(self, unit: int, checksum: int) -> None:
        """If a unit was other bytes before, neither its copies nor saved states count any more."""
        if self.checksums.recorded(unit) not in (None, checksum):
            self._install.note_mend()
            self.checksums.record(unit, checksum)

    def _rebuild(self, unit: int, slot: memoryview, hub: Hub, notes: list[str]) -> Loaded:
        name, reads = self.form.name, list[Loaded]()
        try:
            with _rebuilding:
                starts = self.converter(hub, reads).make(unit, slot)
        except SlotHeld:
            raise
        except StoreError as error:
            lack = f"The {name} unit {self.catalog.key(unit)} cannot be made again. {error}"
            raise StoreError(" ".join([*notes, lack])) from error
        notes += [read.warning for read in reads if read.warning]
        notes.append(
            f"Parts of the {name} spine are made again from the original, which takes time."
        )
        # What an absent drive holds will come back, and a form that was deleted must not.
        is_away = any(self.replicas.held(drive)[unit] for drive in self.replicas.drives.away)
        is_away = is_away or any(each.problem for each in self.imports)
        try:
            if not is_away and self.form.is_built(self._folder):
                self.store(unit, slot, starts)
            else:
                self._overrule(unit, payload.checksum(slot, starts, self.catalog.extents_of(unit)))
        except OSError as error:
            notes.append(f"They cannot be kept ({error.strerror}): free some space.")
        except StoreError as error:
            notes.append(str(error))
        is_fetched = any(read.tier is Tier.REMOTE for read in reads)
        return Loaded(starts, Tier.REMOTE if is_fetched else Tier.DRIVE, " ".join(notes))
