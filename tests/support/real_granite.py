"""Finds the real Granite in the hub's cache."""

import os
from pathlib import Path

from huggingface_hub import snapshot_download, try_to_load_from_cache

from deltafin.tiers.names.origin import ALIASES

REPO = ALIASES["granite"]
REVISION = "0da7a48b0276d500ce5922fd2b33944091fc6c09"
FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
)
IS_REQUIRED = bool(os.environ.get("DELTAFIN_TEST_REQUIRE"))
REAL_ENDPOINT = os.environ.get("HF_ENDPOINT", "https://huggingface.co")


def find_granite(download: bool) -> Path | None:
    return find_snapshot(REPO, REVISION, download)


def find_snapshot(repo: str, revision: str, download: bool) -> Path | None:
    paths = [try_to_load_from_cache(repo, file, revision=revision) for file in FILES]
    if all(isinstance(path, str) for path in paths):
        return Path(paths[0]).parent
    if download:
        return Path(snapshot_download(repo, revision=revision, allow_patterns=list(FILES)))
    return None
