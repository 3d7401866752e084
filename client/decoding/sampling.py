"""From logits to a token.

The noise depends only on the seed and the token's place in the answer. So a draft is right exactly
when it names the token that would have come anyway, and drafts cannot bend the distribution.
"""

import math

import numpy as np

from deltafin.client.arrays import Array


def sample(logits: Array, temperature: float, top_p: float, seed: int, place: int) -> int:
    if not temperature:
        return int(logits.argmax())
    with np.errstate(over="ignore"):
        scaled = (logits.astype(np.float64) - logits.max()) / temperature
    allowed = _nucleus(scaled, top_p) if top_p < 1 else np.arange(len(scaled))
    # Every token has noise of its own, so rounding can only change the choice in a near tie.
    uniform = np.random.Generator(np.random.PCG64([seed % 2**64, place])).random(len(scaled))
    with np.errstate(divide="ignore"):
        gumbel = -np.log(-np.log(uniform[allowed]))
    return int(allowed[(scaled[allowed] + gumbel).argmax()])


def narrowed(logits: Array, temperature: float, top_k: int, min_p: float) -> Array:
    """With -inf for the tokens that are ruled out. Those that tie with the last stay in."""
    if not temperature or not (min_p or 0 < top_k < len(logits)):
        return logits
    least = float(logits.max()) + temperature * math.log(min_p) if min_p else -math.inf
    if 0 < top_k < len(logits):
        least = max(least, float(np.partition(logits, -top_k)[-top_k]))
    return np.where(logits >= np.float64(least), logits, -np.inf)


def log_probabilities(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max()
    result: Array = shifted - np.log(np.exp(shifted).sum())
    return result


def likeliest(scores: Array, count: int) -> list[int]:
    """Best first, and a tie to the lower id."""
    if not (count := min(count, len(scores))):
        return []
    ids = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return [int(token) for token in ids[np.argsort(-scores[ids], kind="stable")][:count]]


def _nucleus(scaled: Array, top_p: float) -> Array:
    """The fewest tokens that together have `top_p`, and any that tie with the last of them."""
    descending = np.sort(scaled)[::-1]
    sums = np.exp(descending).cumsum()
    return np.flatnonzero(scaled >= descending[np.searchsorted(sums, top_p * sums[-1])])
