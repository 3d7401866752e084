"""The int8 catalog and its rounding, against whole tensors that the safetensors library read."""

import mmap
import tracemalloc
from collections import Counter, defaultdict

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from deltafin.tiers.catalog import int8, payload
from deltafin.tiers.catalog.cutting import cut
from deltafin.tiers.catalog.derived import Converter, Origins
from deltafin.tiers.catalog.layouts import layout_for
from deltafin.tiers.catalog.safetensors import Stored
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.errors import ModelError
from support import k3_plan
from support.int8_reference import rounded_spine
from support.running import catalog_of


@pytest.fixture(params=["tiny_k3", "tiny_granite"])
def folder(request):
    return request.getfixturevalue(request.param)


def quantized(rows):
    codes, scales = np.empty(rows.shape, np.int8), np.empty(len(rows), np.float16)
    int8.quantize("w", rows, codes, scales)
    return codes, scales


def test_only_the_matrix_units_differ_and_they_halve(folder):
    original = catalog_of(folder)
    derived = int8.derive(original)
    origins = Origins(original, derived)
    shared = [unit for unit in range(len(derived)) if unit not in origins.converted]
    assert [origins.same_as(unit) for unit in shared] == original.of_kind(
        Kind.RESIDENT, Kind.LOOKUP, Kind.EXPERT
    ).tolist()
    for unit in shared:
        for describe in ("key", "pieces_of", "extents_of"):
            assert getattr(derived, describe)(unit) == getattr(original, describe)(
                origins.same_as(unit)
            )
    assert 0.5 < derived.bytes_of(Kind.MATRIX) / original.bytes_of(Kind.MATRIX) < 0.54
    assert len({derived.key(unit) for unit in range(len(derived))}) == len(derived)


def test_at_k3s_width_the_units_fill_slots_hardly_larger_than_the_originals():
    text = k3_plan.plan_config(k3_plan.REAL, num_hidden_layers=5, num_experts=16)
    shards, tensors = k3_plan.plan_shards(text), []
    for number, shard in enumerate(shards):
        offset = len(shard.preamble)
        for each in shard.tensors:
            tensors.append(Stored(each.name, each.dtype, each.shape, number, offset, each.nbytes))
            offset += each.nbytes
    layout = layout_for({"model_type": "kimi_k3", "text_config": text}, "k3")
    original = cut(layout, [shard.file for shard in shards], tensors, "k3")
    derived = int8.derive(original)
    size, units = payload.slot_size(derived), derived.of_kind(Kind.MATRIX)
    assert size < 1.01 * payload.slot_size(original)
    assert derived.sizes[units].mean() > 0.97 * size


def test_the_units_are_upstreams_files_and_read_each_original_unit_once(folder):
    original, reads = catalog_of(folder), Counter()
    derived = int8.derive(original)
    origins = Origins(original, derived)

    def read(unit, buffer):
        reads[unit] += 1
        extents = original.extents_of(unit)
        starts, _ = payload.laid_out(extents)
        for start, (file, offset, length) in zip(starts, extents, strict=True):
            with (folder / original.files[file]).open("rb") as shard:
                shard.seek(offset)
                shard.readinto(buffer[start : start + length])
        return starts

    slot = memoryview(mmap.mmap(-1, payload.slot_size(derived)))
    converter, files = Converter(origins, int8.fill, read), defaultdict(bytes)
    for unit in origins.converted:
        starts = converter.make(unit, slot)
        for start, (file, offset, length) in zip(starts, derived.extents_of(unit), strict=True):
            assert offset == len(files[derived.files[file]])
            files[derived.files[file]] += slot[start : start + length]
    assert files == rounded_spine(folder)
    assert reads == dict.fromkeys(original.of_kind(Kind.MATRIX).tolist(), 1)
    assert set().union(*map(origins.made_from, origins.converted)) == set(reads)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_each_weight_is_within_half_a_step_and_the_largest_takes_the_last_code(dtype):
    rng = np.random.default_rng(0)
    rows = (rng.standard_normal((700, 333)) * np.geomspace(0.01, 1000, 700)[:, None]).astype(dtype)
    before = rows.copy()
    codes, scales = quantized(rows)
    steps = scales.astype(float)[:, None]
    # The scale's own rounding, 2**-11 of it, is multiplied by the code.
    assert (np.abs(codes * steps - rows) <= steps * (0.5 + 128 / 2048)).all()
    assert (np.abs(codes).max(axis=1) == 127).all()
    assert_array_equal(rows, before)


@pytest.mark.parametrize("largest", [0, 1e-45, 3e-43, 1e-30, 3e-6, 1e-5, 1e-3])
def test_a_row_too_small_for_a_normal_scale_stays_within_4e_6(largest):
    rows = np.float32([[largest, -largest / 3, 0]])
    codes, scales = quantized(rows)
    assert np.abs(codes * scales.astype(float) - rows).max() <= 4e-6 + largest / 254


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, -8.4e6])
def test_a_weight_that_no_scale_can_hold_is_refused_by_name(value):
    quantized(np.float32([[1, 8.3e6]]))
    with pytest.raises(ModelError, match=r"^w holds .* --spine original"):
        quantized(np.float32([[1, 2], [1, value]]))


def test_rounding_takes_little_memory_beside_its_arguments():
    rows = np.full((2400, 7168), 0x3F80, np.uint16)
    codes, scales = np.empty(rows.shape, np.int8), np.empty(len(rows), np.float16)
    tracemalloc.start()
    int8.quantize("w", rows, codes, scales)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000
    assert (codes == 127).all()
