import contextlib
import errno
import mmap
import os
import re
import secrets
import sys
from pathlib import Path

import numpy as np
import pytest

from deltafin.tiers.errors import BudgetError
from deltafin.tiers.memory import huge_pages, shared_memory
from deltafin.tiers.system import machine

LARGE = 2 * huge_pages.SIZE + 16384


@pytest.fixture
def name():
    return f"/deltafin-test-{secrets.token_hex(4)}"


@pytest.mark.parametrize("size", [16384, LARGE])
def test_a_client_sees_the_daemons_writes_and_cannot_write(name, size):
    with contextlib.closing(shared_memory.Segment(name, size)) as segment:
        mapped = shared_memory.attach(segment.address, name, size)
        assert mapped == bytes(size)
        segment.view[:2] = segment.view[-2:] = b"hi"
        assert mapped[:2] == mapped[-2:] == b"hi"
        with pytest.raises(TypeError):
            mapped[0] = 0
    with pytest.raises(FileNotFoundError):
        shared_memory.attach(segment.address, name, size)


def mappings_of(name):
    """For each mapping in this process, its permissions and its bytes on large pages."""
    pattern = rf" (\S+) \S+ \S+ \d+ +/dev/shm{name}\b.*?ShmemPmdMapped: +(\d+)"
    found = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.DOTALL)
    return sorted((permissions, int(size) * 1024) for permissions, size in found)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has such pages.")
def test_both_sides_map_the_same_large_pages_until_their_last_view_is_dropped(name):
    with contextlib.closing(shared_memory.Segment(name, LARGE)) as segment:
        part = shared_memory.attach(segment.address, name, LARGE)[1:]
        assert part == segment.view[1:]
        (client, seen), (daemon, granted) = mappings_of(name)
        assert (client, daemon, seen) == ("r--s", "rw-s", granted)
    assert len(mappings_of(name)) == 1
    del part
    assert not mappings_of(name)
    if granted or grants_large_pages():
        assert granted in (huge_pages.SIZE, 2 * huge_pages.SIZE)  # Free memory may be in pieces.


def grants_large_pages():
    with mmap.mmap(-1, LARGE, mmap.MAP_PRIVATE) as private, contextlib.suppress(OSError):
        private.write(bytes(LARGE))
        private.madvise(25)
        return "[deny]" not in Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled").read_text()
    return False


@pytest.mark.parametrize("size", [4096, LARGE])
def test_a_private_buffer_is_empty_and_aligned_for_large_pages(size):
    buffer = huge_pages.private(size)
    assert buffer == bytes(size) and not buffer.readonly
    assert np.frombuffer(buffer, np.uint8).ctypes.data % huge_pages.SIZE == 0


def test_a_segment_works_where_large_pages_are_refused(name, monkeypatch):
    monkeypatch.setattr(huge_pages, "_MADV_COLLAPSE", 9999)
    with contextlib.closing(shared_memory.Segment(name, LARGE)) as segment:
        segment.view[-2:] = b"hi"
        assert shared_memory.attach(segment.address, name, LARGE) == bytes(LARGE - 2) + b"hi"


def test_full_shared_memory_falls_back_on_linux_and_is_a_sentence_elsewhere(name, monkeypatch):
    def full(name):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shared_memory, "_create", full)
    monkeypatch.delattr(os, "memfd_create", raising=False)  # As in conda's Python.
    if sys.platform != "linux":
        with pytest.raises(BudgetError, match="smaller --memory"):
            shared_memory.Segment(name, 16384)
        return
    with contextlib.closing(shared_memory.Segment(name, 16384)) as segment:
        segment.view[:2] = b"hi"
        assert shared_memory.attach(segment.address, name, 16384)[:2] == b"hi"
        assert os.stat(segment.address).st_mode & 0o077 == 0  # noqa: PTH116
        with pytest.raises(FileNotFoundError):
            shared_memory.attach(segment.address, "/deltafin-of-another-daemon", 16384)


@pytest.mark.linux
def test_what_a_small_dev_shm_gave_is_free_before_other_memory_is_taken(name, monkeypatch):
    allocate, tried, kept = os.posix_fallocate, [], []

    def refuse_first(descriptor, offset, size):
        if not tried:
            tried.append(os.dup(descriptor))
            raise OSError(errno.ENOSPC, "No space left on device")
        kept.append(os.fstat(tried[0]).st_blocks)
        allocate(descriptor, offset, size)

    monkeypatch.setattr(os, "posix_fallocate", refuse_first)
    with contextlib.closing(shared_memory.Segment(name, LARGE)) as segment:
        segment.view[-2:] = b"hi"
        assert shared_memory.attach(segment.address, name, LARGE) == bytes(LARGE - 2) + b"hi"
    os.close(tried[0])
    assert (kept, mappings_of(name)) == ([0], [])


VERSION_2 = {
    "membership": "0::/outer/inner\n",
    "outer/memory.max": "1000000000\n",
    "outer/memory.current": "700000000\n",
    "outer/memory.stat": "anon 1\ninactive_file 150000000\nactive_file 50000000\n",
    "outer/inner/memory.max": "max\n",
    "outer/inner/cpu.max": "50000 100000\n",
}
VERSION_1 = {
    "membership": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n",
    "memory/memory.limit_in_bytes": "1000000000\n",
    "memory/memory.usage_in_bytes": "700000000\n",
    "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200000000\n",
    "cpu/cpu.cfs_quota_us": "100000\n",
    "cpu/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize("files", [VERSION_2, VERSION_1], ids=["v2", "v1"])
def test_a_containers_limits_bound_memory_and_cores(tmp_path, files):
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    reading = machine.read_memory(tmp_path, tmp_path / "membership")
    assert (reading.total, reading.available) == (1_000_000_000, 500_000_000)
    assert machine.usable_cores(tmp_path, tmp_path / "membership") == 1
