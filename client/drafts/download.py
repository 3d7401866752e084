"""A draft model's files: in a folder, in the hub's cache, or downloaded once into the home."""

import contextlib
import hashlib
import io
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from deltafin.client.drafts.checksums import damaged_files, record_checksums
from deltafin.client.observer import Observer
from deltafin.daemon.settings import Settings, hub_token
from deltafin.tiers.catalog import safetensors
from deltafin.tiers.errors import ModelError, StoreError
from deltafin.tiers.folders.folder import Folder
from deltafin.tiers.installed.registry import SMALL_FILES, parse_config
from deltafin.tiers.names.origin import Hub, Origin
from deltafin.tiers.remote.hub import HubRepo
from deltafin.tiers.remote.retries import Retries, TransientError
from deltafin.tiers.sizes import format_size
from deltafin.tiers.system.files import PARTIAL, atomic_file, private_folder, sync, sync_folder
from deltafin.tiers.system.locks import is_locked

DSPARK = "Inferact/Kimi-K3-DSpark"
REVISIONS = {DSPARK: "cf6b8244620e7ea4b0651d214f28e89eac75bed6"}
DOWNLOADS = "drafts.noindex"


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
    from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

    target = _download_of(repo.name, settings)
    lock = private_folder(target.parent) / f"{target.name}.lock"
    try:
        if is_locked(lock):
            observer.inform(f"Drafts: waiting for another process to download {repo.name}.")
        with WeakFileLock(lock):
            damaged = damaged_files(target) if target.exists() else []
            if damaged:
                observer.warn(f"{damaged[0]} is missing or damaged, and is downloaded again.")
            for path in damaged:
                path.unlink(missing_ok=True)
            if damaged or not target.exists():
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

    if (own := _download_of(repo, settings)).is_dir() and not damaged_files(own):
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
    if target.exists():  # What is left of a damaged copy need not come again.
        shutil.rmtree(staging, ignore_errors=True)
        target.rename(staging)
    folder, total = Folder(private_folder(staging)), sum(shards.values())

    def stored() -> int:
        return sum(folder.size(shard) or 0 for shard in shards)

    if (free := shutil.disk_usage(staging).free) < (left := total - stored()):
        raise StoreError(
            f"It needs {format_size(left)} in {target.parent}, where "
            f"{format_size(free)} is free: free some space."
        )
    observer.inform(f"Drafts: downloading {format_size(left)} of {repo.name} to {target}.")
    show = partial(observer.progress, f"Downloading the draft model ({format_size(total)})")
    try:
        for shard, size in shards.items():
            _download_shard(repo, shard, size, staging / shard, lambda _: show(stored(), total))
    finally:
        show(total, total)
    for name in ("config.json", safetensors.INDEX_FILE, *SMALL_FILES):
        if (data := repo.small_file(name)) is not None:
            with atomic_file(staging / name) as file:
                file.write(data)
    record_checksums(staging)
    staging.rename(target)
    sync_folder(target.parent)


def _download_shard(
    repo: HubRepo, shard: str, size: int, path: Path, on_bytes: Callable[[int], None]
) -> None:
    # Not `hf_hub_download`, which deletes a file that was cut short, and which sends the token
    # on to the hub if a mirror redirects there.
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.file_download import http_get

    url, bar = repo.url(shard), contextlib.nullcontext(SimpleNamespace(update=on_bytes))
    get = partial(http_get, headers=repo.headers_for(url), tqdm_class=cast(Any, lambda **_: bar))

    def resume() -> None:
        try:
            if (done := file.seek(0, os.SEEK_END)) < size:
                get(url, file, resume_size=done, expected_size=size)
        except HfHubHTTPError as error:
            raise TransientError(f"it answered {error.response.status_code}") from None
        except Exception as error:  # Its HTTP library differs from release to release.
            if getattr(error, "errno", None):
                raise  # From the drive.
            raise TransientError(str(error)) from error

    path.parent.mkdir(parents=True, exist_ok=True)
    # Progress is read off the file, and newer Pythons buffer 128 KiB.
    with io.BufferedRandom(io.FileIO(path, "a+"), 4096) as file:
        Retries(repo.name, repo.endpoint).run(resume)
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256")
        file.flush()
        sync(file.fileno())
    if repo.sha256(shard) not in (None, digest.hexdigest()):
        path.unlink()
        raise StoreError(f"{shard} of {repo.name} arrived damaged: try again.")
