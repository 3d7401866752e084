"""The models that a home knows: for each a manifest, a catalog and the small files."""

import contextlib
import itertools
import json
import os
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from deltafin.tiers.catalog import safetensors
from deltafin.tiers.catalog.cutting import cut
from deltafin.tiers.catalog.layouts import check_config, is_tuned, layout_for
from deltafin.tiers.catalog.layouts.layout import Layout
from deltafin.tiers.catalog.layouts.surveyed import LAYOUT, ask_surveyor
from deltafin.tiers.catalog.methods import check_tensor_names
from deltafin.tiers.catalog.units import CATALOG, Catalog
from deltafin.tiers.errors import ModelError, attempt
from deltafin.tiers.folders.folder import Folder
from deltafin.tiers.installed.manifest import (
    ID,
    MANIFEST,
    Manifest,
    read_manifests,
    sources_in,
    tower_id,
)
from deltafin.tiers.names.short_names import needs_tag
from deltafin.tiers.system import files, records

CONFIG = "config.json"
_ALWAYS = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tiktoken.model",
    "chat_template.jinja",
)
TOKENIZERS = frozenset(("tokenizer.json", "tiktoken.model"))
# What older tokenizers are saved as. A folder's id depends on which files were looked for.
_VOCABULARIES = ("tokenizer.model", "vocab.json", "merges.txt")
_SPECIAL_TOKENS = ("special_tokens_map.json", "added_tokens.json")
_PROCESSORS_TEMPLATE = ("chat_template.json",)
LATER_FILES = (*_VOCABULARIES, *_SPECIAL_TOKENS, *_PROCESSORS_TEMPLATE)
SMALL_FILES = (*_ALWAYS, *LATER_FILES)

OnHeader = Callable[[int, int], None]
"""Told how many shards' headers are read, and of how many."""


@dataclass(frozen=True)
class Description:
    """All that is known of a checkpoint without reading its weights."""

    family: str
    files: dict[str, bytes]
    catalog: Catalog

    def layout(self, name: str) -> Layout:
        return layout_for(parse_config(self.files[CONFIG], CONFIG), name, self.files.get(LAYOUT))

    def write(self, folder: Path) -> dict[str, str]:
        """Gives the files' checksums. Raises OSError."""
        contents = self.files | {CATALOG: self.catalog.encode()}
        for name, data in contents.items():
            with files.atomic_file(folder / name) as file:
                file.write(data)
        return {name: checksum_of(data) for name, data in contents.items()}


def checksum_of(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def describe(checkpoint: safetensors.Checkpoint, on_header: OnHeader) -> Description:
    data = checkpoint.small_file(CONFIG)
    if data is None:
        raise safetensors.other_format(checkpoint) or ModelError(
            f"{checkpoint.name} has no config.json: name the folder that holds the checkpoint."
        )
    config = parse_config(data, f"config.json in {checkpoint.name}")
    check_config(config, checkpoint.name)
    layout = layout_for(config, checkpoint.name) if is_tuned(config) else None
    shards = safetensors.list_shards(checkpoint, layout.is_wanted if layout else lambda _: True)
    readers = ThreadPoolExecutor(1 if isinstance(checkpoint, Folder) else 8)

    def read(number: int) -> list[safetensors.Stored]:
        tensors = safetensors.read_header(checkpoint, shards[number], number)
        check_tensor_names((each.name for each in tensors), checkpoint.name)
        on_header(number + 1, len(shards))
        return tensors

    def fetch(names: tuple[str, ...]) -> dict[str, bytes]:
        found = zip(names, readers.map(checkpoint.small_file, names), strict=True)
        return {name: content for name, content in found if content is not None}

    try:
        headers, small = readers.map(read, range(len(shards))), dict[str, bytes]()
        tensors: Iterable[safetensors.Stored] = itertools.chain.from_iterable(headers)
        if layout is None:
            tensors = list(tensors)
            small[LAYOUT] = ask_surveyor(data, tensors, checkpoint.name)
            layout = layout_for(config, checkpoint.name, small[LAYOUT])
        catalog = cut(layout, shards, tensors, checkpoint.name)
        small |= fetch(_ALWAYS)
        if TOKENIZERS.isdisjoint(small):
            small |= fetch(_VOCABULARIES)
        # transformers reads these only where the tokenizer's config does not list its tokens.
        if b"added_tokens_decoder" not in small.get("tokenizer_config.json", b""):
            small |= fetch(_SPECIAL_TOKENS)
        # Not for a tuned family, whose folders would get other ids than they have.
        if LAYOUT in small and "chat_template.jinja" not in small:
            small |= fetch(_PROCESSORS_TEMPLATE)
    finally:
        readers.shutdown(wait=False, cancel_futures=True)
    return Description(config["model_type"], {CONFIG: data, **small}, catalog)


def parse_config(data: bytes, name: str) -> dict[str, Any]:
    try:
        config = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{name} is not valid JSON ({error}): download it again.") from error
    if not isinstance(config, dict):
        raise ModelError(f"{name} is not a JSON object: download it again.")
    return config


def find_in(manifests: Iterable[Manifest], name: str) -> Manifest | None:
    found = (m for m in manifests if m.name == name and Folder.is_unchanged(name, m.stamps))
    return next(found, None)


class Registry:
    """A folder with a subfolder for each model, named by its id."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def folder(self, manifest: Manifest) -> Path:
        return self.root / manifest.id

    def manifests(self) -> list[Manifest]:
        return read_manifests(self.root)

    def find(self, name: str) -> Manifest | None:
        """A repo at the revision that it was installed with, or a folder that is unchanged."""
        return find_in(self.manifests(), name)

    def towers(self, model: str) -> list[str]:
        """The ids of those that the model has a folder for."""
        found = self.root.glob(f"{tower_id(model)}*")
        return sorted(path.name for path in found if not path.name.endswith(files.PARTIAL))

    def catalog(self, manifest: Manifest) -> Catalog:
        return Catalog.load(self.folder(manifest) / CATALOG)

    def add(self, manifest: Manifest, description: Description) -> None:
        """Stores a model whole, in place of an earlier description of the same one."""
        target = self.folder(manifest)
        staging = files.partial_path(target)
        writing = attempt(f"write to {self.root}", "free some space or set DELTAFIN_HOME.")
        with writing, contextlib.ExitStack() as cleanup:
            cleanup.callback(shutil.rmtree, staging, ignore_errors=True)
            files.private_folder(self.root)
            staging.mkdir(mode=0o700)
            checksums = description.write(staging)
            is_tagged = manifest.is_tagged or needs_tag(manifest.name, sources_in(self.root))
            manifest = msgspec.structs.replace(manifest, files=checksums, is_tagged=is_tagged)
            records.write_record(staging / MANIFEST, manifest)
            if target.exists():
                for name in set(SMALL_FILES) - set(checksums):
                    (target / name).unlink(missing_ok=True)
                for name in (*checksums, MANIFEST):
                    (staging / name).replace(target / name)
                files.sync_folder(target)
            else:
                staging.rename(target)
            files.sync_folder(self.root)

    def remove(self, id: str) -> None:
        """Renamed first, so that no kill leaves half of it. Raises OSError."""
        for tower in self.towers(id):
            self.remove(tower)
        folder = self.root / id
        with contextlib.suppress(OSError):  # A full disk may refuse even that.
            folder = folder.rename(files.partial_path(folder))
        if folder.exists():
            shutil.rmtree(folder)

    def sweep(self) -> None:
        """Deletes the half-written folders and files that a crash left."""
        with contextlib.suppress(OSError):
            files.sweep(self.root)
            for entry in list(os.scandir(self.root)):
                if entry.name.endswith(files.PARTIAL):
                    shutil.rmtree(entry.path, ignore_errors=True)
            for folder in self.root.glob(f"{ID}*"):
                files.sweep(folder)
