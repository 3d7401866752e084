"""Both back ends route to the same experts and residuals, with the weights that float64 gives."""

import mlx.core as mx
import numpy as np
import pytest

from deltafin.client.kernels.mlx_backend import MlxBackend
from deltafin.client.kernels.native_backend import NativeBackend
from support.native import assert_close, normal, sigmoid


@pytest.fixture(params=["native", "mlx"])
def backend(request):
    return NativeBackend(2) if request.param == "native" else MlxBackend(mx.Device(mx.cpu), "")


@pytest.mark.parametrize("renormalizes", [True, False])
@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (7, 7), (33, 1), (131, 9)])
def test_the_best_come_first_and_a_tie_goes_to_the_lower_id(backend, renormalizes, experts, top_k):
    logits = np.random.default_rng(0).integers(-9, 9, (70, experts)).astype(np.float32) / 2
    ids, weights = backend.choose(logits, None, top_k, renormalizes)
    for row, chosen, given in zip(logits.astype(float), ids, weights, strict=True):
        assert chosen.tolist() == sorted(range(experts), key=lambda n: -row[n])[:top_k]
        total = np.exp(row[chosen] if renormalizes else row).sum()
        np.testing.assert_allclose(given, np.exp(row[chosen]) / total, rtol=2e-6)
    for row, chosen in zip(logits, ids, strict=True):
        assert backend.choose(row[None], None, top_k, renormalizes)[0].tolist() == [chosen.tolist()]


@pytest.mark.parametrize("renormalizes", [True, False])
def test_a_bias_ranks_the_sigmoids_and_is_no_part_of_their_weights(backend, renormalizes):
    random = np.random.default_rng(0)
    logits = random.integers(-6, 6, (40, 131)).astype(np.float32)
    logits[0] = -200, *logits[0, 1:]
    bias = random.integers(0, 3, 131).astype(np.float32) / 3
    ids, weights = backend.choose(logits, bias, 9, renormalizes)
    for scores, chosen, given in zip(sigmoid(logits.astype(float)), ids, weights, strict=True):
        assert chosen.tolist() == sorted(range(131), key=lambda n: -scores[n] - bias[n])[:9]
        total = scores[chosen].sum() if renormalizes else 1
        np.testing.assert_allclose(given, scores[chosen] / total, rtol=2e-6)


@pytest.mark.parametrize(("blocks", "rows", "width"), [(1, 1, 1), (8, 1, 256), (3, 70, 37)])
def test_residuals_are_mixed_by_the_softmax_of_their_scores(backend, blocks, rows, width):
    random = np.random.default_rng(0)
    vectors, scorer = normal(random, blocks + 1, rows, width), normal(random, width)
    exact = vectors.astype(float)
    scores = np.exp(exact @ scorer / np.sqrt((exact**2).mean(axis=-1) + 1e-5))
    expected = np.einsum("br,brw->rw", scores / scores.sum(axis=0), exact)
    mix = backend.residual_mix(mx.array(scorer), 1e-5)
    assert_close(np.array(mix(mx.array(vectors[:-1]), mx.array(vectors[-1:])))[0], expected, 1e-5)


def test_nan_comes_last_and_still_names_distinct_experts(backend):
    logits = np.array([[np.nan, 1, np.nan, 2], [np.nan] * 4], np.float32)
    ids, weights = backend.choose(logits, None, 3, True)
    assert ids.tolist() == [[3, 1, 0], [0, 1, 2]]
    assert np.isnan(weights).all()
    assert [
        backend.choose(row[None], None, 3, True)[0][0].tolist() for row in logits
    ] == ids.tolist()
