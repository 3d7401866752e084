"""Finds and deletes the folders of prompts' checkpoints. It needs no MLX."""

import contextlib
from pathlib import Path

from deltafin.tiers.system.locks import is_locked

VERSION = 1
SUFFIX = ".prompt"
RECORD = "checkpoint.json"
LOCK = "lock"
LIFE_S = 24 * 3600


def prompt_folders(states: Path) -> list[Path]:
    return list(states.glob(f"*{SUFFIX}"))


def delete(folder: Path) -> int:
    """Gives its bytes. Its prompt may be running, and may make a file more."""
    size = 0
    while folder.is_dir():
        with contextlib.suppress(FileNotFoundError):
            for path in sorted(folder.iterdir(), key=lambda path: path.name != RECORD):
                size += path.stat().st_size
                path.unlink()
            if not any(folder.iterdir()):
                folder.rmdir()
    return size


def forget_old(states: Path, now: float) -> None:
    for folder in prompt_folders(states):
        with contextlib.suppress(OSError):
            if now - folder.stat().st_mtime > LIFE_S and not is_locked(folder / LOCK):
                delete(folder)
