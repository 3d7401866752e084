"""The native products against float64, and the promise that their bits never move."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from deltafin.client.kernels import _native as native
from deltafin.client.kernels.formats import rows_of
from deltafin.tiers.catalog.quantized import BITS, GROUP_SIZES
from support.native import (
    CODES,
    E4M3,
    FORMATS,
    PLAIN_FORMATS,
    as_stored,
    assert_close,
    assert_same_bits,
    blank,
    fit,
    make_weight,
    matmul,
    normal,
    pack_codes,
    packed,
    shifted,
    wide_bf16,
    with_arrays,
)


@pytest.mark.parametrize("kind", FORMATS)
def test_matmul_matches_float64_on_odd_shapes(variant, rng, kind):
    shapes = [(1, 1, 1), (2, 3, 31), (3, 67, 33), (4, 33, 1061), (7, 130, 2100), (140, 9, 70)]
    for n, m, k in [*shapes, (1, 5, 33792), (0, 4, 32), (2, 0, 32), (2, 3, 0), (9, 3, 0)]:
        weight, exact = make_weight(rng, kind, m, fit(kind, k))
        x = normal(rng, n, fit(kind, k))
        found, expected = matmul(x, weight), x @ exact.T
        assert (np.abs(found - expected) <= 3e-6 * np.sqrt(x**2 @ (exact**2).T)).all()
        # An affine group's one sum may cancel to nothing, and then says nothing of its size.
        if expected.size > 1 or kind in (*PLAIN_FORMATS, "mxfp4", "int8"):
            assert_close(found, expected)


def test_every_16_bit_weight_decodes_exactly(variant):
    bits = np.arange(65536, dtype=np.uint16)[:, None]
    one = np.ones((1, 1), np.float32)
    half = bits.view(np.float16)
    assert_array_equal(matmul(one, ("f16", half)).T, half.astype(np.float32))
    assert_array_equal(
        matmul(one, ("bf16", bits)).T, (bits.astype(np.uint32) << 16).view(np.float32)
    )


def test_every_mxfp4_code_decodes_exactly_under_every_finite_scale(variant):
    scales = np.arange(253, dtype=np.uint8)[:, None]
    codes = (np.arange(32) * 7 + np.arange(32) // 16 + scales) % 16
    data = (codes[:, ::2] | codes[:, 1::2] << 4).astype(np.uint8)
    decoded = matmul(np.eye(32, dtype=np.float32), ("mxfp4", data, scales))
    assert_array_equal(decoded.T, CODES[codes] * 2.0 ** (scales - 127.0))


@pytest.mark.parametrize("rows", [1, 33])
def test_every_fp8_code_decodes_exactly_in_every_place_and_nan_stays_nan(variant, rows):
    for place in range(33):
        codes, x = np.zeros((256, 33), np.uint8), np.zeros((rows, 33), "f")
        codes[:, place], x[:, place] = range(256), 1
        for found in matmul(x, ("fp8", codes, np.float32([[3]]))):
            assert_array_equal(found, 3 * E4M3)


def test_an_fp8_scale_may_be_any_exponent_whose_weights_are_far_from_overflow(variant):
    scales = np.arange(247, dtype=np.uint8)[:, None]
    found = matmul(np.ones((1, 1), "f"), ("fp8", np.full((247, 1), 0x3C, np.uint8), scales))
    assert_array_equal(found.T, 1.5 * 2.0 ** (scales - 127.0))


def test_every_nvfp4_code_decodes_exactly_under_every_scale(variant):
    scales = np.stack([np.arange(256), np.arange(256) ^ 0x80], 1).astype(np.uint8)
    codes = (np.arange(32) * 7 + np.arange(32) // 16 + np.arange(256)[:, None]) % 16
    weight = "nvfp4", pack_codes(codes, 4).view(np.uint8), scales
    decoded = matmul(np.eye(32, dtype="f"), weight)
    assert_array_equal(decoded.T, CODES[codes] * E4M3[scales].repeat(16, 1))


def test_every_int8_code_decodes_exactly_and_so_does_every_finite_scale(variant):
    codes = np.arange(-128, 128, dtype=np.int8)[None]
    assert_array_equal(matmul(np.eye(256, dtype="f"), ("int8", codes, np.float16([1]))).T, codes)
    scales = np.arange(0x7C00, dtype=np.uint16).view(np.float16)
    column = np.full((len(scales), 1), -127, np.int8)
    found = matmul(np.ones((1, 1), "f"), ("int8", column, scales))
    assert_array_equal(found[0], scales.astype("f") * -127)


@pytest.mark.parametrize("bits", BITS)
def test_every_affine_code_decodes_exactly_in_every_place_group_and_type_of_scale(
    variant, rng, bits
):
    for group, plain in itertools.product(GROUP_SIZES, PLAIN_FORMATS):
        codes = (np.arange(1 << bits)[:, None] + rng.integers(0, 256, 256)) % (1 << bits)
        steps, starts = (rng.integers(-99, 99, (len(codes), 256 // group)) / 8 for _ in range(2))
        levels = (as_stored(each.astype("f"), plain)[0] for each in (steps, starts))
        weight, x = ("affine", pack_codes(codes, bits), *levels), np.eye(256, dtype="f")
        expected = codes * steps.repeat(group, 1) + starts.repeat(group, 1)
        assert_array_equal(matmul(x, weight).T, expected)


@pytest.mark.parametrize("kind", ["bf16", "int8", "4/64/bf16"])
def test_a_bias_of_any_type_is_added_to_the_finished_product(variant, rng, kind):
    weight, _ = make_weight(rng, kind, 77, 64)
    for n, plain in itertools.product((1, 9), PLAIN_FORMATS):
        x, (bias, exact) = normal(rng, n, 64), as_stored(normal(rng, 77), plain)
        biased = matmul(x, weight._replace(bias=bias))
        assert_same_bits(biased, matmul(x, weight) + exact.astype("f"))


@pytest.mark.parametrize("kind", FORMATS)
def test_matmul_bits_ignore_rows_threads_cuts_and_alignment(variant, rng, kind):
    weight, _ = make_weight(rng, kind, 103, fit(kind, 2093))
    x = normal(rng, 71, fit(kind, 2093))
    whole = matmul(x, weight)
    for n in range(1, 15):
        assert_same_bits(matmul(x[n : 2 * n], weight), whole[n : 2 * n])
    for threads in (1, 2, 5):
        native.set_threads(threads)
        assert_same_bits(matmul(x, weight), whole)
    for n in (1, 3, 9):
        out = blank(n, 103)
        ends = (0, 1, 16, 48, 103) if kind.startswith("fp8/16") else (0, 1, 38, 103)
        for cut in itertools.starmap(slice, itertools.pairwise(ends)):
            if kind == "packed":  # A side list serves all rows.
                part = weight._replace(data=weight.data[cut], scales=weight.scales[cut])
            else:
                part = rows_of(weight, cut.start, cut.stop)
            part = with_arrays(part, lambda a: shifted(a, 8))
            native.matmul(shifted(x[:n], 4), part, out[:, cut])
        assert_same_bits(out, whole[:n])


@pytest.mark.parametrize("columns", [1, 31, 64, 1024, 2093])
def test_packed_weights_give_the_bits_of_bf16(variant, rng, columns):
    bits, _ = wide_bf16(rng, 39, columns)
    bits[5], bits[6, ::3], bits[7, -1] = 0, 0x0001, 0x7F80
    for n in (1, 2, 3, 4, 5, 70):
        x = normal(rng, n, columns)
        assert_same_bits(matmul(x, packed(bits)), matmul(x, ("bf16", bits)))


def test_matmul_follows_row_strides_and_writes_only_its_own_columns(variant, rng):
    weight, exact = make_weight(rng, "bf16", 7, 45)
    x, wide = normal(rng, 12, 60)[::-2, 5:50], blank(6, 20)
    native.matmul(x, weight, wide[:, 3:10])
    assert_close(wide[:, 3:10], x @ exact.T)
    assert np.isnan(wide[:, :3]).all() and np.isnan(wide[:, 10:]).all()


def test_matmul_is_right_when_its_rows_outgrow_the_scratch(rng):
    weight, exact = make_weight(rng, "bf16", 5, 9000)
    x = normal(rng, 300, 9000)
    assert_close(matmul(x, weight), x @ exact.T)


@pytest.mark.parametrize("kind", PLAIN_FORMATS)
@pytest.mark.parametrize(("n", "heads"), [(1, 131), (8, 3), (0, 2)])
def test_matmul_heads_equals_a_matmul_for_each_head(variant, rng, kind, n, heads):
    data = make_weight(rng, kind, heads * 37, 50)[0].data.reshape(heads, 37, 50)
    x, out = normal(rng, n, heads, 70)[..., 20:], blank(heads, n, 40).transpose(1, 0, 2)[..., :37]
    native.matmul_heads(x, (kind, data), out)
    for head in range(heads):
        assert_same_bits(out[:, head], matmul(x[:, head], (kind, data[head])))
