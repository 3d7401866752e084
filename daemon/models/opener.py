"""Turns a model's name into its catalog and its source, describing it on first use."""

import functools
import logging
import shlex
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Literal
from weakref import WeakKeyDictionary, WeakValueDictionary

from deltafin.daemon.models.open_model import OpenModel
from deltafin.daemon.peers.keys import Keys
from deltafin.daemon.peers.source import CONFIG, Borrowed, HostedSource
from deltafin.daemon.protocol import Open
from deltafin.tiers.catalog.checksums import CHECKSUMS, Checksums
from deltafin.tiers.catalog.layouts import layout_for
from deltafin.tiers.catalog.safetensors import Checkpoint
from deltafin.tiers.catalog.units import Catalog
from deltafin.tiers.drives.drive_set import DriveSet
from deltafin.tiers.drives.replicas import Replicas
from deltafin.tiers.errors import ModelError, StoreError
from deltafin.tiers.folders.folder import Folder
from deltafin.tiers.home import Home
from deltafin.tiers.installed import packing_mark, registry
from deltafin.tiers.installed.install import Install
from deltafin.tiers.installed.registry import VERSION, Description, Manifest, OnHeader, Registry
from deltafin.tiers.names.addresses import is_hosted
from deltafin.tiers.names.host_share import WHOLE, HostShare
from deltafin.tiers.names.origin import REVISIONS, Hub, Origin, is_repo, short_name
from deltafin.tiers.remote.hub import HubRepo
from deltafin.tiers.sizes import format_size
from deltafin.tiers.sources.derived import DerivedSource
from deltafin.tiers.sources.forms import Form, begun_forms, choose_form, form_named
from deltafin.tiers.sources.repo import RepoSource
from deltafin.tiers.sources.source import FolderSource, Source
from deltafin.tiers.system.files import NewerFormatError
from deltafin.warmer.heat import Heat

log = logging.getLogger(__name__)

LARGEST_UNASKED_DOWNLOAD = 10_000_000_000
NO_HUB = ""
"""The endpoint of whatever is read for another host, which may cause no download."""

Purpose = Literal["use", "look", "known"]
"""To run it, installing it if it is small; to plan, writing nothing; or only if it is installed."""


class Opener:
    """Runs on worker threads. All who use a model at one time get the same `OpenModel`."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._registry = Registry(home.models)
        self.drives = DriveSet(home)
        self.drives.watch()
        self._locks: dict[str, threading.RLock] = {}
        self._in_use: WeakValueDictionary[str, OpenModel] = WeakValueDictionary()
        self._derived = WeakValueDictionary[tuple[Source, Form], DerivedSource]()
        self._borrowed = WeakValueDictionary[tuple[str, str], HostedSource]()
        self._unstored: WeakKeyDictionary[OpenModel, Description] = WeakKeyDictionary()
        self._registry.sweep()

    def open(
        self,
        request: Open,
        on_header: OnHeader,
        purpose: Purpose,
        revision: str | None = None,
        local: Callable[[], Checkpoint] | None = None,
    ) -> OpenModel:
        """An import gives the `revision` that it has, and a `local` stand-in for the hub."""
        name = request.model
        if is_hosted(name) and purpose == "use":
            return self._hosted(request)
        if not Origin(name).is_folder and not is_repo(name):
            raise ModelError(f"{name!r} is neither a repo nor a folder's absolute path.")
        self.drives.look()
        with self._lock(name):
            known = self._registry.find(name)
            if known is None and purpose == "known":
                raise ModelError(
                    f"{name} is not installed, or its folder has changed: see `deltafin status`."
                )
            if known and (catalog := self._stored_catalog(known)):
                model = _storing(self._model(known, catalog), request.pack)
                if purpose == "use":
                    _check_usable(self._for_host(model, request.host_share))
                return self._for_host(self._with_spine(model, request.spine), request.host_share)
            revision = (known and known.revision) or REVISIONS.get(name) or revision
            manifest, description = _describe(request, revision, on_header, local)
            model = _storing(self._model(manifest, description.catalog), request.pack)
            self._unstored[model] = description
            size = description.catalog.total_bytes
            is_large = manifest.revision and size > LARGEST_UNASKED_DOWNLOAD
            if purpose == "use" and not known and is_large:
                share = "" if request.host_share.is_whole else f" --share {request.host_share}"
                raise ModelError(
                    f"{short_name(name)} is {format_size(size)}, too much to fetch unasked: "
                    f"run `deltafin setup {short_name(name)}{share}`, with --dry-run to see the "
                    "cost."
                )
            if known or purpose != "look":
                self.install(model)
            return self._for_host(self._with_spine(model, request.spine), request.host_share)

    def known(self, name: str) -> OpenModel:
        return self.open(Open(name, Hub.endpoint), lambda *_: None, "known")

    def derived(self, model: OpenModel, form: Form) -> DerivedSource:
        """The source of the model's units in that form, built or not."""
        with self._lock(model.manifest.name):
            if not (source := self._derived.get((model.source, form))):
                install = model.repo.install if model.repo else Install(model.folder)
                source = DerivedSource(form, model.source, self.drives, model.id, install)
                self._derived[model.source, form] = source
            return source

    def install(self, model: OpenModel) -> None:
        """Stores the description of a model that was only looked at."""
        with self._lock(model.manifest.name):
            if description := self._unstored.get(model):
                if model.manifest.revision:
                    self.drives.prepare()
                for old in self._registry.manifests():
                    if old.stamps and old.name == model.manifest.name and old.id != model.id:
                        self.drives.remove_model(old.id)  # The other forms of a changed folder.
                self._registry.add(model.manifest, description)
                del self._unstored[model]
                log.info("Described %s as %s", model.manifest.name, model.manifest.id)

    def installed(self) -> list[OpenModel]:
        """Every model that has units on the drives."""
        names = {manifest.name for manifest in self._registry.manifests() if manifest.revision}
        repos = [self.known(name) for name in sorted(names)]
        # Not by `open`: a folder may be absent, and its other forms must move all the same.
        derived = []
        for manifest in self._registry.manifests():
            if not manifest.revision and packing_mark.is_begun(self._registry.folder(manifest)):
                derived.append(self._model(manifest, self._registry.catalog(manifest)))
            for form in begun_forms(self._registry.folder(manifest)):
                model = self._model(manifest, self._registry.catalog(manifest))
                derived.append(self._in_form(model, form, self.derived(model, form)))
        return [*derived, *repos]

    def top_k(self, model: OpenModel) -> int:
        description = self._unstored.get(model)
        data = description.files[CONFIG] if description else (model.folder / CONFIG).read_bytes()
        return layout_for(registry.parse_config(data, CONFIG), model.manifest.name).top_k

    def remove(self, name: str) -> list[OpenModel]:
        """Deletes what was downloaded, and the description. Returns what memory may still hold."""
        with self._lock(name):
            manifests = [m for m in self._registry.manifests() if m.name == name]
            folders = [self._registry.folder(manifest) for manifest in manifests]
            is_built = any(begun_forms(f) or packing_mark.is_begun(f) for f in folders)
            if is_built or any(manifest.revision for manifest in manifests):
                self.drives.require_all()
            for manifest in manifests:
                # The units first, so that an interrupted removal can be asked for again.
                self.drives.remove_model(manifest.id)
                self._registry.remove(manifest)
            models = [model for model in list(self._in_use.values()) if model.manifest in manifests]
            sources = {model.source for model in models}
            # A build has a source and no model, and a failed one may not be collected yet.
            sources |= {each for each in list(self._derived.values()) if each.original in sources}
            for source in sources:
                source.forget()
            return models

    def _hosted(self, request: Open) -> OpenModel:
        borrowed = Borrowed.ask_for(request.model, request.spine, Keys(self._home))
        with self._lock(borrowed.address):
            manifest, folder, catalog = borrowed.describe(self._home.models)

            def source(borrowed: Borrowed, catalog: Catalog) -> HostedSource:
                key = manifest.id, borrowed.offer.spine
                return self._borrowed.setdefault(key, HostedSource(borrowed, catalog))

            if not (model := self._in_use.get(manifest.id)):
                original, heat = source(borrowed.original(), catalog), Heat(catalog, folder)
                model = self._shared(OpenModel(manifest, folder, original, heat))
            if form := form_named(borrowed.offer.spine):
                model = self._in_form(model, form, source(borrowed, form.derive(catalog)))
            source(borrowed, model.catalog).borrowed = borrowed  # What the host lacks may differ.
            return model

    def _with_spine(self, model: OpenModel, spine: str) -> OpenModel:
        if not (form := choose_form(spine, model.folder)):
            return model
        if not form.is_built(model.folder):
            form.derive(model.catalog)  # If it can never have that form, this says why.
            name = short_name(model.manifest.name)
            raise ModelError(
                f"{name} has no {spine} spine yet: run `deltafin setup {shlex.quote(name)} "
                f"--spine {spine}`, or use --spine original."
            )
        return self._in_form(model, form, self.derived(model, form))

    def _in_form(self, model: OpenModel, form: Form, source: Source) -> OpenModel:
        return self._shared(replace(model, source=source, repo=None, form=form, original=model))

    def _for_host(self, model: OpenModel, share: HostShare) -> OpenModel:
        if share.is_whole:
            return model
        return self._shared(replace(model, host_share=share, whole=model))

    def _shared(self, model: OpenModel) -> OpenModel:
        return self._in_use.setdefault(model.id, model)

    def _lock(self, name: str) -> "threading.RLock":
        return self._locks.setdefault(name, threading.RLock())

    def _model(self, manifest: Manifest, catalog: Catalog) -> OpenModel:
        if model := self._in_use.get(manifest.id):
            if model.repo and model.repo.problems:
                model.repo.scan_imports()
            return model
        folder, repo = self._registry.folder(manifest), None
        heat = Heat(catalog, folder)
        if revision := manifest.revision:
            replicas = Replicas(self.drives, manifest.id, catalog, Checksums(folder / CHECKSUMS))
            connect = functools.partial(_connect, manifest.name, revision)
            repo = RepoSource(replicas, Install(folder), heat.values.ravel(), connect)
        source = repo or FolderSource(manifest, catalog, folder, self.drives)
        return self._shared(OpenModel(manifest, folder, source, heat, repo))

    def _stored_catalog(self, manifest: Manifest) -> Catalog | None:
        try:
            catalog = self._registry.catalog(manifest)
        except NewerFormatError:
            raise
        except StoreError as error:
            log.warning("%s It is built again.", error)
            return None
        if manifest.revision:
            self.drives.prepare()
        return catalog


def _describe(
    request: Open, revision: str | None, on_header: OnHeader, local: Callable[[], Checkpoint] | None
) -> tuple[Manifest, Description]:
    name = request.model
    if Origin(name).is_folder:
        folder = Folder(Path(name))
        description = registry.describe(folder, on_header)
        return Manifest(VERSION, name, description.family, stamps=folder.stamps), description
    try:
        revision = revision or HubRepo(name, "main", request.hub).commit()
        description = registry.describe(_connect(name, revision, request.hub), on_header)
    except (StoreError, ModelError) as error:
        if not (local and revision):
            raise
        try:
            description = registry.describe(local(), on_header)
        except ModelError as lack:
            raise type(error)(f"{error} The folder cannot stand in for it: {lack}") from lack
        # It would be stored without one for good.
        if not {"tokenizer.json", "tiktoken.model"} & set(description.files):
            raise
    return Manifest(VERSION, name, description.family, revision), description


def _storing(model: OpenModel, packs: bool | None) -> OpenModel:
    """The latest client's setting decides how downloads are stored."""
    if packs is not None and model.source.replicas:
        model.source.replicas.packs = packs
    return model


def _check_usable(model: OpenModel) -> None:
    source, name = model.repo, short_name(model.manifest.name)
    if not source:
        return
    if wrong := source.install.record.wrong:
        raise StoreError(
            f"{wrong[0]} of {name} differs from the hub's, and could change tokens: "
            f"run `deltafin verify {name} --repair`."
        )
    installed, asked = source.install.record.host_share, model.host_share
    if installed not in (WHOLE, asked) and (model.owned & ~source.local()).any():
        use = "all of it" if asked.is_whole else f"share {asked}"
        raise ModelError(
            f"Share {installed} of {name} is installed here, and this run needs {use}: make this "
            f"host number {installed.host} of {installed.hosts} in `mlx.launch`, or run "
            f"`deltafin setup {name} --share {asked}`."
        )
    spine = int(model.catalog.sizes[model.opened().absent_spine].sum())
    if spine > LARGEST_UNASKED_DOWNLOAD and source.problems:
        raise StoreError(
            f"{source.problems[0]} Without it, {format_size(spine)} of the spine would have to be "
            "fetched again."
        )


@functools.lru_cache(maxsize=8)
def _connect(name: str, revision: str, hub: Hub) -> HubRepo:
    if hub.endpoint == NO_HUB:
        raise StoreError(
            f"nothing is downloaded for another host: run `deltafin verify {short_name(name)} "
            "--repair`."
        )
    return HubRepo(name, revision, hub)
