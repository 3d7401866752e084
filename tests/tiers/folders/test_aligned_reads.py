import mmap
import random

import pytest

from deltafin.tiers.catalog.payload import EXTENT_ALIGNMENT
from deltafin.tiers.folders.aligned_reads import ByteRange, align_read, follow, read_ranges
from deltafin.tiers.sizes import round_up
from deltafin.tiers.system.direct_io import ALIGNMENT

SIZE = 5 * ALIGNMENT + 123


@pytest.fixture
def files(tmp_path):
    contents = {tmp_path / name: random.Random(name).randbytes(SIZE) for name in "ab"}
    for path, data in contents.items():
        path.write_bytes(data)
    return contents


def test_any_spans_arrive_whole_and_aligned_in_any_slot_that_holds_them_packed(files):
    rng = random.Random(0)

    def span():
        offset = rng.randrange(SIZE) // rng.choice([1, 8]) * 8 % SIZE + rng.choice([0, 0, -1])
        offset = max(0, offset)
        return ByteRange(rng.choice(list(files)), offset, rng.randint(1, SIZE - offset))

    for _ in range(100):
        extents = [[span() for _ in range(rng.choice([1, 1, 2]))] for _ in range(rng.randint(1, 4))]
        wanted = [b"".join(files[p][at : at + n] for p, at, n in spans) for spans in extents]
        size = sum(round_up(len(data), EXTENT_ALIGNMENT) for data in wanted)
        size += rng.randrange(6) * ALIGNMENT
        plan = align_read(extents, size)
        for _ in range(2):  # A plan is used again.
            slot = memoryview(mmap.mmap(-1, size))
            starts = follow(plan, slot, lambda *_: None)
            assert [
                slot[at:][: len(data)] for at, data in zip(starts, wanted, strict=True)
            ] == wanted
            assert not any(start % 8 for start in starts)
            starts.clear()


def test_each_file_is_looked_at_once_its_spans_are_read_and_a_failure_names_it(files):
    (first, second), seen = files, []
    slot = memoryview(mmap.mmap(-1, 4 * ALIGNMENT))
    extents = [
        [ByteRange(first, 0, 8)],
        [ByteRange(first, ALIGNMENT, 8)],
        [ByteRange(second, SIZE - 4, 8)],
    ]
    with pytest.raises(OSError, match="ends too early") as failure:
        read_ranges(extents, slot, lambda path, _: seen.append((path, bytes(slot[ALIGNMENT:][:8]))))
    assert seen == [(first, files[first][ALIGNMENT:][:8])]
    assert failure.value.filename == str(second)
