"""The models that are open: all who use one at the same time share its source and its heat."""

import functools
import threading
from collections.abc import Collection
from dataclasses import replace
from weakref import WeakValueDictionary

from deltafin.daemon.models.describing import connect
from deltafin.daemon.models.open_model import OpenModel
from deltafin.daemon.peers.source import BorrowedModel, HostedSource
from deltafin.tiers.catalog.checksums import CHECKSUMS, Checksums
from deltafin.tiers.catalog.units import Catalog
from deltafin.tiers.drives.drive_set import DriveSet
from deltafin.tiers.drives.replicas import Replicas
from deltafin.tiers.installed.install import Install
from deltafin.tiers.installed.manifest import Manifest, model_id
from deltafin.tiers.names.host_share import HostShare
from deltafin.tiers.recovery.keeper import Keeper
from deltafin.tiers.sources.derived import DerivedSource
from deltafin.tiers.sources.forms import Form, form_named
from deltafin.tiers.sources.repo import RepoSource
from deltafin.tiers.sources.source import FolderSource, Source
from deltafin.warmer.heat import Heat


class ModelTable:
    """A model stays in it for as long as anyone refers to it. Any thread may use it."""

    def __init__(self, keeper: Keeper, drives: DriveSet) -> None:
        self._keeper, self._drives = keeper, drives
        self._locks: dict[str, threading.RLock] = {}
        self._in_use: WeakValueDictionary[str, OpenModel] = WeakValueDictionary()
        self._derived = WeakValueDictionary[tuple[Source, Form], DerivedSource]()
        self._borrowed = WeakValueDictionary[tuple[str, str], HostedSource]()

    def lock(self, name: str) -> "threading.RLock":
        """Held while a model of that name is opened, installed or removed."""
        return self._locks.setdefault(name, threading.RLock())

    def get(self, id: str) -> OpenModel | None:
        return self._in_use.get(id)

    def model(self, manifest: Manifest, catalog: Catalog) -> OpenModel:
        if model := self._in_use.get(manifest.id):
            if model.repo and model.repo.problems:
                model.repo.scan_imports()
            return model
        folder, repo = self._keeper.registry.folder(manifest), None
        heat = Heat(catalog, folder)
        if revision := manifest.revision:
            replicas = Replicas(self._drives, manifest.id, catalog, Checksums(folder / CHECKSUMS))
            install = Install(folder, functools.partial(self._keeper.check, manifest.id, True))
            remote = functools.partial(connect, manifest.name, revision)
            repo = RepoSource(replicas, install, heat.values.ravel(), remote)
            repo.doubt_unrecorded()
        source = repo or FolderSource(manifest, catalog, folder, self._drives)
        return self._shared(OpenModel(manifest, folder, source, heat, repo))

    def hosted(self, borrowed: BorrowedModel) -> OpenModel:
        with self.lock(borrowed.address):
            manifest, folder, catalog = borrowed.describe(self._keeper.registry.root)

            def source(borrowed: BorrowedModel, catalog: Catalog) -> HostedSource:
                key = manifest.id, borrowed.offer.spine
                return self._borrowed.setdefault(key, HostedSource(borrowed, catalog))

            if not (model := self._in_use.get(manifest.id)):
                original, heat = source(borrowed.original(), catalog), Heat(catalog, folder)
                model = self._shared(OpenModel(manifest, folder, original, heat))
            if form := form_named(borrowed.offer.spine):
                model = self._in_form(model, form, source(borrowed, form.derive(catalog)))
            source(borrowed, model.catalog).borrowed = borrowed  # What the host lacks may differ.
            return model

    def derived(self, model: OpenModel, form: Form) -> DerivedSource:
        """The source of the model's units in that form, built or not."""
        with self.lock(model.manifest.name):
            if not (source := self._derived.get((model.source, form))):
                install = model.repo.install if model.repo else Install(model.folder)
                source = DerivedSource(form, model.source, self._drives, model.id, install)
                self._derived[model.source, form] = source
            return source

    def in_form(self, model: OpenModel, form: Form) -> OpenModel:
        return self._in_form(model, form, self.derived(model, form))

    def for_host(self, model: OpenModel, share: HostShare) -> OpenModel:
        if share.is_whole:
            return model
        return self._shared(replace(model, host_share=share, whole=model))

    def forget(self, ids: Collection[str]) -> list[OpenModel]:
        """Those models are removed. Gives whatever of them is still open."""
        models = [model for model in list(self._in_use.values()) if model_id(model.id) in ids]
        sources = {model.source for model in models}
        # A build has a source and no model, and a failed one may not be collected yet.
        sources |= {each for each in list(self._derived.values()) if each.original in sources}
        for source in sources:
            source.forget()
        return models

    def _in_form(self, model: OpenModel, form: Form, source: Source) -> OpenModel:
        return self._shared(replace(model, source=source, repo=None, form=form, original=model))

    def _shared(self, model: OpenModel) -> OpenModel:
        return self._in_use.setdefault(model.id, model)
