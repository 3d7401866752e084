"""The native readers, on real files."""

import mmap
import os
import random
import select

import pytest
import xxhash

from deltafin.tiers.folders.aligned_reads import align_read
from deltafin.tiers.sizes import round_up
from deltafin.tiers.system.direct_io import ALIGNMENT
from deltafin.tiers.system.direct_reads import ANY_TIME, ASIDE, known_file, new_readers
from support.running import wait_until

SIZE = 5 * ALIGNMENT + 123


@pytest.fixture
def readers():
    bell, clapper = os.pipe()
    os.set_blocking(clapper, False)
    readers = new_readers(clapper)
    yield readers, bell
    readers.resize(0)
    os.close(bell), os.close(clapper)


def new_file(path):
    path.write_bytes(data := random.Random(path.name).randbytes(SIZE))
    return known_file(path, SIZE, path.stat().st_mtime_ns), data


def new_slot(size=2 * ALIGNMENT):
    return memoryview(mmap.mmap(-1, size))


def submit(readers, tag, file, urgency=0, offset=0):
    return readers.submit(tag, urgency, new_slot(), [(file, offset, 8, 0, 0)], [0], [8])


def results(readers, count):
    found = []
    readers.wake()
    wait_until(lambda: found.extend(readers.take()) or len(found) >= count)
    return found


def test_any_ranges_arrive_whole_with_the_checksum_that_xxhash_gives(readers, tmp_path):
    (readers, bell), rng, wanted = readers, random.Random(0), []
    files = dict(new_file(tmp_path / name) for name in "ab")

    def span():
        offset = rng.randrange(SIZE) // rng.choice([1, 8, 8]) * 8 % SIZE
        return (
            rng.choice(list(files)),
            offset,
            rng.randint(1, rng.choice([9, SIZE]) % (SIZE - offset) + 1),
        )

    readers.resize(3)
    for number in range(200):
        extents = [[span() for _ in range(rng.choice([1, 1, 2]))] for _ in range(rng.randint(1, 3))]
        parts = [b"".join(files[f][at : at + n] for f, at, n in spans) for spans in extents]
        slot = new_slot(sum(round_up(len(p), 64) for p in parts) + rng.randrange(6) * ALIGNMENT)
        starts, moves = align_read(extents, len(slot))
        readers.submit(number, rng.randrange(4), slot, moves, starts, [*map(len, parts)])
        wanted.append((slot, starts, parts))
    found = dict(results(readers, 200))
    for number, (slot, starts, parts) in enumerate(wanted):
        assert [slot[at:][: len(part)] for at, part in zip(starts, parts, strict=True)] == parts
        assert found[number] == xxhash.xxh3_64_intdigest(b"".join(parts))
    assert select.select([bell], [], [], 30)[0]


def test_a_file_that_is_absent_short_or_changed_gives_no_checksum(readers, tmp_path):
    (readers, _), ((path, size, time), data) = readers, new_file(tmp_path / "a")
    readers.resize(1)
    submit(readers, "good", (path, size, ANY_TIME))
    submit(readers, "absent", (path + b"x", size, time))
    submit(readers, "size", (path, size + 1, time))
    submit(readers, "time", (path, size, time + 1))
    submit(readers, "end", (path, size, time), offset=size - 4)
    expected = dict.fromkeys(["absent", "size", "time", "end"])
    assert dict(results(readers, 5)) == expected | {"good": xxhash.xxh3_64_intdigest(data[:8])}


def test_the_most_urgent_goes_first_and_a_cancelled_read_never_runs(readers, tmp_path):
    (readers, _), (file, _) = readers, new_file(tmp_path / "a")
    reads = [submit(readers, n, file, urgency) for n, urgency in enumerate([3, 2, 1, 2, 3, 0])]
    readers.hurry(reads[4], 1)
    readers.hurry(reads[2], 3)
    assert readers.cancel(reads[1]) and not readers.cancel(reads[1])
    readers.resize(1)
    assert [tag for tag, _ in results(readers, 5)] == [5, 2, 4, 3, 0]
    assert not readers.cancel(reads[0]) and not readers.abandon(reads[0])


def test_no_slot_stays_borrowed_after_a_read_or_a_refusal(readers, tmp_path):
    (readers, _), (file, _), memory = readers, new_file(tmp_path / "a"), mmap.mmap(-1, ALIGNMENT)
    outside = [(0, 8, ALIGNMENT, 0), (0, 8, ASIDE, ALIGNMENT - 7), (-1, 8, 0, 0), (0, -8, 0, 0)]
    for move in [*outside, (ALIGNMENT - 4, 8, 0, 0)]:
        with pytest.raises(ValueError, match="within its slot"):
            readers.submit(None, 0, memory, [(file, *move)], [0], [8])
    with pytest.raises(ValueError, match="within its slot"):
        readers.submit(None, 0, memory, [], [1], [ALIGNMENT])
    with pytest.raises(TypeError):
        readers.submit(None, 4, memory, [], [], [])
    readers.cancel(readers.submit(None, 0, memory, [], [], []))
    readers.submit(None, 0, memory, [(file, 0, 8, 0, 0)], [0], [8])
    readers.resize(1)
    results(readers, 1)
    memory.close()
