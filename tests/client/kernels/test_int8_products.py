"""MLX's int8 product, which borrows a kernel made for unsigned codes, and the check at load."""

import mlx.core as mx
import numpy as np
import pytest

from deltafin.client.arrays import MappedSlot
from deltafin.client.kernels import _native
from deltafin.client.kernels.backend import Rows
from deltafin.client.kernels.choice import choose_backend
from deltafin.client.kernels.formats import Weight
from deltafin.client.kernels.mlx_backend import MlxBackend
from support.running import Notes


def product(x, codes, scales):
    backend = MlxBackend(mx.default_device(), "")
    rows = Rows(Weight("int8", codes, scales), MappedSlot(codes.view(np.uint8)))
    return np.array(backend.linear(mx.array(x), [rows], len(codes)))


@pytest.mark.parametrize("columns", [1, 45, 96, 192, 7168])
@pytest.mark.parametrize("rows", [1, 7])
def test_it_matches_float64_at_every_group_size_and_without_one(rows, columns):
    rng = np.random.default_rng(columns)
    codes = rng.integers(-128, 128, (37, columns), np.int8)
    scales = rng.uniform(1e-6, 1e-2, 37).astype(np.float16)
    x = rng.standard_normal((1, rows, columns), np.float32)
    expected = x @ (codes * scales.astype(float)[:, None]).T
    np.testing.assert_allclose(
        product(x, codes, scales), expected, rtol=0, atol=1e-5 * np.abs(expected).max()
    )


def test_a_wrong_int8_kernel_costs_the_back_end_only_where_it_would_be_used(monkeypatch):
    real, notes = _native.matmul, Notes()

    def off_for_int8(x, weight, out):
        real(x, weight, out)
        out *= 1.001 if weight.format == "int8" else 1

    monkeypatch.setattr(_native, "matmul", off_for_int8)
    assert choose_backend("native", notes, [("bf16",)]).backend.name == "native"
    assert choose_backend("native", notes, [("int8",)]).backend.name == "mlx"
    assert "its int8 product" in notes.warned[0]


def test_it_makes_no_float_copy_of_a_unit():
    codes, scales = np.ones((1024, 7168), np.int8), np.ones(1024, np.float16)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    assert (product(np.ones((1, 1, 7168), np.float32), codes, scales) == 7168).all()
    assert codes.nbytes <= mx.get_peak_memory() - before < 2.5 * codes.nbytes
