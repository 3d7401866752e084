"""KDA's recurrence and MLA's attention in MLX, a bounded number of rows at a time."""

from collections.abc import Callable

import mlx.core as mx
from mlx_lm.models.base import create_causal_mask
from mlx_lm.models.gated_delta import gated_delta_update, normalize_qk

from deltafin.client.kernels.backend import KdaWeights, MlaWeights, row_slices
from deltafin.client.kernels.kv_cache import KVCache, RecurrentState

RECURRENCE_ROWS = 8  # Without Metal's kernel, each unevaluated row holds a state of its own.
SCORES_PER_STEP = 1 << 23


def _evaluate(*arrays: mx.array, is_last: bool) -> None:
    """Frees a step's temporaries before the next step's are made. Nothing waits for the last."""
    (mx.async_eval if is_last and mx.default_device() == mx.gpu else mx.eval)(*arrays)


class MlxRecurrence:
    def __init__(self, delta: KdaWeights) -> None:
        self._delta = delta

    def __call__(self, qkv: mx.array, a: mx.array, b: mx.array, cache: RecurrentState) -> mx.array:
        delta = self._delta
        _, rows, heads = b.shape
        # A saved state comes as NumPy arrays.
        held = [each if isinstance(each, mx.array) else mx.array(each) for each in cache.arrays]
        last, memory = held or (None, None)
        qkv, last = delta.convolution(qkv, last, None, None)
        q, k, v = (part.reshape(1, rows, heads, -1) for part in mx.split(qkv, 3, axis=-1))
        q, k = normalize_qk(q, k, inv_scale=q.shape[-1] ** -0.5, eps=1e-6)
        inputs = q, k, v, a.reshape(1, rows, heads, -1), b
        has_kernel = mx.metal.is_available() and mx.default_device() == mx.gpu
        has_kernel = has_kernel and q.shape[-1] % 32 == 0
        outputs = []
        for part in row_slices(rows, rows if has_kernel else RECURRENCE_ROWS):
            output, memory = gated_delta_update(
                *(array[:, part] for array in inputs),
                delta.a_log.reshape(heads, 1),
                delta.dt_bias.reshape(heads, -1),
                state=memory,
                lower_bound=delta.lower_bound,
            )
            # The convolution's state too, or its graph would keep every layer's input alive.
            _evaluate(output, last, memory, is_last=part.stop == rows)
            outputs.append(output)
        cache.arrays = last, memory
        return mx.concatenate(outputs, axis=1)


class MlxAttention:
    def __init__(self, latent: MlaWeights, times: Callable[[mx.array, mx.array], mx.array]) -> None:
        self._latent = latent
        self._times = times

    def __call__(self, queries: mx.array, latent: mx.array, cache: KVCache) -> mx.array:
        embed, unembed = self._latent.embed, self._latent.unembed
        heads, width, key_width = embed.shape
        rows, past = queries.shape[1], cache.offset
        fetched = cache.extend(latent[0, :, None, :width], latent[0, :, None, width:])
        latents, shared = (array[0] for array in fetched)
        by_head = queries.reshape(rows, heads, -1).swapaxes(0, 1) * self._latent.scale
        outputs = []
        for part in row_slices(rows, SCORES_PER_STEP // (heads * max(past + rows, width))):
            own, seen = by_head[:, part], past + part.stop
            scores = self._times(own[..., :key_width], embed) @ latents[:seen].T
            scores = scores + own[..., key_width:] @ shared[:seen].T
            mask = create_causal_mask(part.stop - part.start, past + part.start)
            weights = mx.softmax(mx.where(mask, scores, -mx.inf), axis=-1, precise=True)
            outputs.append(self._times(weights @ latents[:seen], unembed))
            _evaluate(outputs[-1], is_last=part.stop == rows)
        return mx.concatenate(outputs, axis=1).swapaxes(0, 1).reshape(1, rows, -1)
