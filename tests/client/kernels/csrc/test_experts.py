"""The native activations, experts and their sum against float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from deltafin.client.kernels import _native as native
from support.native import (
    as_stored,
    assert_close,
    assert_same_bits,
    blank,
    experts,
    make_weight,
    normal,
    sigmoid,
    with_arrays,
)


def reference_glu(gate, up, beta, linear_beta, limit=0, alpha=0):
    if limit:
        gate = np.minimum(gate, limit)
        return gate * sigmoid(alpha * gate) * (up.clip(-limit, limit) + 1)
    if beta == 0:
        return gate * sigmoid(gate) * up
    linear = linear_beta * np.tanh(up / linear_beta) if linear_beta else up
    return beta * np.tanh(gate / beta) * sigmoid(gate) * linear


@pytest.mark.parametrize("betas", [(0, 0), (0, 25), (4, 25), (4, 0)])
def test_glu_is_accurate_near_zero_and_safe_for_huge_inputs(variant, rng, betas):
    sizes = np.concatenate([np.geomspace(1e-12, 80, 3001), [0, 200, 1e10, 3e38]])
    gate = np.concatenate([sizes, -sizes]).astype(np.float32)
    up = rng.permutation(gate) if betas == (4, 25) else rng.uniform(-1, 1, gate.size).astype("f")
    out = blank(gate.size)
    native.glu(gate, up, out, *betas)
    expected = reference_glu(gate.astype(float), up.astype(float), *betas)
    assert_allclose(out, expected, rtol=1e-6, atol=1e-37)


def test_the_clamped_glu_bounds_the_gate_above_and_up_on_both_sides(variant, rng):
    gate, up = 6 * normal(rng, 2, 1003)
    gate[:2], up[2:4] = (3e38, -3e38), (3e38, -3e38)
    out = blank(1003)
    native.glu(gate, up, out, 0, 0, 7, 1.702)
    assert_close(out, reference_glu(gate.astype(float), up.astype(float), 0, 0, 7, 1.702), 3e-7)


@pytest.mark.parametrize("activation", [(4, 25), (0, 0, 7, 1.702)])
def test_glu_passes_on_a_nan(variant, activation):
    out = np.zeros(2, np.float32)
    native.glu(np.float32([np.nan, 1]), np.float32([1, np.nan]), out, *activation)
    assert np.isnan(out).all()


def make_works(rng, kinds, counts, places, k, hidden, d):
    works, exact = [], []
    for positions in np.split(rng.permutation(places), np.cumsum(counts))[:-1]:
        shapes = [(hidden, k), (hidden, k), (d, hidden)]
        made = [make_weight(rng, kind, *shape) for kind, shape in zip(kinds, shapes, strict=True)]
        works.append((*(weight for weight, _ in made), positions))
        exact.append([values for _, values in made])
    return works, exact


@pytest.mark.parametrize(
    ("kinds", "k", "hidden", "betas"),
    [
        (["bf16"] * 3, 77, 101, (0, 0)),
        (["mxfp4"] * 3, 96, 160, (4, 25)),
        (["4/64/bf16", "3/64/f16", "8/32/f16"], 128, 96, (0, 0)),
        (["f16", "mxfp4", "bf16"], 64, 35, (4, 0)),
    ],
)
def test_experts_match_float64_and_leave_other_rows_alone(variant, rng, kinds, k, hidden, betas):
    works, exact = make_works(rng, kinds, [1, 0, 4, 9, 70], 90, k, hidden, 43)
    x, out, expected = normal(rng, 30, k), blank(30, 3, 43), np.full((90, 43), np.nan)
    experts(x, works, out, *betas)
    for (*_, positions), (gate, up, down) in zip(works, exact, strict=True):
        rows = x[positions // 3]
        expected[positions] = reference_glu(rows @ gate.T, rows @ up.T, *betas) @ down.T
    assert_allclose(out.reshape(90, 43), expected, rtol=0, atol=5e-6)


@pytest.mark.parametrize(("kind", "hidden"), [("bf16", 101), ("mxfp4", 96), ("4/64/bf16", 192)])
def test_interleaved_experts_with_biases_match_float64_and_separate_ones(
    variant, rng, kind, hidden
):
    def biased(m, k):
        (weight, exact), (bias, added) = (
            make_weight(rng, kind, m, k),
            as_stored(normal(rng, m), "bf16"),
        )
        return weight._replace(bias=bias), lambda x: x @ exact.T + added

    (both, raise_), (down, lower) = biased(2 * hidden, 64), biased(43, hidden)
    gate, up = (with_arrays(both, lambda a, odd=odd: a[odd::2].copy()) for odd in (0, 1))
    x, activation = normal(rng, 75, 64), (0, 0, 1.5, 1.702)
    together, apart = blank(75, 1, 43), blank(75, 1, 43)
    runs = np.split(np.arange(75), [1, 4])
    experts(x, [(both, None, down, run) for run in runs], together, *activation)
    experts(x, [(gate, up, down, np.arange(75))], apart, *activation)
    raised = raise_(x)
    assert_close(together[:, 0], lower(reference_glu(raised[:, ::2], raised[:, 1::2], *activation)))
    assert_same_bits(together, apart)


@pytest.mark.parametrize("kind", ["bf16", "mxfp4", "8/32/f16", "5/32/f32"])
def test_an_expert_row_has_the_same_bits_alone_as_among_many(variant, rng, kind):
    works, _ = make_works(rng, [kind] * 3, [70, 3, 5] + [1] * 130, 208, 96, 96, 37)
    x, together, alone = normal(rng, 52, 96), blank(52, 4, 37), blank(52, 4, 37)
    experts(x, works, together, 4, 25)
    native.set_threads(1)
    for *weights, positions in works:
        for position in positions[:, None]:
            experts(x, [(*weights, position)], alone, 4, 25)
    assert_same_bits(alone, together)


def test_mix_is_the_weighted_sum(variant, rng):
    for n, top_k, d in [(1, 1, 1), (3, 8, 37), (40, 16, 131), (0, 2, 5)]:
        y, weights, out = normal(rng, n, top_k, d), normal(rng, n, top_k), blank(n, d)
        native.mix(y, weights, out)
        assert_close(out, np.einsum("nk,nkd->nd", weights, y, dtype=float))
