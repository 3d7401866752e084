"""Finds and deletes the folders of prompts' checkpoints. It needs no MLX."""

import contextlib
import shutil
from pathlib import Path

from deltafin.tiers.system.locks import is_locked

VERSION = 1
SUFFIX = ".prompt"
RECORD = "checkpoint.json"
LOCK = "lock"
LIFE_S = 24 * 3600
MOST_KEPT = 8
"""As many as a server runs at once."""


def prompt_folders(states: Path) -> list[Path]:
    return list(states.glob(f"*{SUFFIX}"))


def delete(folder: Path) -> int:
    """Gives its bytes. Its prompt may be running, and deleting files too."""
    size = 0
    with contextlib.suppress(FileNotFoundError):
        for path in list(folder.iterdir()):
            with contextlib.suppress(FileNotFoundError):
                size += path.lstat().st_size
                path.unlink()
    shutil.rmtree(folder, ignore_errors=True)
    return size


def forget_old(states: Path, now: float) -> None:
    """Those of over a day, and all but the newest few, unless their prompts are running."""
    with contextlib.suppress(OSError):
        found = sorted((now - path.stat().st_mtime, path) for path in prompt_folders(states))
        for place, (age, folder) in enumerate(found):
            if (age > LIFE_S or place >= MOST_KEPT) and not is_locked(folder / LOCK):
                delete(folder)
