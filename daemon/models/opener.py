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
from deltafin.tiers.catalog import int8
from deltafin.tiers.catalog.checksums import CHECKSUMS, Checksums
from deltafin.tiers.catalog.layouts import layout_for
from deltafin.tiers.catalog.payload import slot_size
from deltafin.tiers.catalog.quantized import refuse_int8
from deltafin.tiers.catalog.safetensors import Checkpoint
from deltafin.tiers.catalog.units import Catalog
from deltafin.tiers.drives.drive_set import DriveSet
from deltafin.tiers.drives.replicas import Replicas
from deltafin.tiers.errors import ModelError, StoreError
from deltafin.tiers.folders.folder import Folder
from deltafin.tiers.home import Home
from deltafin.tiers.installed.install import Install
from deltafin.tiers.installed.registry import (
    VERSION,
    Description,
    Manifest,
    OnHeader,
    Registry,
    describe,
    parse_config,
)
from deltafin.tiers.names.addresses import is_hosted
from deltafin.tiers.names.host_share import WHOLE, HostShare
from deltafin.tiers.names.origin import REVISIONS, Hub, Origin, is_repo, short_name
from deltafin.tiers.remote.hub import HubRepo
from deltafin.tiers.sizes import format_size
from deltafin.tiers.sources.int8 import ID_SUFFIX, Int8Source, is_begun, is_built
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
                model = self._model(known, catalog)
                if purpose == "use":
                    _check_usable(self._for_host(model, request.host_share))
                return self._for_host(self._with_spine(model, request.spine), request.host_share)
            revision = (known and known.revision) or REVISIONS.get(name) or revision
            manifest, description = _describe(request, revision, on_header, local)
            model = self._model(manifest, description.catalog)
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

    def with_int8(self, model: OpenModel) -> OpenModel:
        """The same model with its int8 spine, built or not."""
        with self._lock(model.manifest.name):
            if variant := self._in_use.get(model.id + ID_SUFFIX):
                return variant
            source = Int8Source(model.source, model.catalog, self.drives, model.id, model.folder)
            catalog, size = source.catalog, slot_size(source.catalog)
            variant = replace(model, catalog=catalog, source=source, slot_size=size, original=model)
            self._in_use[variant.id] = variant
            return variant

    def install(self, model: OpenModel) -> None:
        """Stores the description of a model that was only looked at."""
        with self._lock(model.manifest.name):
            if description := self._unstored.get(model):
                if model.manifest.revision:
                    self.drives.prepare()
                for old in self._registry.manifests():
                    if old.stamps and old.name == model.manifest.name and old.id != model.id:
                        self.drives.remove_model(old.id)  # The int8 spine of a changed folder.
                self._registry.add(model.manifest, description)
                del self._unstored[model]
                log.info("Described %s as %s", model.manifest.name, model.manifest.id)

    def installed(self) -> list[OpenModel]:
        """Every model that has units on the drives."""
        names = {manifest.name for manifest in self._registry.manifests() if manifest.revision}
        repos = [self.open(Open(n, Hub.endpoint), lambda *_: None, "known") for n in sorted(names)]
        # Not by `open`: a folder may be absent, and its int8 spine must move all the same.
        begun = [m for m in self._registry.manifests() if is_begun(self._registry.folder(m))]
        return [*(self.with_int8(self._model(m, self._registry.catalog(m))) for m in begun), *repos]

    def top_k(self, model: OpenModel) -> int:
        description = self._unstored.get(model)
        data = description.files[CONFIG] if description else (model.folder / CONFIG).read_bytes()
        return layout_for(parse_config(data, CONFIG), model.manifest.name).top_k

    def remove(self, name: str) -> list[OpenModel]:
        """Deletes what was downloaded, and the description. Returns what memory may still hold."""
        with self._lock(name):
            manifests = [m for m in self._registry.manifests() if m.name == name]
            if any(m.revision or is_begun(self._registry.folder(m)) for m in manifests):
                self.drives.require_all()
            for manifest in manifests:
                # The units first, so that an interrupted removal can be asked for again.
                self.drives.remove_model(manifest.id)
                self._registry.remove(manifest)
            models = [model for model in list(self._in_use.values()) if model.manifest in manifests]
            for model in models:
                model.source.forget()
            return models

    def _hosted(self, request: Open) -> OpenModel:
        borrowed = Borrowed.ask_for(request.model, request.spine, Keys(self._home))
        with self._lock(borrowed.address):
            manifest, folder, catalog = borrowed.describe(self._home.models)
            if not (model := self._in_use.get(manifest.id)):
                source, heat = HostedSource(borrowed.original(), catalog), Heat(catalog, folder)
                model = OpenModel(manifest, folder, catalog, source, slot_size(catalog), heat)
            if borrowed.offer.spine == "int8":
                self._in_use[model.id] = model
                catalog = int8.derive(catalog)
                source, size = HostedSource(borrowed, catalog), slot_size(catalog)
                model = replace(
                    model, catalog=catalog, source=source, slot_size=size, original=model
                )
            model = self._in_use.setdefault(model.id, model)
            assert isinstance(model.source, HostedSource)
            model.source.borrowed = borrowed  # What the host lacks may have changed.
            return model

    def _with_spine(self, model: OpenModel, spine: str) -> OpenModel:
        if spine != "original" and is_built(model.folder):
            return self.with_int8(model)
        if spine == "int8":
            refuse_int8(model.catalog)
            name = short_name(model.manifest.name)
            raise ModelError(
                f"{name} has no int8 spine yet: run `deltafin setup {shlex.quote(name)} "
                "--spine int8`, or use --spine original."
            )
        return model

    def _for_host(self, model: OpenModel, share: HostShare) -> OpenModel:
        if share.is_whole:
            return model
        variant = replace(model, host_share=share, whole=model)
        return self._in_use.setdefault(variant.id, variant)

    def _lock(self, name: str) -> "threading.RLock":
        return self._locks.setdefault(name, threading.RLock())

    def _model(self, manifest: Manifest, catalog: Catalog) -> OpenModel:
        if model := self._in_use.get(manifest.id):
            if isinstance(model.source, RepoSource) and model.source.problems:
                model.source.scan_imports()
            return model
        folder, name = self._registry.folder(manifest), manifest.name
        heat = Heat(catalog, folder)
        source: Source
        if revision := manifest.revision:
            replicas = Replicas(self.drives, manifest.id, catalog, Checksums(folder / CHECKSUMS))
            connect = functools.partial(_connect, name, revision)
            source = RepoSource(replicas, Install(folder), heat.values.ravel(), connect)
        else:
            source = FolderSource(manifest, catalog, folder)
        model = OpenModel(manifest, folder, catalog, source, slot_size(catalog), heat)
        self._in_use[manifest.id] = model
        return model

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
        description = describe(folder, on_header)
        return Manifest(VERSION, name, description.family, stamps=folder.stamps), description
    try:
        revision = revision or HubRepo(name, "main", request.hub).commit()
        description = describe(_connect(name, revision, request.hub), on_header)
    except (StoreError, ModelError) as error:
        if not (local and revision):
            raise
        try:
            description = describe(local(), on_header)
        except ModelError as lack:
            raise type(error)(f"{error} The folder cannot stand in for it: {lack}") from lack
        # It would be stored without one for good.
        if not {"tokenizer.json", "tiktoken.model"} & set(description.files):
            raise
    return Manifest(VERSION, name, description.family, revision), description


def _check_usable(model: OpenModel) -> None:
    source, name = model.source, short_name(model.manifest.name)
    if not isinstance(source, RepoSource):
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
