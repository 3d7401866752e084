"""Native attention, norms and rotations against float64, and each row alone."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from deltafin.client.kernels import _native as native
from support.native import assert_close, assert_same_bits, attend, normal, shifted


@pytest.mark.parametrize(
    ("n", "heads", "groups", "length", "dk", "dv", "scale"),
    [
        (1, 1, 1, 1, 1, 1, 1),
        (1, 16, 8, 301, 64, 64, 0.1),
        (140, 4, 2, 140, 19, 70, 0.3),
        (5, 7, 1, 259, 88, 72, 0.1),
        (9, 3, 3, 400, 8, 5, 8),
        (0, 2, 1, 0, 4, 4, 1),
    ],
)
def test_attend_matches_float64(variant, rng, n, heads, groups, length, dk, dv, scale):
    q = normal(rng, heads, n, dk).transpose(1, 0, 2)
    cache = normal(rng, groups, length + 9, max(dk, dv))
    keys, values = cache[:, :length, :dk], cache[:, :length, -dv:]
    group = np.arange(heads) // (heads // groups)
    scores = np.einsum("nhd,htd->hnt", q, keys[group], dtype=float) * scale
    scores[:, ~np.tri(n, length, length - n, dtype=bool)] = -np.inf
    weights = np.exp(scores - np.logaddexp.reduce(scores, axis=-1, keepdims=True))
    expected = (weights @ values[group]).transpose(1, 0, 2)
    assert_close(attend(q, keys, values, scale), expected, 1e-5)


@pytest.mark.parametrize(("heads", "groups"), [(4, 2), (7, 1), (2, 2)])
def test_an_attention_row_has_the_same_bits_alone_as_in_a_batch(variant, rng, heads, groups):
    q = normal(rng, 40, heads, 37)
    keys, values = normal(rng, groups, 275, 37), normal(rng, groups, 275, 70)
    # Nothing of a later position may reach an earlier row.
    keys[:, -1] = values[:, -1] = np.nan
    batch = attend(q, keys, values)
    assert np.isfinite(batch[:-1]).all()
    native.set_threads(1)
    for row in range(39):
        seen = shifted(keys[:, : 236 + row], 4), shifted(values[:, : 236 + row], 8)
        assert_same_bits(attend(q[row : row + 1], *seen)[0], batch[row])


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 37), (70, 1, 1031), (0, 2, 8)])
def test_the_norm_matches_float64_in_place_and_leaves_its_neighbours(rng, shape):
    whole, weight = normal(rng, shape[0], shape[1] + 1, shape[2]), normal(rng, shape[2])
    before, x = whole.astype(float), whole[:, 1:]
    native.normalize(x, weight, 1e-3, x)
    expected = before / np.sqrt((before**2).mean(axis=-1, keepdims=True) + 1e-3) * weight
    assert_allclose(x, expected[:, 1:], rtol=1e-6)
    assert_array_equal(whole[:, 0], before[:, 0])


@pytest.mark.parametrize(("rows", "width", "pairs"), [(1, 2, 1), (5, 38, 19), (300, 75, 21)])
def test_rotation_is_a_complex_product_of_the_first_channels(rng, rows, width, pairs):
    x, angles = normal(rng, rows, 3, width), normal(rng, rows, pairs)
    before = x.astype(float)
    native.rotate(x, np.cos(angles), np.sin(angles))
    turned = (before[..., :pairs] + 1j * before[..., pairs : 2 * pairs]) * np.exp(
        1j * angles[:, None].astype(float)
    )
    expected = np.concatenate([turned.real, turned.imag, before[..., 2 * pairs :]], axis=-1)
    assert_allclose(x, expected, atol=1e-6)
    with pytest.raises(ValueError, match="two channels"):
        native.rotate(x[..., : 2 * pairs - 1], angles, angles)


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("window", [0, 1, 7, 128, 131, 1000])
def test_sinks_and_a_window_match_float64_with_the_same_bits_for_a_row_alone(
    variant, rng, window, has_sinks
):
    rows, length = 50, 290
    q, keys, values = (
        normal(rng, rows, 4, 19),
        normal(rng, 2, length, 19),
        normal(rng, 2, length, 21),
    )
    sinks = 3 * normal(rng, 4) if has_sinks else None
    out, alone = np.empty((rows, 4, 21), np.float32), np.empty((1, 4, 21), np.float32)
    native.attend(q, keys, values, 0.3, out, sinks, window)

    age = np.arange(length - rows, length)[:, None] - np.arange(length)
    weights = np.exp(np.einsum("nhd,htd->hnt", q, keys.repeat(2, 0), dtype=float) * 0.3)
    weights *= (age >= 0) & (age < (window or length))
    weights /= weights.sum(-1, keepdims=True) + (np.exp(sinks)[:, None, None] if has_sinks else 0)
    assert_allclose(out, (weights @ values.repeat(2, 0)).swapaxes(0, 1), atol=5e-6)
    for row in range(rows):
        seen = slice(length - rows + row + 1)
        native.attend(q[row : row + 1], keys[:, seen], values[:, seen], 0.3, alone, sinks, window)
        assert_array_equal(alone[0], out[row])
