"""Turns a model's name into its catalog and its source, describing it on first use."""

import functools
import logging
from dataclasses import dataclass
from pathlib import Path

from deltafin.daemon.protocol import Open, Opened
from deltafin.tiers.catalog import Catalog, Kind
from deltafin.tiers.drive import Drive
from deltafin.tiers.errors import ModelError, StoreError
from deltafin.tiers.files import NewerFormatError
from deltafin.tiers.folder import Folder
from deltafin.tiers.home import Home
from deltafin.tiers.models import VERSION, Manifest, Models, OnHeader, describe
from deltafin.tiers.names import REVISIONS, Origin, is_repo
from deltafin.tiers.payload import slot_size
from deltafin.tiers.remote import Repo
from deltafin.tiers.sizes import format_size
from deltafin.tiers.sources import FolderSource, RepoSource, Source

log = logging.getLogger(__name__)

LARGEST_UNASKED_DOWNLOAD = 10_000_000_000


@dataclass(frozen=True)
class Model:
    manifest: Manifest
    folder: Path
    catalog: Catalog
    source: Source
    slot_size: int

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
    """Runs on worker threads, one at a time for each name."""

    def __init__(self, home: Home) -> None:
        self._models = Models(home.models)
        self._drive = Drive(home.drive)
        self._requests: dict[str, Open] = {}
        self._models.sweep()

    def open(self, request: Open, in_use: dict[str, Model], on_header: OnHeader) -> Model:
        name = request.model
        if not Origin(name).is_folder and not is_repo(name):
            raise ModelError(f"{name!r} is neither a repo nor a folder's absolute path.")
        # The newest client's mirror and token hold, not those of whoever started the daemon.
        self._requests[name] = request
        manifest = self._models.find(name)
        if manifest and manifest.id in in_use:
            return in_use[manifest.id]
        catalog = self._stored_catalog(manifest) if manifest else None
        if manifest is None or catalog is None:
            manifest, catalog = self._describe(request, manifest, on_header)
        folder = self._models.folder(manifest)
        source: Source
        if revision := manifest.revision:
            self._drive.prepare()
            shelf = self._drive.shelf(manifest.id, catalog)
            source = RepoSource(catalog, shelf, lambda: self._repo(name, revision))
        else:
            source = FolderSource(manifest, catalog, folder)
        return Model(manifest, folder, catalog, source, slot_size(catalog))

    def _stored_catalog(self, manifest: Manifest) -> Catalog | None:
        try:
            return self._models.catalog(manifest)
        except NewerFormatError:
            raise
        except StoreError as error:
            log.warning("%s It is built again.", error)
            return None

    def _describe(
        self, request: Open, known: Manifest | None, on_header: OnHeader
    ) -> tuple[Manifest, Catalog]:
        name = request.model
        if Origin(name).is_folder:
            folder = Folder(Path(name))
            description = describe(folder, on_header)
            manifest = Manifest(VERSION, name, description.family, stamps=folder.stamps)
        else:
            revision = (known and known.revision) or REVISIONS.get(name)
            if not revision:
                revision = Repo(name, "main", request.endpoint, request.token).commit()
            description = describe(self._repo(name, revision), on_header)
            size = int(description.catalog.sizes.sum())
            if not known and size > LARGEST_UNASKED_DOWNLOAD:
                raise ModelError(
                    f"{name} is {format_size(size)}, too much to fetch unasked: download it with "
                    f"`hf download {name} --revision {revision} --local-dir FOLDER`, "
                    "then pass --model FOLDER."
                )
            manifest = Manifest(VERSION, name, description.family, revision)
        self._models.add(manifest, description)
        log.info("Described %s as %s: %d units", name, manifest.id, len(description.catalog))
        return manifest, description.catalog

    def _repo(self, name: str, revision: str) -> Repo:
        request = self._requests[name]
        return _connect(name, revision, request.endpoint, request.token)


_connect = functools.lru_cache(maxsize=8)(Repo)
