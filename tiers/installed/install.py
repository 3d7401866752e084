"""What is settled about one installed model, beside its description."""

import contextlib
import threading
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Literal

import msgspec

from deltafin.tiers.errors import StoreError, attempt
from deltafin.tiers.names.host_share import WHOLE, HostShare
from deltafin.tiers.system.records import read_record, write_record

VERSION = 2
INSTALL = "install.json"
REMEDY = (
    "move it away, run `deltafin import` again for each folder that you had imported, and then "
    "`deltafin verify`."
)


class ImportRecord(msgspec.Struct, frozen=True):
    """A folder whose weights are read in place."""

    path: str
    kind: Literal["shards", "upstream"]
    shards: tuple[tuple[str, int, int], ...] = ()
    """Those that were accepted, each with its size and its time in nanoseconds."""
    newest: int | None = None
    """Of upstream's files, the latest time. A newer one was not there at the import."""


class InstallRecord(msgspec.Struct, frozen=True):
    version: int = 1
    """2 once a unit is stored packed, which an earlier release would take for a damaged one."""
    mode: Literal["full", "stream"] = "stream"
    """Only a streaming install ever evicts."""
    cap: int | None = None
    rate: float | None = None
    """Bytes a second of the latest downloads."""
    imports: tuple[ImportRecord, ...] = ()
    checked: tuple[str, ...] = ()
    """Shards that were found to have the hub's SHA-256."""
    wrong: tuple[str, ...] = ()
    """And those that were found not to. The model is not run until they are repaired."""
    compared: tuple[str, ...] = ()
    """Shards of which all that is local was fetched again, and found or made equal."""
    mends: int = 0
    """Goes up when a unit or a file gets other bytes than it had. Saved state is keyed by it."""
    host_share: HostShare = WHOLE
    """What `setup` installs here."""
    has_imported_spine: bool = False
    """Units on the drives were packed from an import, and are no more verified than it was."""
    nonce: str = ""
    """Tells this install from an earlier one, whose `mends` also began at 0."""

    @property
    def edition(self) -> str:
        """Changes whenever a byte of the install may have."""
        return f"{self.mends}-{self.nonce}" if self.nonce else str(self.mends)


class Install:
    def __init__(self, model_folder: Path, on_save: Callable[[], object] = lambda: None) -> None:
        self.folder = model_folder
        self._on_save = on_save
        self._is_saved = True
        self._path = model_folder / INSTALL
        self._lock = threading.RLock()
        self.record = InstallRecord()
        with contextlib.suppress(FileNotFoundError):
            self.record = read_record(self._path, InstallRecord, VERSION, REMEDY)

    def note_mend(self, shards: Collection[str] = ()) -> None:
        """A unit gets other bytes than it had, which undoes the proof of its shards."""
        with self._lock:
            self.change(checked=_without(self.record.checked, shards), mends=self.record.mends + 1)

    @property
    def has_packed(self) -> bool:
        return self.record.version > 1

    def note_packed(self) -> None:
        with contextlib.suppress(StoreError):
            self.change(version=VERSION)

    def note_hash(self, shard: str, agrees: bool | None) -> None:
        """Whether a shard has the hub's SHA-256. None where that is no longer known."""
        with self._lock:
            record = self.record
            checked, wrong = _without(record.checked, [shard]), _without(record.wrong, [shard])
            self.change(
                checked=tuple(sorted((*checked, shard))) if agrees else checked,
                wrong=tuple(sorted((*wrong, shard))) if agrees is False else wrong,
            )

    def doubt(self, shards: Collection[str]) -> None:
        """They count as unverified again."""
        with self._lock:
            checked, compared = self.record.checked, self.record.compared
            self.change(checked=_without(checked, shards), compared=_without(compared, shards))

    def change(self, **fields: Any) -> None:
        with self._lock:
            record = msgspec.structs.replace(self.record, **fields)
            if record == self.record and self._is_saved:
                return
            # A rate is saved while a chat runs, and is worth neither a full flush nor copies.
            matters = list(fields) != ["rate"] or not self._is_saved
            # Also if it cannot be saved: a wrong shard must be refused on a full disk too.
            self.record, self._is_saved = record, False
            with attempt(f"write {self._path}", "free some space, and run the command again."):
                write_record(self._path, record, is_durable=matters)
            self._is_saved = True
        if matters:
            self._on_save()


def _without(shards: tuple[str, ...], others: Collection[str]) -> tuple[str, ...]:
    return tuple(shard for shard in shards if shard not in others)
