"""How much memory and how many cores this process may use, container limits included."""

import contextlib
import ctypes
import math
import mmap
import os
import resource
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
FILE_CACHE_SHARE = 10 / 27
"""Of the memory that is neither wired nor compressed: xnu's `vm_page_filecache_min`."""
_QOS_CLASS_USER_INITIATED = 0x19


@dataclass(frozen=True)
class MemoryReading:
    total: int
    available: int
    compressed: int = 0
    """macOS compresses memory under pressure, long before any swap shows."""
    file_floor: int | None = None
    """On macOS, the part of `available` that is file cache which the system would rather keep.

    To give it out, the system compresses programs' memory first.
    """


def read_memory(root: Path = CGROUPS, membership: Path = MEMBERSHIP) -> MemoryReading:
    system = psutil.virtual_memory()
    total, available, floor = system.total, system.available, None
    if files := _sysctl("vm.page_pageable_external_count"):
        # On macOS psutil counts all inactive pages as free, the daemon's own cold cache included.
        pages = files + _sysctl("vm.page_free_count")
        available = min(available, (pages + _sysctl("vm.page_purgeable_count")) * mmap.PAGESIZE)
        pageable = pages + _sysctl("vm.page_pageable_internal_count")
        floor = min(files, int(pageable * FILE_CACHE_SHARE)) * mmap.PAGESIZE
    for group in _groups(root, membership, "memory"):
        limit = min(
            _number(group / name) or total
            for name in ("memory.max", "memory.high", "memory.limit_in_bytes")
        )
        if limit < system.total:
            used = _number(group / "memory.current") or _number(group / "memory.usage_in_bytes")
            total = min(total, limit)
            available = min(available, limit - (used or 0) + _reclaimable(group))
    compressed = _sysctl("vm.compressor_bytes_used")
    return MemoryReading(total, max(0, min(available, total)), compressed, floor)


def usable_cores(root: Path = CGROUPS, membership: Path = MEMBERSHIP) -> int:
    """Physical cores, and on Apple silicon the fast ones: a slow one holds up every step."""
    cores = _sysctl("hw.perflevel0.physicalcpu") or psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for group in _groups(root, membership, "cpu"):
        quota = _number(group / "cpu.max") or _number(group / "cpu.cfs_quota_us")
        period = _number(group / "cpu.max", 1) or _number(group / "cpu.cfs_period_us")
        if quota and period:
            cores = min(cores, math.ceil(quota / period))
    return cores


def raise_file_limit() -> None:
    """Each mapped segment holds a descriptor, and macOS allows only 256 by default."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 4096 if hard == resource.RLIM_INFINITY else min(4096, hard)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def raise_thread_priority() -> None:
    """For a reader. macOS may otherwise throttle its reads, and run it on a slow core."""
    if sys.platform == "darwin":
        # The class brings the top I/O tier. `setiopolicy_np` would add nothing, and strip it.
        ctypes.CDLL(None).pthread_set_qos_class_self_np(_QOS_CLASS_USER_INITIATED, 0)


def _groups(root: Path, membership: Path, controller: str) -> Iterator[Path]:
    """This process's control groups and those above them, in either version's tree."""
    for line in _text(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top = root / controller if controllers else root
            relative = Path(path.lstrip("/"))
            yield from (top / group for group in (relative, *relative.parents))


def _reclaimable(group: Path) -> int:
    """A group's usage includes page cache, which the kernel gives up on demand."""
    words = _text(group / "memory.stat").split()
    stats = dict(zip(words[::2], words[1::2], strict=False))
    names = ("inactive_file", "active_file")
    return sum(int(stats.get(f"total_{name}", stats.get(name, 0))) for name in names)


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""


def _number(path: Path, word: int = 0) -> int | None:
    words = _text(path).split()[word : word + 1]
    return int(words[0]) if words and words[0].isdecimal() else None


def _sysctl(name: str) -> int:
    """A macOS counter, or 0 where there is none."""
    value = ctypes.c_uint64(0)  # Zeroed and little-endian, so a 32-bit counter fits too.
    if sys.platform == "darwin":
        size = ctypes.c_size_t(ctypes.sizeof(value))
        ctypes.CDLL(None).sysctlbyname(
            name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
        )
    return value.value
