"""Where a repo's units come from: the nearest good copy, then the remote."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from deltafin.tiers.catalog import payload
from deltafin.tiers.catalog.payload import Mask, Starts
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.drives.drive import Drive
from deltafin.tiers.drives.replicas import Replicas
from deltafin.tiers.drives.throughput import Throughput
from deltafin.tiers.drives.volumes import GLANCE_S
from deltafin.tiers.errors import StoreError
from deltafin.tiers.installed.install import Install, InstallRecord
from deltafin.tiers.names.origin import Hub
from deltafin.tiers.sources.imported import ImportedFolder
from deltafin.tiers.sources.source import Loaded, Source, Tier
from deltafin.tiers.system.direct_reads import DirectRead

if TYPE_CHECKING:
    from deltafin.tiers.remote.hub import HubRepo


DEMAND_LINGERS_S = 1.0
SAVE_RATE_EVERY_S = 30.0
MARGIN = 1.25
"""Without it, two experts of like heat would take turns, and wear the drive for nothing."""


class RepoSource(Source):
    """Whatever is fetched and admitted is on a drive before anyone is told of it."""

    replicas: Replicas

    def __init__(
        self,
        replicas: Replicas,
        install: Install,
        heat: npt.NDArray[np.float32],
        connect: Callable[[Hub], "HubRepo"],
    ) -> None:
        """`heat` is a live view with a value for each expert."""
        self.replicas = replicas
        self.catalog = replicas.catalog
        self.install = install
        replicas.before_packing = install.note_packed
        self.connect = connect
        self.link = Throughput(install.record.rate or 0.0)
        self.imports: list[ImportedFolder] = []
        self._heat = heat
        self._fetching: set[object] = set()
        self._admitted: set[int] = set()
        self._admitting = threading.Lock()
        self._quiet_from = self._rate_due = 0.0
        self.scan_imports()

    def scan_imports(self) -> None:
        patience = None if self.replicas.drives.is_writer else GLANCE_S
        known = {each.record: each for each in self.imports}
        for each in known.values():
            each.scan()
        self.imports = [
            known.get(record)
            or ImportedFolder.of(record, self.catalog, self.replicas.checksums, patience)
            for record in self.install.record.imports
        ]
        self.devices = {each.device for each in self.imports}

    @property
    def problems(self) -> list[str]:
        problems = [each.problem for each in self.imports]
        return list(filter(None, [*(d.problem for d in self.replicas.drives.away), *problems]))

    def is_local(self, unit: int) -> bool:
        return self.replicas.has(unit) or any(each.has(unit) for each in self.imports)

    def local(self) -> Mask:
        return self.replicas.mask() | self.imported()

    def packed(self) -> Mask:
        return self.replicas.packed() & (self.replicas.mask() | ~self.imported())

    def imported(self) -> Mask:
        mask = np.zeros(len(self.catalog), bool)
        for each in self.imports:
            mask |= each.mask()
        return mask

    def from_imports(self) -> Mask:
        """Those that are read from one, or may have been packed from one."""
        stored, is_spine = self.replicas.mask(), self.catalog.is_of(Kind.MATRIX)
        packed = stored & is_spine & self.install.record.has_imported_spine
        return packed | (self.imported() & ~stored)

    def unverified(self) -> Mask:
        """Imported units that nothing has yet compared with the hub."""
        proven = {*self.install.record.checked, *self.install.record.compared}
        doubted = [file not in proven for file in self.catalog.files]
        return self.from_imports() & self.catalog.in_files(doubted)

    def doubt_unrecorded(self) -> None:
        """Before any read: a proof holds only while the checksums of that time do."""
        proven = np.flatnonzero(self.from_imports() & ~self.unverified()).tolist()
        units = self.replicas.checksums.unrecorded(proven)
        if shards := {shard for unit in units for shard in self._shards(unit)}:
            with contextlib.suppress(StoreError):
                self.install.doubt(shards)

    def is_in_demand(self) -> bool:
        """Whether a client waits for the remote, or did so just now and will again."""
        return bool(self._fetching) or time.monotonic() < self._quiet_from

    def would_keep(self, unit: int) -> bool:
        return self._has_room(unit) or self._victim(unit) is not None

    def keep(
        self, unit: int, data: memoryview, starts: Starts, drives: Sequence[Drive] = ()
    ) -> bool:
        """Stores what was fetched, unless that is local already. Raises OSError if it cannot."""
        checksum = self._checksum(unit, data, starts)
        if self.replicas.checksums.recorded(unit) == checksum and self.is_local(unit):
            return False
        self.store(unit, data, starts, drives, checksum)
        return True

    def store(
        self,
        unit: int,
        data: memoryview,
        starts: Starts,
        drives: Sequence[Drive] = (),
        checksum: int | None = None,
    ) -> None:
        """In place of its copies, if it has any. Other bytes than before undo a shard's proof."""
        if checksum is None:
            checksum = self._checksum(unit, data, starts)
        if self.replicas.checksums.recorded(unit) not in (None, checksum):
            self.install.note_mend(self._shards(unit))
        self.replicas.write(unit, data, starts, self.replicas.holders(unit) or drives, checksum)

    def admit(self, unit: int, data: memoryview, starts: Starts) -> bool:
        """As `keep`, within the cap and the floor. False if the unit is too cold for them."""
        freed: list[Drive] = []
        with self._admitting:
            if not self._has_room(unit):
                if (victim := self._victim(unit)) is not None:
                    for drive in (freed := self.replicas.holders(victim)):
                        self.replicas.delete(drive, victim)
                elif self.replicas.choose(unit):
                    return False
            self._admitted.add(unit)
        try:
            self.keep(unit, data, starts, freed[:1])
        finally:
            self._admitted.discard(unit)
        return True

    def direct(self, unit: int, slot_size: int, packed: bool = False) -> DirectRead | None:
        if packed or not self.imports or self.replicas.has(unit) or self.replicas.drives.away:
            return self.replicas.direct(unit, packed)
        first = next((each for each in self.imports if each.problem or each.has(unit)), None)
        return first.direct(unit, slot_size) if first else None

    def read_local(self, unit: int, slot: memoryview, notes: list[str]) -> Starts | None:
        # A stored copy comes first, since it may be the repair of an imported one.
        starts = self.replicas.read(unit, slot, notes)
        for each in self.imports:
            starts = starts or each.read(unit, slot, notes)
        return starts

    def load(self, unit: int, slot: memoryview, hub: Hub, is_guess: bool = False) -> Loaded:
        notes: list[str] = []
        if starts := self.read_local(unit, slot, notes):
            return Loaded(starts, Tier.DRIVE, " ".join(notes) or None)
        is_unreadable = self.replicas.holders(unit)
        try:
            starts = self._fetch_checked(unit, slot, hub, is_guess)
        except StoreError as error:
            why = " ".join(notes or self.problems)
            lack = f"Unit {self.catalog.key(unit)} is not on the drive, and {error}"
            raise StoreError(f"{why} {lack}".strip()) from error
        try:
            if is_unreadable:
                self.store(unit, slot, starts, is_unreadable)
            else:
                self.admit(unit, slot, starts)
        except OSError as error:
            notes.append(
                f"Downloads cannot be kept on {error.filename or 'the drive'} ({error.strerror}), "
                "so they will be fetched again: free some space, or add a drive."
            )
        except StoreError as error:
            notes.append(str(error))
        return Loaded(starts, Tier.REMOTE, " ".join(notes) or None)

    def check(self, unit: int, slot: memoryview) -> list[str]:
        holders, notes = self.replicas.holders(unit), super().check(unit, slot)
        for each in [] if holders else self.imports:
            if each.read(unit, slot, notes, set_aside=False):
                break
        return notes

    def forget(self) -> None:
        super().forget()
        self.install.record, self.imports = InstallRecord(), []
        self._heat[:] = 0

    def save_rate(self) -> None:
        self._rate_due = time.monotonic() + SAVE_RATE_EVERY_S
        with contextlib.suppress(StoreError):
            self.install.change(rate=round(self.link.speed) or None)

    def _checksum(self, unit: int, data: memoryview, starts: Starts) -> int:
        return payload.checksum(data, starts, self.catalog.extents_of(unit))

    def _shards(self, unit: int) -> set[str]:
        return {self.catalog.files[extent.file] for extent in self.catalog.extents_of(unit)}

    def _is_proven(self, unit: int) -> bool:
        return not self._shards(unit).isdisjoint(self.install.record.checked)

    def _fetch_checked(self, unit: int, slot: memoryview, hub: Hub, is_guess: bool) -> Starts:
        """A fetch overrules an earlier checksum only twice in a row, and never a proven one."""
        recorded, before = self.replicas.checksums.recorded(unit), None
        for _ in range(3):
            starts = self._fetch(unit, slot, hub, is_guess)
            if recorded is None:
                return starts
            checksum = self._checksum(unit, slot, starts)
            if checksum == recorded or (checksum == before and not self._is_proven(unit)):
                return starts
            before = checksum
        raise StoreError(f"{hub.endpoint} sends it damaged: check the mirror or proxy.")

    def _fetch(self, unit: int, slot: memoryview, hub: Hub, is_guess: bool) -> Starts:
        fetch = object()
        if not is_guess:
            self._fetching.add(fetch)
        try:
            with self.link.reading(int(self.catalog.sizes[unit])):
                starts = self.connect(hub).read_unit(self.catalog, unit, slot)
        finally:
            if not is_guess:
                self._quiet_from = time.monotonic() + DEMAND_LINGERS_S
                self._fetching.discard(fetch)
        if self.link.speed and time.monotonic() > self._rate_due:
            self.save_rate()
        return starts

    def _has_room(self, unit: int) -> bool:
        cap = self.install.record.cap
        if cap is not None and self.catalog.kinds[unit] is Kind.EXPERT:
            stored = self.replicas.mask()
            stored[[unit, *list(self._admitted)]] = True
            if self.replicas.sizes @ stored > cap:
                return False
        return self.replicas.choose(unit) is not None

    def _victim(self, unit: int) -> int | None:
        """The coldest stored expert, if this one is clearly hotter."""
        first, drives = self.catalog.first_expert, self.replicas.drives
        # With a drive away, the others fill up with what it holds: that is no reason to evict.
        if self.install.record.mode != "stream" or unit < first or drives.away:
            return None
        stored = self.replicas.mask()
        for drive in drives.all:
            if not drive.takes(0, below_floor=True):
                stored &= ~self.replicas.held(drive)
        heat = np.where(stored[first:], self._heat, np.inf)
        coldest = int(heat.argmin())
        return first + coldest if self._heat[unit - first] > MARGIN * heat[coldest] else None
