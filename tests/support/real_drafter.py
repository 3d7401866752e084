"""Finds SmolLM2, a real small model with another tokenizer than Granite's, in the hub's cache."""

from pathlib import Path

from huggingface_hub import snapshot_download, try_to_load_from_cache

from support.real_granite import FILES, IS_REQUIRED

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"


def find_smollm(download: bool = IS_REQUIRED) -> Path | None:
    paths = [try_to_load_from_cache(REPO, file, revision=REVISION) for file in FILES]
    if all(isinstance(path, str) for path in paths):
        return Path(paths[0]).parent
    if download:
        return Path(snapshot_download(REPO, revision=REVISION, allow_patterns=list(FILES)))
    return None
