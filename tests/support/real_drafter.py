"""Finds SmolLM2, a real small model with another tokenizer than Granite's, in the hub's cache."""

from pathlib import Path

from support.real_granite import IS_REQUIRED, find_snapshot

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"


def find_smollm(download: bool = IS_REQUIRED) -> Path | None:
    return find_snapshot(REPO, REVISION, download)
