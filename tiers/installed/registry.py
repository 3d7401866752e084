"""The models that a home knows: for each a manifest, a catalog and the small files."""

import contextlib
import json
import os
import secrets
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from deltafin.tiers.catalog import safetensors
from deltafin.tiers.catalog.cutting import cut
from deltafin.tiers.catalog.layouts import layout_for
from deltafin.tiers.catalog.units import CATALOG, Catalog
from deltafin.tiers.errors import ModelError, StoreError, attempt
from deltafin.tiers.folders.folder import Folder, Stamp
from deltafin.tiers.installed.default_model import default_name, set_default
from deltafin.tiers.system import files

VERSION = 1
MANIFEST = "model.json"
SMALL_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tiktoken.model",
    "chat_template.jinja",
)

OnHeader = Callable[[int, int], None]
"""Told how many shards' headers are read, and of how many."""


class Manifest(msgspec.Struct, frozen=True):
    version: int
    name: str
    """The repo, or the folder's absolute path."""
    family: str
    revision: str | None = None
    """A repo's commit."""
    stamps: dict[str, Stamp | None] = {}
    """A folder's fingerprint: every file that was looked for, None where it is absent."""

    @property
    def id(self) -> str:
        identity = msgspec.json.encode([self.name, self.revision, self.stamps], order="sorted")
        return xxhash.xxh3_64_hexdigest(identity)


@dataclass(frozen=True)
class Description:
    """All that is known of a checkpoint without reading its weights."""

    family: str
    files: dict[str, bytes]
    catalog: Catalog


def describe(checkpoint: safetensors.Checkpoint, on_header: OnHeader) -> Description:
    data = checkpoint.small_file("config.json")
    if data is None:
        raise ModelError(
            f"{checkpoint.name} has no config.json: name the folder that holds the checkpoint."
        )
    config = parse_config(data, f"config.json in {checkpoint.name}")
    layout = layout_for(config, checkpoint.name)
    shards = safetensors.list_shards(checkpoint, layout.is_wanted)
    readers = ThreadPoolExecutor(1 if isinstance(checkpoint, Folder) else 8)

    def read(number: int) -> list[safetensors.Stored]:
        tensors = safetensors.read_header(checkpoint, shards[number], number)
        on_header(number + 1, len(shards))
        return tensors

    try:
        tensors = (tensor for shard in readers.map(read, range(len(shards))) for tensor in shard)
        catalog = cut(layout, shards, tensors, checkpoint.name)
        found = zip(SMALL_FILES, readers.map(checkpoint.small_file, SMALL_FILES), strict=True)
        small = {name: content for name, content in found if content is not None}
    finally:
        readers.shutdown(wait=False, cancel_futures=True)
    return Description(config["model_type"], {"config.json": data, **small}, catalog)


def parse_config(data: bytes, name: str) -> dict[str, Any]:
    try:
        config = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{name} is not valid JSON ({error}): download it again.") from error
    if not isinstance(config, dict):
        raise ModelError(f"{name} is not a JSON object: download it again.")
    return config


class Registry:
    """A folder with a subfolder for each model, named by its id."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def folder(self, manifest: Manifest) -> Path:
        return self._root / manifest.id

    def manifests(self) -> list[Manifest]:
        found = []
        for path in sorted(self._root.glob(f"{'[0-9a-f]' * 16}/{MANIFEST}")):
            try:
                manifest = files.read_record(path, Manifest, VERSION)
            except files.NewerFormatError:
                raise
            except (StoreError, OSError):
                continue  # The model's next use describes it anew, and finds its units.
            if manifest.id == path.parent.name:
                found.append(manifest)
        return found

    def find(self, name: str) -> Manifest | None:
        """A repo at the revision that it was installed with, or a folder that is unchanged."""
        for manifest in self.manifests():
            if manifest.name == name and Folder.is_unchanged(name, manifest.stamps):
                return manifest
        return None

    def catalog(self, manifest: Manifest) -> Catalog:
        return Catalog.load(self.folder(manifest) / CATALOG)

    def add(self, manifest: Manifest, description: Description) -> None:
        """Stores a model whole, in place of an earlier description of the same one."""
        staging = files.private_folder(self._root) / f"{secrets.token_hex(8)}{files.PARTIAL}"
        target = self.folder(manifest)
        writing = attempt(f"write to {self._root}", "free some space or set DELTAFIN_HOME.")
        with writing, contextlib.ExitStack() as cleanup:
            cleanup.callback(shutil.rmtree, staging, ignore_errors=True)
            staging.mkdir(mode=0o700)
            for name, data in description.files.items():
                with files.atomic_file(staging / name) as file:
                    file.write(data)
            description.catalog.save(staging / CATALOG)
            files.write_record(staging / MANIFEST, manifest)
            if target.exists():
                for path in staging.iterdir():
                    path.replace(target / path.name)
            else:
                staging.rename(target)
            files.sync_folder(self._root)
        for other in self.manifests():
            # What described the folder before it changed; it holds no weights.
            if other.stamps and other.name == manifest.name and other.id != manifest.id:
                shutil.rmtree(self.folder(other), ignore_errors=True)

    def remove(self, manifest: Manifest) -> None:
        if default_name(self._root) == manifest.name:
            set_default(self._root, None)
        shutil.rmtree(self.folder(manifest))

    def sweep(self) -> None:
        """Deletes the half-written folders that a crash left."""
        with contextlib.suppress(FileNotFoundError):
            for entry in list(os.scandir(self._root)):
                if entry.name.endswith(files.PARTIAL):
                    shutil.rmtree(entry.path, ignore_errors=True)
