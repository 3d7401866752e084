"""Both back ends choose the same experts, with the weights that float64 gives."""

import numpy as np
import pytest

from deltafin.client.blocks.softmax_top import softmax_top


@pytest.mark.parametrize("backend", ["native", "mlx"])
@pytest.mark.parametrize("renormalizes", [True, False])
@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (7, 7), (33, 1), (131, 9)])
def test_the_best_come_first_and_a_tie_goes_to_the_lower_id(backend, renormalizes, experts, top_k):
    logits = np.random.default_rng(0).integers(-9, 9, (70, experts)).astype(np.float32) / 2
    ids, weights = softmax_top(top_k, renormalizes, backend)(logits)
    for row, chosen, given in zip(logits.astype(float), ids, weights, strict=True):
        assert chosen.tolist() == sorted(range(experts), key=lambda n: -row[n])[:top_k]
        total = np.exp(row[chosen] if renormalizes else row).sum()
        np.testing.assert_allclose(given, np.exp(row[chosen]) / total, rtol=2e-6)


@pytest.mark.parametrize("backend", ["native", "mlx"])
def test_nan_comes_last_and_still_names_distinct_experts(backend):
    logits = np.array([[np.nan, 1, np.nan, 2], [np.nan] * 4], np.float32)
    ids, weights = softmax_top(3, True, backend)(logits)
    assert ids.tolist() == [[3, 1, 0], [0, 1, 2]]
    assert np.isnan(weights).all()
