"""The GPU's product: on a GPU where there is one, and else its Metal text compiled as C."""

import functools
import itertools

import mlx.core as mx
import numpy as np
import pytest

from deltafin.client.arrays import MappedSlot
from deltafin.client.kernels import gpu_product
from deltafin.client.kernels.backend import Rows
from deltafin.client.kernels.formats import Weight
from deltafin.client.kernels.gpu_product import MOST_ROWS, GpuProduct
from deltafin.client.kernels.mlx_backend import MlxBackend
from support.gpus import metal_kernel_in_c


@pytest.fixture(autouse=True)
def device(monkeypatch):
    if mx.default_device() != mx.gpu:
        monkeypatch.setattr(mx.metal, "is_available", lambda: True)
        monkeypatch.setattr(mx.fast, "metal_kernel", metal_kernel_in_c)


def operands(batch, rows, outs, columns, dtype=mx.bfloat16):
    random = np.random.default_rng(columns)
    x = random.standard_normal((*batch, rows, columns), np.float32)
    w = random.uniform(-127, 127, (*batch, outs, columns)).astype(np.float32)
    return mx.array(x), mx.array(w).astype(dtype)


def test_it_matches_float64_on_odd_shapes():
    product = GpuProduct(pytest.fail)  # One for all types, whose kernels must not be mixed up.
    shapes = [
        ((), 1, 1, 1),
        ((), 1, 19, 7168),
        ((), 2, 3, 4),
        ((), 5, 17, 45),
        ((), MOST_ROWS, 33, 132),
        ((3,), 1, 5, 130),
        ((3,), 6, 16, 128),
    ]
    formats = {"bf16": mx.bfloat16, "f16": mx.float16, "int8": mx.int8}
    for (format, dtype), shape in itertools.product(formats.items(), shapes):
        x, w = operands(*shape, dtype)
        expected = np.array(x).astype(float) @ np.array(w.astype(mx.float32)).swapaxes(-1, -2)
        got = np.array(product(x, w, format))
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-6 * np.abs(expected).max())


@pytest.mark.parametrize("columns", [45, 1024])
def test_a_row_has_the_same_bits_alone_or_among_others(columns):
    product = functools.partial(GpuProduct(pytest.fail), format="bf16")
    x, w = operands((), 7, 21, columns)
    alone = [np.array(product(x[row : row + 1], w))[0] for row in range(7)]
    np.testing.assert_array_equal(product(x, w), alone)


def test_many_rows_broadcasts_and_other_activations_are_left_to_mlx():
    product = functools.partial(GpuProduct(pytest.fail), format="bf16")
    x, w = operands((2,), MOST_ROWS + 1, 4, 8)
    assert product(x, w) is product(x[:, :2], w[0]) is product(x[0, :2], w) is None
    assert product(x[:, :2].astype(mx.float16), w) is None
    assert product(x[:, :2], w.astype(mx.float32), format="f32") is None


@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [("LANES * STEP", "2 * LANES * STEP", "it is off by"), ("fma(", "fma((", "it failed with")],
    ids=["wrong", "does not compile"],
)
def test_a_faulty_kernel_is_announced_once_and_mlx_takes_over(monkeypatch, right, wrong, fault):
    monkeypatch.setattr(gpu_product, "BODY", gpu_product.BODY.replace(right, wrong))
    warned, (x, w) = [], operands((), 3, 8, 512, mx.float16)
    backend = MlxBackend(mx.default_device(), "", product=GpuProduct(warned.append))
    data = np.array(w)
    for rows in (x, x[:1]):
        got = backend.linear(rows, [Rows(Weight("f16", data), MappedSlot(data))], 8)
        np.testing.assert_array_equal(got, rows @ w.T)
    assert len(warned) == 1 and fault in warned[0]


@pytest.mark.parametrize("columns", [32, 64, 128])
def test_a_row_of_one_group_is_split_and_keeps_its_value(monkeypatch, columns):
    """K3's `f_b_proj` is 128 wide."""
    (x, w), real, groups = operands((), 3, 8, columns, mx.float32), mx.quantized_matmul, []
    packed, codes, ones = (
        mx.quantize(w, columns, 4),
        np.array(w).astype(np.int8),
        np.ones(8, np.float16),
    )

    def noting(*arrays, group_size, bits):
        groups.append(group_size)
        assert all(np.asarray(array).flags.c_contiguous for array in arrays)
        return real(*arrays, group_size=group_size, bits=bits)

    monkeypatch.setattr(mx, "quantized_matmul", noting)
    for weight, values in (
        (Weight("affine", *map(np.array, packed)), np.array(mx.dequantize(*packed, columns, 4))),
        (Weight("int8", codes, ones), codes),
    ):
        got = MlxBackend(mx.default_device(), "").linear(x, [Rows(weight, MappedSlot(codes))], 8)
        expected = np.array(x).astype(float) @ values.T
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
    assert groups == [max(32, columns // 2)] * 2
