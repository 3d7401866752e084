"""MLX's int8 product, which borrows a kernel made for unsigned codes, and the check at load."""

import mlx.core as mx
import numpy as np
import pytest

from deltafin.client.kernels import _native
from deltafin.client.kernels.choice import choose_backend
from deltafin.client.kernels.formats import Weight
from deltafin.client.kernels.mlx_backend import MlxBackend
from support.native import linear
from support.running import Notes


def product(x, codes, scales):
    backend = MlxBackend(mx.default_device(), "")
    return np.array(linear(backend, mx.array(x), Weight("int8", codes, scales)))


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
    real, notes = _native.Stored, Notes()

    def scales_misplaced(weight, columns, places):
        data, scales, *others = places
        moved = (0, scales[1] - 2) if weight.format == "int8" else scales
        return real(weight, columns, [data, moved, *others])

    monkeypatch.setattr(_native, "Stored", scales_misplaced)
    assert choose_backend("native", notes, [("bf16",)]).backend.name == "native"
    assert choose_backend("native", notes, [("int8",)]).backend.name == "mlx"
    assert "its int8 product" in notes.warned[0]


def test_it_makes_no_float_copy_of_a_unit():
    codes, scales = np.ones((1024, 7168), np.int8), np.ones(1024, np.float16)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    assert (product(np.ones((1, 1, 7168), np.float32), codes, scales) == 7168).all()
    assert codes.nbytes <= mx.get_peak_memory() - before < 2.5 * codes.nbytes
