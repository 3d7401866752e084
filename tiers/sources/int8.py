"""Where the units of a model with an int8 spine come from.

An int8 unit is stored on the drives, or read in place from upstream Deltafin's files. Rounding
always gives the same bytes, so one that is lost is made again and no token changes.
"""

import contextlib
import mmap
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from deltafin.tiers.catalog import int8, payload
from deltafin.tiers.catalog.checksums import Checksums
from deltafin.tiers.catalog.payload import Mask, Starts
from deltafin.tiers.catalog.units import Catalog, Kind
from deltafin.tiers.drives.drive_set import DriveSet
from deltafin.tiers.drives.replicas import Replicas
from deltafin.tiers.errors import SlotHeld, StoreError
from deltafin.tiers.folders.aligned_reads import ByteRange, read_ranges
from deltafin.tiers.folders.upstream import listing
from deltafin.tiers.installed.install import Install
from deltafin.tiers.names.origin import Hub
from deltafin.tiers.sources.imported import ImportedFolder
from deltafin.tiers.sources.repo import RepoSource
from deltafin.tiers.sources.source import Loaded, Source, Tier
from deltafin.tiers.system.files import NewerFormatError, read_record, write_record

VERSION = 1
BUILT = "int8.json"
INT8_LEDGER = "int8-checksums"
ID_SUFFIX = "-int8"
UPSTREAM = "k3-resident-int8/tensors"

_rebuilding = threading.Semaphore(2)  # Each takes a buffer outside the cache.


class _Built(msgspec.Struct):
    version: int


def is_built(model_folder: Path) -> bool:
    """Whether a build once finished. Units lost since do not turn the spine off."""
    try:
        read_record(model_folder / BUILT, _Built, VERSION)
    except FileNotFoundError:
        return False
    except NewerFormatError:
        raise
    except (OSError, StoreError):
        pass  # It says nothing but that it exists.
    return True


def is_begun(model_folder: Path) -> bool:
    """Whether the drives may hold int8 units of the model."""
    return (model_folder / INT8_LEDGER).exists() or (model_folder / BUILT).exists()


class UpstreamInt8:
    """Upstream's two files for each matrix, as the `Files` of an import."""

    def __init__(self, root: Path, catalog: Catalog) -> None:
        self._folder = root / UPSTREAM
        self._catalog = catalog

    def units(self) -> Iterator[int]:
        catalog, sizes = self._catalog, dict(listing(self._folder))
        for unit in catalog.of_kind(Kind.MATRIX).tolist():
            matrices = [piece.tensor for piece in catalog.pieces_of(unit)[::2]]
            if all(
                (sizes.get(name + int8.CODES), sizes.get(name + int8.SCALES))
                == (rows * columns, 2 * rows)
                for name, _, (rows, columns) in matrices
            ):
                yield unit

    def read(self, unit: int, slot: memoryview) -> Starts:
        files, extents = self._catalog.files, self._catalog.extents_of(unit)
        return read_ranges(
            [[ByteRange(self._folder / files[f], *place)] for f, *place in extents], slot
        )


class Int8Source:
    """Passes every unit but the int8 ones on to the original model's source."""

    def __init__(
        self, original: Source, catalog: Catalog, drives: DriveSet, model: str, model_folder: Path
    ) -> None:
        """`catalog` and `model` are the original's."""
        is_built(model_folder)  # Refuses a later format before anything is touched.
        self.catalog = int8.derive(catalog)
        self.origins = int8.Origins(catalog, self.catalog)
        self.original = original
        self._id = model + ID_SUFFIX
        self.checksums = Checksums(model_folder / INT8_LEDGER)
        self.replicas = Replicas(drives, self._id, self.catalog, self.checksums)
        self.imports: list[ImportedFolder] = []
        self._folder = model_folder
        self._install = (
            original.install if isinstance(original, RepoSource) else Install(model_folder)
        )
        self._buffer_size = payload.slot_size(catalog)
        self.scan_imports()

    def scan_imports(self) -> None:
        catalog, records = self.catalog, self._install.record.imports
        roots = [Path(record.path) for record in records if record.kind == "upstream"]
        self.imports = [
            ImportedFolder(root, UpstreamInt8(root, catalog), catalog, self.checksums)
            for root in roots
        ]

    @property
    def readers(self) -> int:
        return max(self.replicas.readers, self.original.readers)

    def is_local(self, unit: int) -> bool:
        if unit not in self.origins.matrices:
            return self.original.is_local(self.origins.same_as(unit))
        return self.is_offered(unit) or all(
            map(self.original.is_local, self.origins.made_from(unit))
        )

    def is_offered(self, unit: int) -> bool:
        """Whether a drive or an import has a file for this int8 unit."""
        return self.replicas.has(unit) or any(each.has(unit) for each in self.imports)

    def has(self, unit: int) -> bool:
        """As `is_offered`, but upstream's bytes count only once they were compared with ours."""
        return self.replicas.has(unit) or (self._is_compared(unit) and self.is_offered(unit))

    def local(self) -> Mask:
        theirs, ours = self.original.local(), self.origins.matrices
        middle = np.array([self.is_local(unit) for unit in ours])
        return np.concatenate(
            [theirs[: ours.start], middle, theirs[self.origins.same_as(ours.stop) :]]
        )

    def would_keep(self, unit: int) -> bool:
        if unit not in self.origins.matrices:
            return self.original.would_keep(self.origins.same_as(unit))
        return self.replicas.choose(unit) is not None

    def load(self, unit: int, slot: memoryview, hub: Hub, is_guess: bool = False) -> Loaded:
        if unit not in self.origins.matrices:
            return self.original.load(self.origins.same_as(unit), slot, hub, is_guess)
        notes: list[str] = []
        starts = self.replicas.read(unit, slot, notes)
        for each in self.imports if not starts and self._is_compared(unit) else ():
            if each.problem and not each.guard.is_hung:
                each.scan()  # It may be back, and looking costs less than rounding.
            starts = starts or each.read(unit, slot, notes)
        if starts:
            return Loaded(starts, Tier.DRIVE, " ".join(notes) or None)
        return self._rebuild(unit, slot, hub, notes)

    def check(self, unit: int, slot: memoryview) -> list[str]:
        if unit not in self.origins.matrices:
            return self.original.check(self.origins.same_as(unit), slot)
        notes: list[str] = []
        holders = self.replicas.holders(unit)
        for drive in holders:
            self.replicas.is_good(drive, unit, slot, notes, set_aside=False)
        for each in self.imports if not holders and self._is_compared(unit) else ():
            if each.read(unit, slot, notes, set_aside=False):
                return []
        return notes

    def forget(self) -> None:
        self.replicas.forget()
        self.checksums.forget()
        self.imports = []

    def quantizer(self, hub: Hub, reads: list[Loaded]) -> int8.Quantizer:
        """`reads` collects how each original unit came."""

        def read(unit: int, buffer: memoryview) -> Starts:
            reads.append(self.original.load(unit, buffer, hub))
            return reads[-1].starts

        return int8.Quantizer(self.origins, memoryview(mmap.mmap(-1, self._buffer_size)), read)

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
        """What was rounded just now, in place of its copies. Raises OSError."""
        checksum = payload.checksum(data, starts, self.catalog.extents_of(unit))
        self._overrule(unit, checksum)
        self.replicas.write(unit, data, starts, self.replicas.holders(unit), checksum)

    def disown(self, origin: int) -> None:
        """Makes every copy of what was rounded from this original unit fail its check."""
        layer = self.origins.original.layers[origin]
        for unit in self.origins.matrices:
            is_near = self.catalog.layers[unit] == layer and self._is_compared(unit)
            if is_near and origin in self.origins.made_from(unit):
                self.checksums.record(unit, 0)

    def mark_built(self) -> None:
        """Raises OSError."""
        write_record(self._folder / BUILT, _Built(VERSION))

    def delete(self) -> None:
        """The mark goes first, so that a deletion that is cut short leaves the spine off."""
        (self._folder / BUILT).unlink(missing_ok=True)
        self.replicas.drives.remove_model(self._id)
        (self._folder / INT8_LEDGER).unlink(missing_ok=True)
        self.forget()

    def _is_compared(self, unit: int) -> bool:
        return self.checksums.recorded(unit) is not None

    def _overrule(self, unit: int, checksum: int) -> None:
        """If a unit was other bytes before, neither its copies nor saved states count any more."""
        if self.checksums.recorded(unit) not in (None, checksum):
            self._install.note_mend()
            self.checksums.record(unit, checksum)

    def _rebuild(self, unit: int, slot: memoryview, hub: Hub, notes: list[str]) -> Loaded:
        reads: list[Loaded] = []
        try:
            with _rebuilding:
                starts = self.quantizer(hub, reads).fill(unit, slot)
        except SlotHeld:
            raise
        except StoreError as error:
            lack = f"The int8 unit {self.catalog.key(unit)} cannot be made again. {error}"
            raise StoreError(" ".join([*notes, lack])) from error
        notes += [read.warning for read in reads if read.warning]
        notes.append("Parts of the int8 spine are made again from the original, which takes time.")
        # What an absent drive holds will come back, and a spine that was deleted must not.
        is_away = any(self.replicas.held(drive)[unit] for drive in self.replicas.drives.away)
        is_away = is_away or any(each.problem for each in self.imports)
        try:
            if not is_away and is_built(self._folder):
                self.store(unit, slot, starts)
            else:
                self._overrule(unit, payload.checksum(slot, starts, self.catalog.extents_of(unit)))
        except OSError as error:
            notes.append(f"They cannot be kept ({error.strerror}): free some space.")
        except StoreError as error:
            notes.append(str(error))
        is_fetched = any(read.tier is Tier.REMOTE for read in reads)
        return Loaded(starts, Tier.REMOTE if is_fetched else Tier.DRIVE, " ".join(notes))
