"""The native indexer, and attention on the positions that it chose."""

import numpy as np
import pytest

from deltafin.client.kernels import _native as native


def pick(q, weights, keys, top_k):
    scores, chosen = np.zeros((len(q), len(keys)), "f"), np.empty((len(q), top_k), np.int64)
    native.pick_positions(q, weights, keys, scores, chosen)
    return scores, chosen


@pytest.mark.parametrize(
    ("heads", "width", "length", "top_k"),
    [(1, 1, 3, 1), (32, 128, 4500, 2048), (37, 13, 2051, 77), (3, 5, 300, 298)],
)
def test_it_keeps_the_best_scores_and_a_row_has_the_same_bits_alone(
    variant, rng, heads, width, length, top_k
):
    q, weights = rng.standard_normal((3, heads, width), "f"), rng.standard_normal((3, heads), "f")
    keys = rng.standard_normal((length, width + 1), "f")[:, 1:]
    half = (length + 1) // 2
    keys[half:] = keys[: length - half]  # Equal keys must tie exactly.
    scores, chosen = pick(q, weights, keys, top_k)
    for row, seen in enumerate(range(length - 2, length + 1)):
        own = scores[row, :seen]
        exact = np.float64(weights[row]) @ np.maximum(0, np.float64(q[row]) @ keys[:seen].T)
        np.testing.assert_allclose(own, exact, rtol=0, atol=1e-5 * max(1, abs(exact).max()))
        np.testing.assert_array_equal(own[half:], own[: max(0, seen - half)])
        assert chosen[row].tolist() == sorted(np.argsort(-own, kind="stable")[:top_k])
        alone, _ = pick(q[row : row + 1], weights[row : row + 1], keys[:seen], top_k)
        np.testing.assert_array_equal(alone[0], own)


def test_scores_that_are_no_numbers_still_give_distinct_positions(variant):
    keys = np.float32([np.nan, np.inf, 1, -np.nan, -np.inf, 0, np.nan])[:, None]
    for top_k in range(1, 8):
        _, (chosen,) = pick(np.ones((1, 1, 1), "f"), -np.ones((1, 1), "f"), keys, top_k)
        assert len(set(chosen) & set(range(7))) == top_k


def test_attention_on_chosen_positions_has_the_bits_of_attention_on_their_copies(variant, rng):
    q, keys = rng.standard_normal((3, 53, 21), "f"), rng.standard_normal((1, 400, 21), "f")
    chosen = np.array([rng.permutation(400)[:131] for _ in q])
    out, expected = np.empty((3, 53, 17), "f"), np.empty((3, 1, 53, 17), "f")
    native.attend_chosen(q, keys, keys[..., :17], chosen, 0.2, out)
    for row, own in enumerate(chosen):
        copies = keys[0, own][None]
        native.attend(q[row : row + 1], copies, copies[..., :17], 0.2, expected[row])
    np.testing.assert_array_equal(out, expected[:, 0])


def test_positions_that_do_not_exist_are_refused():
    q, keys = np.ones((2, 1, 4), "f"), np.ones((1, 5, 4), "f")
    for top_k in (0, 5):
        with pytest.raises(ValueError, match="must see all that it picks"):
            pick(q, np.ones((2, 1), "f"), keys[0], top_k)
    for position in (-1, 5):
        with pytest.raises(ValueError, match="out of range"):
            native.attend_chosen(q, keys, keys, np.array([[0], [position]]), 1, q.copy())
