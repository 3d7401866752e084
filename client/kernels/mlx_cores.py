"""Kimi's glue in MLX: KDA's recurrence and MLA, a bounded number of rows at a time, and AttnRes.

On a GPU each node of a graph costs more than its arithmetic, so one token's steps are compiled.
"""

import functools
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.gated_delta import gated_delta_update, normalize_qk

from deltafin.client.kernels.backend import Index, KdaWeights, MlaWeights, latent_blocks, row_slices
from deltafin.client.kernels.conversions import concatenated
from deltafin.client.kernels.kv_cache import KVCache, RecurrentState

RECURRENCE_ROWS = 8  # Without Metal's kernel, each unevaluated row holds a state of its own.
SCORES_PER_STEP = 1 << 23

_compiled: Any = functools.partial(mx.compile, shapeless=True)
gated: Callable[..., mx.array] = _compiled(lambda gate, up: mx.sigmoid(gate) * up)
_product: Callable[..., mx.array] = _compiled(lambda one, other: one * other)


def weighted_sum(vectors: mx.array, weights: mx.array) -> mx.array:
    """Of [rows, count, width] by [rows, count, 1], as [rows, 1, width]."""
    return _product(vectors, weights).sum(axis=1, keepdims=True)


def mix_residuals(blocks: mx.array, x: mx.array, scorer: mx.array, epsilon: float) -> mx.array:
    vectors = mx.concatenate([blocks, x]).swapaxes(0, 1)
    scores = mx.fast.rms_norm(vectors, scorer, epsilon).sum(axis=-1)
    weights = mx.softmax(scores, axis=-1, precise=True)
    return weighted_sum(vectors, weights[..., None]).reshape(x.shape)


class MlxRecurrence:
    def __init__(self, delta: KdaWeights, submit: Callable[..., None]) -> None:
        """`submit` sees to it that arrays get evaluated, at once or with other work."""
        self._delta, self._submit = delta, submit
        # It captures only resident weights, which never change.
        self._one_row: Any = mx.compile(self._advance)

    def __call__(self, qkv: mx.array, a: mx.array, b: mx.array, cache: RecurrentState) -> mx.array:
        _, rows, heads = b.shape
        # A saved state comes as NumPy arrays.
        held = [each if isinstance(each, mx.array) else mx.array(each) for each in cache.arrays]
        state: list[Any] = list(held) or [None, None]
        has_kernel = mx.metal.is_available() and mx.default_device() == mx.gpu
        has_kernel = has_kernel and a.shape[-1] // heads % 32 == 0
        outputs: list[mx.array] = []
        for part in row_slices(rows, rows if has_kernel else RECURRENCE_ROWS):
            is_whole = part.stop - part.start == rows
            inputs = [each if is_whole else each[:, part] for each in (qkv, a, b)]
            output, *state = (self._one_row if rows == 1 else self._advance)(*inputs, *state)
            # Frees a step's temporaries, and the graph that would keep every layer's input alive.
            (self._submit if part.stop == rows else mx.eval)(output, *state)
            outputs.append(output)
        cache.arrays = tuple(state)
        return concatenated(outputs, 1)

    def _advance(self, qkv: mx.array, a: mx.array, b: mx.array, last: Any, memory: Any) -> Any:
        delta, (_, rows, heads) = self._delta, b.shape
        qkv, last = delta.convolution(qkv, last, None, None)
        q, k, v = mx.split(qkv.reshape(1, rows, 3 * heads, -1), 3, axis=2)
        q, k = normalize_qk(q, k, inv_scale=q.shape[-1] ** -0.5, eps=1e-6)
        output, memory = gated_delta_update(
            *(q, k, v, a.reshape(1, rows, heads, -1), b),
            delta.a_log.reshape(heads, 1),
            delta.dt_bias.reshape(heads, -1),
            state=memory,
            lower_bound=delta.lower_bound,
        )
        return output, last, memory


@functools.lru_cache(maxsize=1)  # Every layer of a pass asks for the same.
def _causal_mask(first: int, stop: int, positions: int) -> mx.array:
    mask: Any = np.arange(positions) <= np.arange(first, stop)[:, None]
    return mx.array(mask)


def _causal(scores: mx.array, part: slice, past: int) -> mx.array:
    """Hides the future and the padding from scores [..., rows, positions]."""
    if (seen := scores.shape[-1]) <= past + part.start + 1:
        return scores
    return mx.where(_causal_mask(past + part.start, past + part.stop, seen), scores, -mx.inf)


def pick_positions(index: Index, part: slice, keys: mx.array, past: int) -> mx.array:
    """[rows, top_k], for that part of the rows that follow `past` positions."""
    rows, heads = part.stop - part.start, index.weights.shape[-1]
    fired = mx.maximum(index.queries[0, part].reshape(rows * heads, -1) @ keys.T, 0)
    scores = (index.weights[0, part, None] @ fired.reshape(rows, heads, -1)).reshape(rows, -1)
    # The sort is stable, which gives a tie to the earlier position. A partition is not.
    return mx.argsort(-_causal(scores, part, past), axis=-1)[:, : index.top_k]


def _attend_chosen(
    absorbed: mx.array, own_shared: mx.array, latents: mx.array, shared: mx.array
) -> mx.array:
    """Queries [heads, rows, ...] on each row's own positions [rows, top_k, ...]."""
    scores = absorbed.swapaxes(0, 1) @ latents.swapaxes(1, 2)
    scores += own_shared.swapaxes(0, 1) @ shared.swapaxes(1, 2)
    return (mx.softmax(scores, axis=-1, precise=True) @ latents).swapaxes(0, 1)


class MlxAttention:
    def __init__(
        self, latent: MlaWeights, resident: Callable[[mx.array], Callable[[mx.array], mx.array]]
    ) -> None:
        self._latent = latent
        self._embed, self._unembed = resident(latent.embed), resident(latent.unembed)

    def __call__(
        self, queries: mx.array, latent: mx.array, cache: KVCache, index: Index | None = None
    ) -> mx.array:
        heads, width, key_width = self._latent.embed.shape
        rows, past = queries.shape[1], cache.offset
        new = list(mx.split(latent.reshape(rows, 1, -1), [width], axis=-1))
        if index:
            new.append(index.keys.reshape(rows, 1, -1))
        latents, shared, *index_keys = (array[0] for array in cache.extend(*new, is_padded=True))
        by_head = queries.reshape(rows, heads, -1).swapaxes(0, 1) * self._latent.scale
        step, outputs = SCORES_PER_STEP // (heads * max(past + rows, width)), []
        for part, sparse in latent_blocks(past, rows, step, index, heads, latent.shape[-1]):
            own, seen = by_head[:, part], len(latents) - (rows - part.stop)
            own, own_shared = mx.split(own, [key_width], axis=-1)
            if sparse:
                chosen = pick_positions(sparse, part, index_keys[0][:seen], past)
                mixed = _attend_chosen(
                    self._embed(own), own_shared, latents[chosen], shared[chosen]
                )
            else:
                scores = self._embed(own) @ latents[:seen].T + own_shared @ shared[:seen].T
                weights = mx.softmax(_causal(scores, part, past), axis=-1, precise=True)
                mixed = weights @ latents[:seen]
                if index_keys:
                    # Nothing reads them yet, and their graph would keep every pass's rows alive.
                    mixed = mx.depends(mixed, index_keys)
            outputs.append(self._unembed(mixed))
            if part.stop < rows:
                mx.eval(outputs[-1])  # Frees its temporaries before the next step's are made.
        return concatenated(outputs, 1).swapaxes(0, 1).reshape(1, rows, -1)
