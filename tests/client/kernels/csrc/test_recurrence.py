"""KDA's native convolution and delta rule against float64, and step by step."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from deltafin.client.kernels import _native as native
from support.native import assert_close, assert_same_bits, blank, normal, sigmoid


@pytest.mark.parametrize(
    ("n", "channels", "taps"), [(1, 5, 4), (2, 37, 4), (9, 2101, 4), (3, 9, 1), (0, 9, 3)]
)
def test_convolve_matches_float64_and_its_own_single_steps(variant, rng, n, channels, taps):
    x, weight = normal(rng, n, channels), normal(rng, taps, channels)
    state, out, steps = normal(rng, taps - 1, channels), blank(n, channels), blank(n, channels)
    inputs, stepped = np.concatenate([state, x], dtype=float), state.copy()
    native.convolve(x, weight, state, out)
    sums = sum(inputs[tap : tap + n] * weight[tap] for tap in range(taps))
    assert_close(out, sums * sigmoid(sums))
    assert_array_equal(state, inputs[n:])
    native.set_threads(1)
    for row in range(n):
        native.convolve(x[row : row + 1], weight, stepped, steps[row : row + 1])
    assert_same_bits(steps, out)
    assert_same_bits(stepped, state)


def reference_delta_rule(qkv, a, b, a_log, dt_bias, lower_bound, state):
    q, k, v = qkv.astype(float).transpose(1, 0, 2, 3)
    q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    rate, a = np.exp(a_log.astype(float))[:, None], a.astype(float) + dt_bias
    decay = np.exp(
        -rate * np.logaddexp(0, a) if lower_bound is None else lower_bound * sigmoid(rate * a)
    )
    out = np.empty(v.shape)
    for t in range(len(v)):
        state = state * decay[t][:, None]
        change = sigmoid(b[t].astype(float))[:, None] * (
            v[t] - np.einsum("hvk,hk->hv", state, k[t])
        )
        state = state + change[..., None] * k[t][:, None]
        out[t] = np.einsum("hvk,hk->hv", state, q[t]) / np.sqrt(q.shape[-1])
    return out, state


@pytest.mark.parametrize("lower_bound", [-5.0, None])
@pytest.mark.parametrize(("n", "h", "d"), [(1, 1, 1), (19, 5, 21), (11, 3, 128), (0, 2, 8)])
def test_delta_rule_matches_float64_and_its_own_single_steps(variant, rng, lower_bound, n, h, d):
    inputs = normal(rng, n, 3, h, d), normal(rng, n, h, d) * 3 - 2, normal(rng, n, h)
    fixed = normal(rng, h), normal(rng, h, d), lower_bound
    state, out, steps = normal(rng, h, d, d), blank(n, h, d), blank(n, h, d)
    expected, expected_state = reference_delta_rule(*inputs, *fixed, state)
    stepped, before, state = state.copy(), state, blank(h, d, d)
    native.delta_rule(*inputs, *fixed, before, state, out)
    assert_same_bits(before, stepped)
    assert_close(out, expected)
    assert_close(state, expected_state)
    native.set_threads(1)
    for t in range(n):
        native.delta_rule(
            *(x[t : t + 1] for x in inputs), *fixed, stepped, stepped, steps[t : t + 1]
        )
    assert_same_bits(steps, out)
    assert_same_bits(stepped, state)
