"""Opens a model by its name: describes it on first use, and mends its description later."""

import contextlib
import logging
import secrets
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal
from weakref import WeakKeyDictionary

from deltafin.daemon.models import usability
from deltafin.daemon.models.describing import (
    Local,
    check_strays,
    describe_again,
    describe_new,
    imported_tower,
    replace_files,
    tower_absent,
)
from deltafin.daemon.models.model_table import ModelTable
from deltafin.daemon.models.open_model import OpenModel
from deltafin.daemon.peers.keys import Keys
from deltafin.daemon.peers.source import BorrowedModel
from deltafin.daemon.protocol import Open
from deltafin.tiers.drives.drive_set import DriveSet
from deltafin.tiers.errors import DeltafinError, ModelError, StoreError
from deltafin.tiers.home import Home
from deltafin.tiers.installed import packing_mark
from deltafin.tiers.installed.install import INSTALL, REMEDY
from deltafin.tiers.installed.manifest import Manifest, read_manifests, tower_id
from deltafin.tiers.installed.registry import Description, OnHeader, find_in
from deltafin.tiers.installed.stored_layout import read_layout
from deltafin.tiers.installed.tower import check_has_tower
from deltafin.tiers.names.addresses import is_hosted
from deltafin.tiers.names.origin import REVISIONS, Hub, Origin, is_repo, short_name
from deltafin.tiers.recovery.inspection import Inspection, unit_folders
from deltafin.tiers.recovery.keeper import Keeper
from deltafin.tiers.remote.retries import Unreachable
from deltafin.tiers.sizes import format_size
from deltafin.tiers.sources.derived import DerivedSource
from deltafin.tiers.sources.forms import Form, begun_forms, choose_form

log = logging.getLogger(__name__)


Purpose = Literal["use", "look", "known"]
"""To run it, installing it if it is small; to plan, writing nothing; or only if it is installed."""


class Opener:
    """Runs on worker threads."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self.drives = DriveSet(home)
        self.keeper = Keeper(home, self.drives)
        self._registry = self.keeper.registry
        self.drives.watch()
        self._table = ModelTable(self.keeper, self.drives)
        self._unstored = WeakKeyDictionary[OpenModel, tuple[Manifest, Description]]()

    def open(
        self,
        request: Open,
        on_header: OnHeader,
        purpose: Purpose,
        revision: str | None = None,
        local: Local | None = None,
    ) -> OpenModel:
        """An import gives the `revision` that it has, and a `local` stand-in for the hub."""
        name = request.model
        if is_hosted(name) and purpose == "use":
            keys = Keys(self._home)
            return self._table.hosted(
                BorrowedModel.ask_for(name, request.spine, keys, request.is_tower)
            )
        if not Origin(name).is_folder and not is_repo(name):
            raise ModelError(f"{name!r} is neither a repo nor a folder's absolute path.")
        self.drives.look()
        with self._table.lock(name):
            if request.is_tower:
                return self._tower(request, on_header, purpose)
            known = self._find(name, may_reclaim=purpose != "known")
            if known is None and purpose == "known":
                raise ModelError(
                    f"{name} is not installed, or its folder has changed: see `deltafin status`."
                )
            if known and (found := self.keeper.check(known.id)):
                model = self._reopened(found, request, on_header, local)
            else:
                model = self._first_opened(request, on_header, purpose, revision, local)
            if request.pack is not None and model.source.replicas:
                # The latest client's setting decides how downloads are stored.
                model.source.replicas.packs = request.pack
            if known and purpose == "use":
                usability.check_usable(self._table.for_host(model, request.host_share))
            return self._table.for_host(self._with_spine(model, request.spine), request.host_share)

    def known(self, name: str) -> OpenModel:
        return self.open(Open(name, Hub.endpoint), lambda *_: None, "known")

    def has_begun_tower(self, model: Manifest) -> bool:
        """Whether the home or a drive has anything of its vision tower."""
        drives = (drive for drive in self.drives.all if drive.is_ours)
        folders = (unit_folders(drive, tower_id(model.id)) for drive in drives)
        return bool(self._registry.towers(model.id)) or any(folders)

    def derived(self, model: OpenModel, form: Form) -> DerivedSource:
        return self._table.derived(model, form)

    def install(self, model: OpenModel) -> None:
        """Stores the description of a model that was only looked at."""
        with self._table.lock(model.manifest.name):
            if not (unstored := self._unstored.get(model)):
                return
            if model.manifest.revision:
                self.drives.prepare()
            if tower_of := model.manifest.tower_of:
                earlier = self._registry.towers(tower_of)
            else:
                alike = (each for each in self.keeper.manifests() if each.stamps)
                earlier = [each.id for each in alike if each.name == model.manifest.name]
            for id in set(earlier) - {model.id}:
                self.keeper.remove(id)  # The folder before it changed.
            with self.keeper.lock:
                self._registry.add(*unstored)
            if model.repo:
                model.repo.install.change(nonce=secrets.token_hex(4))  # It makes the copies too.
            del self._unstored[model]
            log.info("Described %s as %s", model.manifest.name, model.manifest.id)

    @contextlib.contextmanager
    def described(self, model: OpenModel) -> Iterator[Path]:
        """A folder with its catalog, config and tokenizer, also if it is not yet installed."""
        if not (unstored := self._unstored.get(model)):
            yield model.folder
            return
        with tempfile.TemporaryDirectory(prefix="deltafin-") as folder:
            unstored[1].write(Path(folder))
            yield Path(folder)

    def verify_files(self, model: OpenModel, request: Open, on_header: OnHeader) -> list[str]:
        """Compares unverified files with the hub's. Gives those that it had to replace."""
        found = self.keeper.check(model.manifest.id)
        if not found or found.manifest.is_verified:
            return []
        # Not under the lock: the hub may be slow, and an idle job holds still during any chat.
        described = describe_again(found.manifest, request, on_header)
        with self._table.lock(model.manifest.name):
            found = self.keeper.check(model.manifest.id)
            return self._replace_files(found, *described) if found else []

    def installed(self, skips_damaged: bool = False) -> list[OpenModel]:
        """Every model and vision tower that has units on the drives."""
        self.drives.look()
        manifests = self.keeper.manifests()
        names = {manifest.name for manifest in manifests if manifest.revision}
        skipped = [DeltafinError, OSError] if skips_damaged else []
        repos, derived = [], []
        for name in sorted(names):
            with contextlib.suppress(*skipped):
                repos.append(self.known(name))
        # Not by `open`: a folder may be absent, and its other forms must move all the same.
        for manifest in manifests:
            with contextlib.suppress(*skipped):
                self.keeper.check(manifest.id)
                folder = self._registry.folder(manifest)
                if not manifest.revision and packing_mark.is_begun(folder):
                    derived.append(self._table.model(manifest, self._registry.catalog(manifest)))
                for form in begun_forms(folder):
                    model = self._table.model(manifest, self._registry.catalog(manifest))
                    derived.append(self._table.in_form(model, form))
                found = self.keeper.check(tower_id(manifest.id))
                if found and not found.lost:
                    catalog = self._registry.catalog(found.manifest)
                    derived.append(self._table.model(found.manifest, catalog))
        return [*derived, *repos]

    def top_k(self, model: OpenModel) -> int:
        name, unstored = model.manifest.name, self._unstored.get(model)
        return (unstored[1].layout(name) if unstored else read_layout(model.folder, name)).top_k

    def remove(self, name: str) -> list[OpenModel]:
        """Deletes what was downloaded, and the description. Returns what memory may still hold."""
        with self._table.lock(name):
            self.drives.look()
            return self._table.forget(self.keeper.remove_named(name))

    def _find(self, name: str, may_reclaim: bool) -> Manifest | None:
        known = find_in(self.keeper.manifests(), name)
        if not known and may_reclaim and is_repo(name) and self.drives.reclaim():
            return find_in(self.keeper.manifests(), name)
        return known

    def _first_opened(
        self,
        request: Open,
        on_header: OnHeader,
        purpose: Purpose,
        revision: str | None,
        local: Local | None,
    ) -> OpenModel:
        name, strays = request.model, {stray.id: stray for stray in self.keeper.strays()}
        revision = REVISIONS.get(name) or revision
        manifest, description = describe_new(request, revision, strays, on_header, local)
        model = self._table.model(manifest, description.catalog)
        self._unstored[model] = manifest, description
        if manifest.revision and manifest.id not in strays:
            check_strays(self.keeper, strays.values(), manifest, description, request.hub)
        size = description.catalog.total_bytes
        is_large = manifest.revision and size > usability.LARGEST_UNASKED_DOWNLOAD
        if purpose == "use" and is_large and manifest.id not in strays:
            share = "" if request.host_share.is_whole else f" --share {request.host_share}"
            raise ModelError(
                f"{short_name(name)} is {format_size(size)}, too much to fetch unasked: "
                f"run `deltafin setup {short_name(name)}{share}`, with --dry-run to see the "
                "cost, and with --drive if a drive already has it."
            )
        if purpose != "look":
            self.install(model)
        return model

    def _tower(self, request: Open, on_header: OnHeader, purpose: Purpose) -> OpenModel:
        """It is installed as a model is, with a record, a catalog and units of its own."""
        name, is_look = request.model, purpose == "look"
        bare = request.bare()
        model = self.open(bare, on_header, "look" if is_look else "known")
        with self.described(model) as folder:
            check_has_tower(folder, name)
        revision, local = model.manifest.revision, imported_tower(model.folder)
        known = find_in(read_manifests(self._registry.root, f"{tower_id(model.id)}-*"), name)
        if found := self.keeper.check(known.id if known else tower_id(model.id)):
            return self._reopened(found, bare, on_header, local)
        try:
            manifest, description = describe_new(bare, revision, (), on_header, local, model.id)
        except Unreachable as error:
            raise tower_absent(name, error) from error
        tower = self._table.model(manifest, description.catalog)
        self._unstored[tower] = manifest, description
        if not is_look:
            self.install(tower)
        return tower

    def _reopened(
        self, found: Inspection, request: Open, on_header: OnHeader, local: Local | None
    ) -> OpenModel:
        manifest, name = found.manifest, found.manifest.title
        if INSTALL in found.lost:
            path = self._registry.folder(manifest) / INSTALL
            raise StoreError(f"{path} is damaged, and no drive has a copy: {REMEDY}")
        # A folder is at hand, so it is compared at once.
        if found.lost or not (manifest.revision or manifest.is_verified):
            try:
                described = describe_again(manifest, request, on_header, local)
                replaced = self._replace_files(found, *described)
            except StoreError as error:
                if not found.lost:
                    raise
                lack = f"{found.lost[0]} of {name} is missing or damaged, and has no copy."
                raise StoreError(f"{lack} {error}") from error
            for file in dict.fromkeys([*found.lost, *replaced]):
                self.keeper.tell(f"{file} of {name} was missing or damaged, and is made again.")
        if manifest.revision:
            self.drives.prepare()
        return self._table.model(manifest, self._registry.catalog(manifest))

    def _replace_files(
        self, found: Inspection, manifest: Manifest, description: Description
    ) -> list[str]:
        model = self._table.get(manifest.id)
        install = model.repo.install if model and model.repo else None
        return replace_files(self.keeper, found, manifest, description, install)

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
        return self._table.in_form(model, form)
