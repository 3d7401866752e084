"""Both back ends choose the same experts, with the weights that float64 gives."""

import mlx.core as mx
import numpy as np
import pytest

from deltafin.client.kernels.mlx_backend import MlxBackend
from deltafin.client.kernels.native_backend import NativeBackend


@pytest.fixture(params=["native", "mlx"])
def backend(request):
    return NativeBackend(2) if request.param == "native" else MlxBackend(mx.Device(mx.cpu), "")


@pytest.mark.parametrize("renormalizes", [True, False])
@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (7, 7), (33, 1), (131, 9)])
def test_the_best_come_first_and_a_tie_goes_to_the_lower_id(backend, renormalizes, experts, top_k):
    logits = np.random.default_rng(0).integers(-9, 9, (70, experts)).astype(np.float32) / 2
    ids, weights = backend.softmax_top(logits, top_k, renormalizes)
    for row, chosen, given in zip(logits.astype(float), ids, weights, strict=True):
        assert chosen.tolist() == sorted(range(experts), key=lambda n: -row[n])[:top_k]
        total = np.exp(row[chosen] if renormalizes else row).sum()
        np.testing.assert_allclose(given, np.exp(row[chosen]) / total, rtol=2e-6)


def test_nan_comes_last_and_still_names_distinct_experts(backend):
    logits = np.array([[np.nan, 1, np.nan, 2], [np.nan] * 4], np.float32)
    ids, weights = backend.softmax_top(logits, 3, True)
    assert ids.tolist() == [[3, 1, 0], [0, 1, 2]]
    assert np.isnan(weights).all()
