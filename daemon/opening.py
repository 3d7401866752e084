"""Turns a model's name into its catalog and its source, describing it on first use."""

import functools
import logging
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from weakref import WeakKeyDictionary, WeakValueDictionary

from deltafin.daemon.protocol import Open, Opened
from deltafin.tiers.catalog import Catalog, Kind
from deltafin.tiers.drive import Drive
from deltafin.tiers.errors import ModelError, StoreError
from deltafin.tiers.files import NewerFormatError
from deltafin.tiers.folder import Folder
from deltafin.tiers.home import Home
from deltafin.tiers.models import VERSION, Description, Manifest, Models, OnHeader, describe
from deltafin.tiers.names import REVISIONS, Origin, is_repo, short_name
from deltafin.tiers.payload import slot_size
from deltafin.tiers.remote import Repo
from deltafin.tiers.sizes import format_size
from deltafin.tiers.sources import FolderSource, RepoSource, Source
from deltafin.warmer.heat import Heat

log = logging.getLogger(__name__)

LARGEST_UNASKED_DOWNLOAD = 10_000_000_000

Purpose = Literal["use", "look", "known"]
"""To run it, installing it if it is small; to plan, writing nothing; or only if it is installed."""


@dataclass(frozen=True, eq=False)
class Model:
    manifest: Manifest
    folder: Path
    catalog: Catalog
    source: Source
    slot_size: int
    heat: Heat

    def opened(self) -> Opened:
        absent = [unit for unit in range(len(self.catalog)) if not self.source.is_local(unit)]
        spine = [unit for unit in absent if self.catalog.kinds[unit] is not Kind.EXPERT]
        return Opened(
            self.manifest.id,
            self.manifest.family,
            str(self.folder),
            self.slot_size,
            spine,
            len(absent) - len(spine),
        )


class Opener:
    """Runs on worker threads. All who use a model at one time get the same `Model`."""

    def __init__(self, home: Home) -> None:
        self._models = Models(home.models)
        self._drive = Drive(home.drive)
        self._locks: dict[str, threading.RLock] = {}
        self._in_use: WeakValueDictionary[str, Model] = WeakValueDictionary()
        self._unstored: WeakKeyDictionary[Model, Description] = WeakKeyDictionary()
        self._models.sweep()

    def open(self, request: Open, on_header: OnHeader, purpose: Purpose) -> Model:
        name = request.model
        if not Origin(name).is_folder and not is_repo(name):
            raise ModelError(f"{name!r} is neither a repo nor a folder's absolute path.")
        with self._lock(name):
            known = self._models.find(name)
            if known is None and purpose == "known":
                raise ModelError(
                    f"{name} is not installed, or its folder has changed: see `deltafin status`."
                )
            if known and (catalog := self._stored_catalog(known)):
                return self._model(known, catalog)
            manifest, description = self._describe(request, known, on_header)
            model = self._model(manifest, description.catalog)
            self._unstored[model] = description
            size = description.catalog.total_bytes
            is_large = manifest.revision and size > LARGEST_UNASKED_DOWNLOAD
            if purpose == "use" and not known and is_large:
                raise ModelError(
                    f"{short_name(name)} is {format_size(size)}, too much to fetch unasked: "
                    f"run `deltafin setup {short_name(name)}`, with --dry-run to see the cost."
                )
            if known or purpose != "look":
                self.install(model)
            return model

    def install(self, model: Model) -> None:
        """Stores the description of a model that was only looked at."""
        with self._lock(model.manifest.name):
            if description := self._unstored.get(model):
                if model.manifest.revision:
                    self._drive.prepare()
                self._models.add(model.manifest, description)
                del self._unstored[model]
                log.info("Described %s as %s", model.manifest.name, model.manifest.id)

    def remove(self, name: str) -> list[Model]:
        """Deletes what was downloaded, and the description. Returns what memory may still hold."""
        with self._lock(name):
            manifests = [m for m in self._models.manifests() if m.name == name]
            for manifest in manifests:
                # The units first, so that an interrupted removal can be asked for again.
                self._drive.remove(manifest.id)
                self._models.remove(manifest)
            models = [model for m in manifests if (model := self._in_use.get(m.id))]
            for model in models:
                model.source.forget()
            return models

    def _lock(self, name: str) -> "threading.RLock":
        return self._locks.setdefault(name, threading.RLock())

    def _model(self, manifest: Manifest, catalog: Catalog) -> Model:
        if model := self._in_use.get(manifest.id):
            return model
        folder, name = self._models.folder(manifest), manifest.name
        source: Source
        if revision := manifest.revision:
            shelf = self._drive.shelf(manifest.id, catalog)
            source = RepoSource(catalog, shelf, functools.partial(_connect, name, revision))
        else:
            source = FolderSource(manifest, catalog, folder)
        model = Model(manifest, folder, catalog, source, slot_size(catalog), Heat(catalog, folder))
        self._in_use[manifest.id] = model
        return model

    def _stored_catalog(self, manifest: Manifest) -> Catalog | None:
        try:
            catalog = self._models.catalog(manifest)
        except NewerFormatError:
            raise
        except StoreError as error:
            log.warning("%s It is built again.", error)
            return None
        if manifest.revision:
            self._drive.prepare()
        return catalog

    def _describe(
        self, request: Open, known: Manifest | None, on_header: OnHeader
    ) -> tuple[Manifest, Description]:
        name = request.model
        if Origin(name).is_folder:
            folder = Folder(Path(name))
            description = describe(folder, on_header)
            return Manifest(VERSION, name, description.family, stamps=folder.stamps), description
        revision = (known and known.revision) or REVISIONS.get(name)
        if not revision:
            revision = Repo(name, "main", request.hub).commit()
        description = describe(_connect(name, revision, request.hub), on_header)
        return Manifest(VERSION, name, description.family, revision), description


_connect = functools.lru_cache(maxsize=8)(Repo)
