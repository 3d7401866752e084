"""A model that lives on another host: a copy of its description, and a source of its units."""

import contextlib
import shutil
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Self

import msgspec
import numpy as np
import xxhash

from deltafin.daemon.peers.connection import PeerConnection, PeerConnections
from deltafin.daemon.peers.keys import Keys
from deltafin.daemon.protocol import Unknown
from deltafin.daemon.protocol.remote import FetchFile, FetchUnit, Look, Offer, Parcel
from deltafin.tiers.catalog import payload
from deltafin.tiers.catalog.layouts import check_config
from deltafin.tiers.catalog.layouts.surveyed import LAYOUT
from deltafin.tiers.catalog.packed_rows import can_pack
from deltafin.tiers.catalog.payload import Mask
from deltafin.tiers.catalog.units import CATALOG, Catalog
from deltafin.tiers.errors import ModelError, StoreError, attempt
from deltafin.tiers.installed.manifest import VERSION, Manifest
from deltafin.tiers.installed.registry import CONFIG, SMALL_FILES, parse_config
from deltafin.tiers.installed.tower import PREPROCESSOR
from deltafin.tiers.names.addresses import answers_to, split_hosted
from deltafin.tiers.names.origin import Hub
from deltafin.tiers.sizes import GIB
from deltafin.tiers.sources.forms import FORMS
from deltafin.tiers.sources.source import Loaded, Source, Tier
from deltafin.tiers.system import files, records

FILES = (CATALOG, CONFIG, LAYOUT, *SMALL_FILES, PREPROCESSOR)
"""All that is sent of a model's folder, and all that is accepted."""
RECORD = "hosted.json"
"""In place of a manifest, so that the model does not count as installed here."""
LARGEST_FILE = GIB
LOOK_S = 30.0
"""The other daemon may have drives to wake and to scan."""
FIRST_PATIENCE_S = 1.0


class BorrowedModel:
    """One edition of a model, which it asks for again whenever the other daemon has forgotten."""

    def __init__(self, connections: PeerConnections, offer: Offer) -> None:
        self.connections = connections
        self.address = connections.address
        self.offer = offer
        self._renewing = threading.Lock()
        self._renewals = 0

    @classmethod
    def ask_for(cls, name: str, spine: str, keys: Keys, is_tower: bool = False) -> Self:
        address, model = split_hosted(name)
        connections = PeerConnections(address, keys)
        look = msgspec.convert({"model": model, "spine": spine, "is_tower": is_tower}, Look)
        return cls(connections, connections.use(partial(_look, look), FIRST_PATIENCE_S)[0])

    def original(self) -> "BorrowedModel":
        """The same edition with its original spine."""
        return BorrowedModel(
            self.connections, msgspec.structs.replace(self.offer, spine="original")
        )

    def describe(self, models: Path) -> tuple[Manifest, Path, Catalog]:
        """Brings the copy of the model's files up to date. They are kept for the next time."""
        name, edition = f"{self.address}/{self.offer.name}", self.offer.edition
        whole = Manifest(VERSION, name, "", self.offer.tower_of)
        tower_of = whole.id if self.offer.tower_of else ""
        folder = models / Manifest(VERSION, name, "", edition, tower_of=tower_of).id
        with attempt(f"write to {models}", "free some space or set DELTAFIN_HOME."):
            files.private_folder(models)
            record = _record_in(files.private_folder(folder))
            for file, checksum in self.offer.files.items():
                if _checksum_of(folder / file) != checksum:
                    data, _ = self.connections.use(partial(self._file, file), FIRST_PATIENCE_S)
                    with files.atomic_file(folder / file) as stored:
                        stored.write(data)
            config = parse_config((folder / CONFIG).read_bytes(), f"{CONFIG} of {name}")
            check_config(config, name)
            manifest = Manifest(VERSION, name, config["model_type"], edition, tower_of=tower_of)
            if record != manifest:
                records.write_record(folder / RECORD, manifest)
                kept = manifest.id, tower_of
                _forget(models, lambda other: other.name == name and other.id not in kept)
        return manifest, folder, Catalog.load(folder / CATALOG)

    def parcel(self, connection: PeerConnection, request: FetchFile | FetchUnit) -> Parcel:
        renewals, reply = self._renewals, connection.ask(request)
        if isinstance(reply, Unknown):
            with self._renewing:
                if renewals == self._renewals:  # Else another reader has just done it.
                    self._renew(connection)
            reply = connection.ask(request)
        if not isinstance(reply, Parcel):
            raise connection.lost("does not answer what was asked")
        return reply

    def _renew(self, connection: PeerConnection) -> None:
        offer = self.offer
        if (
            _look(Look(offer.name, offer.spine, bool(offer.tower_of)), connection).loan
            != offer.loan
        ):
            raise ModelError(f"{offer.name} has changed on {self.address}: load it again.")
        self._renewals += 1

    def _file(self, name: str, connection: PeerConnection) -> bytearray:
        parcel = self.parcel(connection, FetchFile(self.offer.loan, name))
        if len(parcel.lengths) != 1 or parcel.lengths[0] > LARGEST_FILE:
            raise connection.damaged()
        data = bytearray(parcel.lengths[0])
        connection.fill([memoryview(data)])
        if xxhash.xxh3_64_intdigest(data) != self.offer.files[name]:
            raise connection.damaged()
        return data


class HostedSource(Source):
    """It stores nothing: only this daemon's cache keeps a unit."""

    def __init__(self, borrowed: BorrowedModel, catalog: Catalog) -> None:
        self.borrowed = borrowed
        self.catalog = catalog

    @property
    def problems(self) -> list[str]:
        if not (absent := self.borrowed.offer.absent):
            return []
        return [
            f"{self.borrowed.address} lacks {absent:,} of the model's units, and an answer "
            "fails when it needs one: run `deltafin setup --full` for this model there."
        ]

    def is_local(self, unit: int) -> bool:
        return False

    def to_download(self) -> Mask:
        return np.zeros(len(self.catalog), bool)

    def packed(self) -> Mask:
        return (self.packing.sizes > 0) & can_pack()

    def load(self, unit: int, slot: memoryview, hub: Hub, is_guess: bool = False) -> Loaded:
        loaded, data = self._fetch(unit, slot, packed=False)
        if data is slot:
            return loaded
        return loaded._replace(starts=self.packing.unpack(unit, data, slot), is_packed=False)

    def load_packed(self, unit: int, slot: memoryview, hub: Hub, is_guess: bool = False) -> Loaded:
        loaded, data = self._fetch(unit, slot, packed=True)
        return loaded if data is slot else self._fitted(unit, data, loaded, slot)

    def _fetch(self, unit: int, slot: memoryview, packed: bool) -> tuple[Loaded, memoryview]:
        """Into the slot if the unit comes as it is wanted, and else into new memory."""
        borrowed = self.borrowed

        def read(connection: PeerConnection) -> tuple[Loaded, memoryview]:
            parcel = borrowed.parcel(connection, FetchUnit(borrowed.offer.loan, unit))
            extents = self.catalog.extents_of(unit)
            extents = [self.packing.extent_of(unit)] if parcel.is_packed else extents
            starts, lengths = payload.laid_out(extents)[0], [extent.length for extent in extents]
            if parcel.lengths != lengths or not all(lengths):
                raise connection.damaged()
            data = slot if parcel.is_packed == packed else self.packing.scratch(unit)
            connection.fill(data[at : at + n] for at, n in zip(starts, lengths, strict=True))
            if payload.checksum(data, starts, extents) != parcel.checksum:
                raise connection.damaged()
            return Loaded(starts, Tier.REMOTE, is_packed=parcel.is_packed), data

        (loaded, data), was_lost = borrowed.connections.use(read)
        note = f"The connection to {borrowed.address} was lost, and is back." if was_lost else None
        return loaded._replace(warning=note), data


def forget_host(models: Path, address: str) -> None:
    """Deletes the small files of its models."""
    _forget(models, lambda record: record.name.startswith(f"{address}/"))


def _look(look: Look, connection: PeerConnection) -> Offer:
    offer = connection.ask(look, LOOK_S)
    if not (
        isinstance(offer, Offer)
        and {CATALOG, CONFIG} <= set(offer.files) <= set(FILES)
        and offer.spine in ("original", *(form.name for form in FORMS))
        and look.spine in ("auto", offer.spine)
        and look.is_tower == bool(offer.tower_of) == (PREPROCESSOR in offer.files)
        and (not look.model or answers_to(offer.name, look.model))
        and offer.name.isprintable()
    ):
        raise connection.lost("does not answer what was asked")
    return offer


def _checksum_of(path: Path) -> int | None:
    try:
        return xxhash.xxh3_64_intdigest(path.read_bytes())
    except FileNotFoundError:
        return None


def _record_in(folder: Path) -> Manifest | None:
    try:
        return records.read_record(folder / RECORD, Manifest, VERSION)
    except files.NewerFormatError:
        raise
    except (OSError, StoreError):
        return None


def _forget(models: Path, is_due: Callable[[Manifest], bool]) -> None:
    for folder in [path.parent for path in models.glob(f"*/{RECORD}")]:
        with contextlib.suppress(files.NewerFormatError):
            if (record := _record_in(folder)) and is_due(record):
                shutil.rmtree(folder, ignore_errors=True)
