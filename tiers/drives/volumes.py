"""Mounted volumes: their room, and where a folder may have moved to."""

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from deltafin.tiers.catalog.payload import TRAILER_ROOM
from deltafin.tiers.catalog.units import Indices
from deltafin.tiers.errors import SlotHeld
from deltafin.tiers.system.files import private_folder
from deltafin.tiers.system.hung_calls import HungCallGuard

LARGEST_FLOOR = 10_000_000_000
READERS = 4
"""Reads at once that keep one drive busy."""
GLANCE_S = 1.0

_guards: dict[Path, HungCallGuard] = {}


@dataclass(frozen=True)
class Space:
    free: int = 0
    floor: int = 0
    """What is left free for the system and its user."""
    block: int = 4096
    device: int = 0
    is_read_only: bool = False

    @property
    def room(self) -> int:
        return self.free - self.floor

    def taken(self, sizes: Indices) -> Indices:
        """By units of these sizes: each file has a trailer, and takes whole blocks."""
        return -(-(sizes + TRAILER_ROOM) // self.block) * self.block


def existing(path: Path) -> Path:
    """The folder itself, or the nearest above it."""
    return next(folder for folder in (path, *path.parents) if folder.exists())


def read_space(folder: Path) -> Space:
    status = os.statvfs(folder)
    block = status.f_frsize or 4096
    floor = min(LARGEST_FLOOR, status.f_blocks * block // 50)
    is_read_only = bool(status.f_flag & os.ST_RDONLY)
    return Space(status.f_bavail * block, floor, block, folder.stat().st_dev, is_read_only)


def glance(volume: Path) -> HungCallGuard:
    """For a volume that is not ours: a dead network share must not hold anything up."""
    return _guards.setdefault(volume, HungCallGuard(str(volume), GLANCE_S))


def mounted() -> list[Path]:
    import psutil  # Slow to import, and `status` seldom needs it.

    points = (part.mountpoint for part in psutil.disk_partitions())
    return [Path(point) for point in points if not point.startswith(("/System/", "/boot"))]


def with_room(size: int, devices: set[int]) -> Iterator[tuple[Path, int]]:
    """Writable volumes on other devices that would take `size` bytes, each with its room."""
    for volume in mounted():

        def look(volume: Path = volume) -> Space | None:
            is_open = volume.is_dir() and os.access(volume, os.W_OK)
            return read_space(volume) if is_open else None

        with contextlib.suppress(OSError, SlotHeld):
            space = glance(volume).call(look)
            if space and space.room >= size and space.device not in devices:
                devices = devices | {space.device}
                yield volume, space.room


def other_paths(path: Path) -> Iterator[tuple[Path, Path, bool]]:
    """Where `path` may be now, each with its volume, and whether only a number sets it apart:
    `/Volumes/T7` comes back as `T7 1` on macOS, and as `T71` on Linux."""
    for above in list(path.parents)[:3]:
        with contextlib.suppress(OSError, SlotHeld):
            for volume in glance(above.parent).call(partial(_renumbered, above)):
                yield volume, volume / path.relative_to(above), True
    for volume in mounted():
        for depth in range(1, len(path.parts)):
            yield volume, volume.joinpath(*path.parts[-depth:]), False


def _renumbered(folder: Path) -> list[Path]:
    stem = re.sub(r" \d$", "", folder.name)
    like = re.compile(rf"{re.escape(stem)}[ _-]?\d?")
    return [path for path in folder.parent.iterdir() if stem and like.fullmatch(path.name)]


def keep_out_of_backups(folder: Path) -> None:
    if sys.platform == "darwin":
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            command = ["/usr/bin/tmutil", "addexclusion", str(folder)]
            subprocess.run(command, capture_output=True, timeout=5, check=False)


def prepare_private_folder(folder: Path) -> None:
    """For what tells of conversations."""
    is_new = not folder.exists()
    private_folder(folder)
    if is_new:
        keep_out_of_backups(folder)  # Or they would take gigabytes an hour, and outlive `forget`.
