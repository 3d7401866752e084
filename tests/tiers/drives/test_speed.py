"""The one measurement of a drive, on its weights or on a sample that it writes."""

import itertools
from types import SimpleNamespace

from deltafin.tiers.drives import speed


def test_a_sample_covers_each_byte_of_the_weights_once(tmp_path):
    (tmp_path / "L1").mkdir()
    for name, size in (("L1/a.unit", 5), ("b.safetensors", 2 * speed.BLOCK + 7), ("c.json", 9)):
        with (tmp_path / name).open("wb") as file:
            file.truncate(size)
    sample, block = speed.sample_of("drive", [tmp_path]), speed.BLOCK
    assert sorted((path.name, at, size) for path, at, size in sample.blocks) == [
        ("a.unit", 0, 5),
        ("b.safetensors", 0, block),
        ("b.safetensors", block, block),
        ("b.safetensors", 2 * block, 7),
    ]
    (tmp_path / "b.safetensors").unlink()
    assert speed.read_speed([sample], 0.05) > 0


def test_a_folder_without_weights_is_credited_with_the_bytes_that_were_read(tmp_path, monkeypatch):
    real, reads = speed.DirectFile.read_into, []

    def recording(file, target, offset, needed):
        real(file, target, offset, needed)
        reads.append((offset, len(target), list(tmp_path.iterdir())))

    # The clock stands until there have been two rounds, and then shows two seconds.
    clock = SimpleNamespace(perf_counter=lambda: 2 * (len(reads) >= 2 * speed.SCRATCH_BLOCKS))
    monkeypatch.setattr(speed, "time", clock)
    monkeypatch.setattr(speed.DirectFile, "read_into", recording)
    found = speed.measure(tmp_path / "not" / "made")
    offsets, sizes, names = zip(*reads, strict=True)
    assert found == sum(sizes) / 2
    assert set(offsets) == set(range(0, 64 << 20, speed.SCRATCH_BLOCK))
    assert not any(itertools.chain(names, tmp_path.iterdir()))
