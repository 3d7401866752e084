"""A draft model's files: in a folder, in the hub's cache, or downloaded once into the home."""

import hashlib
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deltafin.client.observer import Observer
from deltafin.daemon.settings import Settings, hub_token
from deltafin.tiers.catalog import safetensors
from deltafin.tiers.errors import ModelError, StoreError
from deltafin.tiers.folders.folder import Folder
from deltafin.tiers.installed.registry import SMALL_FILES, parse_config
from deltafin.tiers.names.origin import Hub, Origin
from deltafin.tiers.remote.hub import HubRepo
from deltafin.tiers.sizes import MIB, format_size
from deltafin.tiers.system.files import PARTIAL, atomic_file, private_folder, sync, sync_folder
from deltafin.tiers.system.locks import try_lock

DSPARK = "Inferact/Kimi-K3-DSpark"
REVISIONS = {DSPARK: "cf6b8244620e7ea4b0651d214f28e89eac75bed6"}
DOWNLOADS = "drafts.noindex"
PIECE = 32 * MIB
LOCK_WAIT_S = 0.5


@dataclass(frozen=True)
class DraftFiles:
    """A checkpoint whose weights are not yet read."""

    name: str
    source: Folder | HubRepo
    config: dict[str, Any]

    def shards(self) -> dict[str, int]:
        """The size of each file of weights."""
        sizes = {}
        for shard in safetensors.list_shards(self.source, lambda _: True):
            if (size := self.source.size(shard)) is None:
                raise ModelError(
                    f"{self.name} lacks {shard}: name a whole checkpoint with safetensors weights."
                )
            sizes[shard] = size
        return sizes


def find(origin: Origin, settings: Settings) -> DraftFiles:
    """The network is asked only for a repo of which there is no copy."""
    name = origin.name
    source: Folder | HubRepo
    if folder := Path(name) if origin.is_folder else _copy_of(name, settings):
        source = Folder(folder)
    else:
        hub = Hub(settings.endpoint, hub_token())
        source = HubRepo(name, REVISIONS.get(name) or HubRepo(name, "main", hub).commit(), hub)
    if (data := source.small_file("config.json")) is None:
        raise ModelError(f"{name} has no config.json: name the folder that holds the checkpoint.")
    return DraftFiles(name, source, parse_config(data, f"config.json in {name}"))


def fetch(found: DraftFiles, settings: Settings, observer: Observer) -> Path:
    """The checkpoint's folder. A download that was cut short goes on where it stopped."""
    repo = found.source
    if isinstance(repo, Folder):
        return repo.path
    target = _download_of(repo.name, settings)
    lock_path = private_folder(target.parent) / f"{target.name}.lock"
    try:
        if not (lock := try_lock(lock_path)):
            observer.inform(f"Drafts: waiting for another process to download {repo.name}.")
        while not lock:
            time.sleep(LOCK_WAIT_S)
            lock = try_lock(lock_path)
        with lock:
            if not target.exists():
                _download(repo, found.shards(), target, observer)
    except OSError as error:
        raise StoreError(
            f"Cannot write to {target.parent} ({error.strerror}): free some space."
        ) from error
    return target


def _download_of(repo: str, settings: Settings) -> Path:
    return settings.home.models / DOWNLOADS / repo.replace("/", "--")


def _copy_of(repo: str, settings: Settings) -> Path | None:
    from huggingface_hub import try_to_load_from_cache  # Slow to import.

    if (own := _download_of(repo, settings)).is_dir():
        return own
    try:
        config = try_to_load_from_cache(repo, "config.json", revision=REVISIONS.get(repo))
        if not isinstance(config, str):
            return None
        # That cache often holds only some of a repo's files.
        folder = Folder(Path(config).parent)
        has_weights = all(map(folder.size, safetensors.list_shards(folder, lambda _: True)))
        has_text = repo == DSPARK or folder.size("tokenizer.json")
    except (ModelError, OSError, ValueError):
        return None
    return folder.path if has_weights and has_text else None


def _download(repo: HubRepo, shards: dict[str, int], target: Path, observer: Observer) -> None:
    staging = target.with_name(f"{target.name}@{repo.revision}{PARTIAL}")
    for older in set(target.parent.glob(f"{target.name}@*{PARTIAL}")) - {staging}:
        shutil.rmtree(older)
    total = sum(shards.values())
    done = sum(Folder(private_folder(staging)).size(shard) or 0 for shard in shards)
    if (free := shutil.disk_usage(staging).free) < total - done:
        raise StoreError(
            f"It needs {format_size(total - done)} in {target.parent}, where "
            f"{format_size(free)} is free: free some space."
        )
    observer.inform(f"Drafts: downloading {format_size(total - done)} of {repo.name} to {target}.")
    label = f"Downloading the draft model ({format_size(total)})"

    def step(size: int) -> None:
        nonlocal done
        done += size
        observer.progress(label, done, total)

    try:
        for shard, size in shards.items():
            _download_shard(repo, shard, size, staging / shard, step)
    finally:
        observer.progress(label, total, total)
    for name in ("config.json", safetensors.INDEX_FILE, *SMALL_FILES):
        if (data := repo.small_file(name)) is not None:
            with atomic_file(staging / name) as file:
                file.write(data)
    staging.rename(target)
    sync_folder(target.parent)


def _download_shard(
    repo: HubRepo, shard: str, size: int, path: Path, step: Callable[[int], None]
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256")
        for offset in range(file.tell(), size, PIECE):
            data = repo.read(shard, offset, min(PIECE, size - offset))
            file.write(data)
            digest.update(data)
            step(len(data))
        file.flush()
        sync(file.fileno())
    if repo.sha256(shard) not in (None, digest.hexdigest()):
        path.unlink()
        raise StoreError(f"{shard} of {repo.name} arrived damaged: try again.")
