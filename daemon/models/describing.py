"""Reads a model's config, tokenizer and headers from their source, at first and again."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from msgspec.structs import replace

from deltafin.daemon.protocol import Open
from deltafin.tiers.catalog.layouts.surveyed import LAYOUT
from deltafin.tiers.catalog.safetensors import Checkpoint
from deltafin.tiers.drives.volumes import glance
from deltafin.tiers.errors import ModelError, StoreError
from deltafin.tiers.folders.folder import Folder
from deltafin.tiers.installed import registry
from deltafin.tiers.installed.install import Install
from deltafin.tiers.installed.manifest import VERSION, Manifest
from deltafin.tiers.installed.registry import (
    CONFIG,
    LATER_FILES,
    SMALL_FILES,
    TOKENIZERS,
    Description,
    OnHeader,
)
from deltafin.tiers.installed.tower import PREPROCESSOR, describe_tower, setup_command
from deltafin.tiers.names.origin import REVISIONS, Hub, Origin, short_name
from deltafin.tiers.recovery.inspection import Inspection
from deltafin.tiers.recovery.keeper import Keeper
from deltafin.tiers.recovery.strays import Stray
from deltafin.tiers.remote.hub import HubRepo
from deltafin.tiers.system.records import contents_of

NO_HUB = ""
"""The endpoint of whatever is read for another host, which may cause no download."""

Local = Callable[[], Checkpoint]
"""An import, as a stand-in for the hub."""


def describe_new(
    request: Open,
    revision: str | None,
    strays: Collection[str],
    on_header: OnHeader,
    local: Local | None,
    tower_of: str = "",
) -> tuple[Manifest, Description]:
    """`strays` are ids whose record is lost. If one is this repo's, it gets that commit again."""
    name, describe = request.model, describe_tower if tower_of else registry.describe
    if Origin(name).is_folder:
        folder = Folder(Path(name))
        description = describe(folder, on_header)
        manifest = Manifest(VERSION, name, description.family, stamps=folder.stamps)
        return replace(manifest, is_verified=True, tower_of=tower_of), description
    is_verified = True
    try:
        revision = _revision(name, revision, strays, request.hub)
        description = describe(connect(name, revision, request.hub), on_header)
    except (StoreError, ModelError) as error:
        if not (local and revision):
            raise
        try:
            description, is_verified = describe(local(), on_header), False
        except ModelError as lack:
            raise type(error)(f"{error} The folder cannot stand in for it: {lack}") from lack
        # It would be stored without one for good.
        if not tower_of and TOKENIZERS.isdisjoint(description.files):
            raise
    manifest = Manifest(VERSION, name, description.family, revision, is_verified=is_verified)
    return replace(manifest, tower_of=tower_of), description


def imported_tower(model_folder: Path) -> Local | None:
    """An import that may stand in for the hub when the model's tower is described."""
    imports = Install(model_folder).record.imports
    for folder in (Folder(Path(each.path)) for each in imports if each.kind == "shards"):
        with contextlib.suppress(ModelError, StoreError):
            if glance(folder.path).call(functools.partial(folder.stamp, PREPROCESSOR)):
                return functools.partial(Folder, folder.path)
    return None


def tower_absent(name: str, why: StoreError) -> StoreError:
    return StoreError(
        f"Images need the vision tower, which is not on this machine yet. {why} "
        f"{setup_command(name)} fetches it ahead of time."
    )


def describe_again(
    known: Manifest, request: Open, on_header: OnHeader, local: Local | None = None
) -> tuple[Manifest, Description]:
    """Under the same id, so that its units still count."""
    manifest, description = describe_new(
        request, known.revision, (), on_header, local, known.tower_of
    )
    layout = description.files.get(LAYOUT, b"")
    if known.revision and known.files.get(LAYOUT) not in (None, registry.checksum_of(layout)):
        # The units on the drives would be taken for others.
        name = short_name(known.name)
        raise ModelError(
            f"{name} was cut into units by another version of Deltafin or mlx-lm: go back to that "
            f"one, or run `deltafin remove {name}` and set it up again."
        )
    return replace(manifest, stamps=known.stamps), description


def replace_files(
    keeper: Keeper,
    found: Inspection,
    manifest: Manifest,
    description: Description,
    install: Install | None,
) -> list[str]:
    """Gives the small files that were not as their source has them. `install` is the open one."""
    folder, files = keeper.registry.folder(manifest), description.files
    had = {name: contents_of(folder / name) for name in (CONFIG, *SMALL_FILES, *files)}
    # A mirror may lack a file, and a user may have added a template. Neither is dropped.
    kept = {n: data for n, data in had.items() if data is not None and n not in files}
    lacking = [
        n for n in had if n not in files and (n in found.lost or n in TOKENIZERS & kept.keys())
    ]
    if lacking and manifest.revision:
        raise StoreError(f"The endpoint lacks its {lacking[0]}: use another, or the hub itself.")
    kept = {name: data for name, data in kept.items() if name not in found.lost}
    # The first release fetched fewer files, and none of the others was in use.
    changed = [n for n in files if had[n] != files[n] and (had[n] or n not in LATER_FILES)]
    if set(changed) - set(found.lost):
        (install or Install(folder)).note_mend()
    try:
        with keeper.lock:
            keeper.registry.add(manifest, dataclasses.replace(description, files=kept | files))
            keeper.check(manifest.id, is_thorough=True)
    except StoreError:
        if changed or found.lost:  # Else a full disk only puts off the record of it.
            raise
    return changed


def check_strays(
    keeper: Keeper, strays: Iterable[Stray], manifest: Manifest, description: Description, hub: Hub
) -> None:
    """Before a download: they may be this very repo, at a commit that could not be found."""
    for stray in strays:
        config = contents_of(keeper.registry.root / stray.id / CONFIG)
        is_alike = config == description.files[CONFIG] and manifest.name not in REVISIONS
        if is_alike and not connect(manifest.name, "main", hub).history():
            raise StoreError(
                f"{stray.folders[-1]} may be an earlier commit of {manifest.name}, and "
                f"{hub.endpoint} does not list those: use the hub itself, or delete it with "
                f"`deltafin remove {stray.id}`."
            )
        keeper.tell(stray.problem)


@functools.lru_cache(maxsize=8)
def connect(name: str, revision: str, hub: Hub) -> HubRepo:
    if hub.endpoint == NO_HUB:
        raise StoreError(
            f"nothing is downloaded for another host: run `deltafin verify {short_name(name)} "
            "--repair`."
        )
    return HubRepo(name, revision, hub)


def _revision(name: str, given: str | None, strays: Collection[str], hub: Hub) -> str:
    def is_stray(commit: str) -> bool:
        return Manifest(VERSION, name, "", commit).id in strays

    if given:
        return given
    main = HubRepo(name, "main", hub)
    latest = main.commit()
    if strays and not is_stray(latest):
        return next(filter(is_stray, main.history()), latest)
    return latest
