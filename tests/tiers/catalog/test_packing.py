"""Packing changes no bit, and what is damaged is refused."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deltafin.tiers.catalog import packed_rows, payload
from deltafin.tiers.catalog.cutting import Tables
from deltafin.tiers.catalog.packed_rows import blank_rows, pack_rows, unpack_rows
from deltafin.tiers.catalog.packing import Packing
from deltafin.tiers.catalog.safetensors import Stored
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.drives.unit_files import UnitFiles
from deltafin.tiers.errors import StoreError
from support.native import as_stored, normal, wide_bf16
from support.running import catalog_of

ODD = [0, 0x8000, 1, 0x807F, 0x0080, 0x7F7F, 0x7F80, 0xFF80, 0x7FC0, 0xFFFF]
"""Zeros, subnormals, the least and the largest normal, infinities and NaNs."""


@pytest.fixture(params=["compiled", "numpy"], scope="module")
def unpack(request):
    def unpack(*arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(packed_rows, "can_pack", lambda: request.param == "compiled")
            return unpack_rows(*arguments)

    return unpack


def packed(bits):
    rows = blank_rows(*bits.shape, bits.size)
    return rows._replace(side=rows.side[: pack_rows(bits, rows)])


@pytest.mark.parametrize("columns", [1, 32, 256, 1 << 16])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_every_bit_pattern_comes_back(unpack, columns, is_shuffled):
    bits = np.arange(1 << 16, dtype=np.uint16)
    bits = (np.random.default_rng(0).permutation(bits) if is_shuffled else bits).reshape(
        -1, columns
    )
    np.testing.assert_array_equal(unpack(packed(bits), columns), bits)


@given(st.integers(1, 9), st.integers(1, 200), st.floats(0, 1), st.integers(0, 30), st.integers(0))
def test_any_matrix_comes_back(unpack, rows, columns, odd, decades, seed):
    rng = np.random.default_rng(seed)
    scales = (10 ** rng.uniform(-decades, decades, (rows, columns))).astype(np.float32)
    bits, _ = as_stored(normal(rng, rows, columns) * scales, "bf16")
    bits = np.where(rng.random(bits.shape) < odd**3, rng.choice(ODD, bits.shape), bits).astype("u2")
    np.testing.assert_array_equal(unpack(packed(bits), columns), bits)


def test_the_layout_is_the_documented_one():
    highs = np.array([0x38 + n % 8 + 0x80 * (n == 9) for n in range(33)])
    highs[20] = 0x01
    groups, index, side = packed((highs << 8 | np.arange(33)).astype(np.uint16)[None])
    assert groups[0, :32].tolist() == [*range(8), *range(16, 24), *range(8, 16), *range(24, 32)]
    assert groups[0, 32:36].tolist() == [0x00, 0x91, 0x22, 0x33]
    assert groups[0, 48:].tolist() == [32] + [0] * 47
    assert (index.tolist(), side.tolist()) == ([[0, 1 << 8 | 0x38]], [20 << 8 | 0x01])


def test_an_outlier_is_a_miss_and_does_not_make_its_whole_row_one():
    bits, _ = as_stored(normal(np.random.default_rng(0), 1, 4096), "bf16")
    bits[0, 7] = 0x7F80
    assert len(packed(bits).side) < 5


def test_a_full_side_list_is_not_overrun():
    bits, _ = wide_bf16(np.random.default_rng(0), 8, 512)
    needed, rows = len(packed(bits).side), blank_rows(8, 512, 4096)
    assert pack_rows(bits, rows._replace(side=rows.side[: needed - 1])) is None
    assert not rows.side[needed - 1 :].any()
    assert pack_rows(bits, rows._replace(side=rows.side[:needed])) == needed


@pytest.mark.parametrize(
    ("array", "place", "value"),
    [
        ("row_index", (3, 0), 2**32 - 1),
        ("row_index", (7, 1), 2**32 - 256),
        ("row_index", (0, 1), 121),
        ("side", -1, 512 << 8),
        ("side", 1, 0),
    ],
    ids=["start", "count", "base", "column", "order"],
)
def test_a_damaged_side_list_is_refused(unpack, array, place, value):
    rows = packed(wide_bf16(np.random.default_rng(0), 8, 512)[0])
    getattr(rows, array)[place] = value
    with pytest.raises(StoreError, match="damaged side list"):
        unpack(rows, 512)


def test_a_packer_that_fails_its_check_is_not_used(monkeypatch, caplog):
    monkeypatch.setattr(packed_rows._packing, "pack", lambda *arguments: 0)
    assert not packed_rows.can_pack.__wrapped__() and "fails its check" in caplog.text


@pytest.mark.parametrize("model", ["tiny_granite", "tiny_k3"])
def test_every_unit_comes_back_and_always_packs_to_the_same_bytes(request, model):
    folder = request.getfixturevalue(model)
    catalog = catalog_of(folder)
    packing, files = Packing(catalog), [(folder / file).read_bytes() for file in catalog.files]
    assert (packing.sizes[catalog.of_kind(Kind.MATRIX, Kind.LOOKUP)] > 0).mean() > 0.9
    assert packing.sizes[catalog.of_kind(Kind.EXPERT)].all() == (model == "tiny_granite")
    for unit in np.flatnonzero(packing.sizes).tolist():
        extents = catalog.extents_of(unit)
        plain, one, other, back = (
            memoryview(bytearray(packing.plain_rooms[unit])) for _ in range(4)
        )
        starts, size = payload.laid_out(extents)[0], packing.sizes[unit]
        for start, (file, offset, length) in zip(starts, extents, strict=True):
            plain[start : start + length] = files[file][offset : offset + length]
        other[:] = b"\xff" * len(other)
        assert packing.pack(unit, plain, starts, one) and packing.pack(unit, plain, starts, other)
        assert one[:size] == other[:size] and not any(one[size:])
        assert (packing.unpack(unit, one[:size], back), back) == (starts, plain)


def test_a_packed_file_never_has_the_size_of_the_plain_one():
    tables, shapes = Tables(), list(itertools.product(range(1, 20), range(32, 600, 4)))
    for number, (rows, columns) in enumerate(shapes):
        matrix = Stored(f"m{number}", "BF16", (rows, columns), 0, 0, 2 * rows * columns)
        tables.add_all(Kind.MATRIX, 0, [[(matrix, 0, rows)]])
    files = UnitFiles("model", tables.catalog(["file"]))
    units = np.flatnonzero(files.packing.sizes).tolist()
    assert len(units) > len(shapes) / 2
    for unit in units:
        assert files.form(unit, True).file_size < files.form(unit, False).file_size
