"""Runs every operation of a back end on a small input, to compare it with the reference."""

import itertools
from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from mlx_lm.models.kimi_linear import ShortConv1d

from deltafin.client.arrays import Array, MappedSlot
from deltafin.client.kernels.backend import (
    Activation,
    Backend,
    Expert,
    ExpertWork,
    KdaWeights,
    MlaWeights,
    Rows,
    Weight,
    to_mlx,
)
from deltafin.tiers.catalog.payload import SLOT_MULTIPLE

TOLERANCE = 5e-5
"""Of the largest value. Float32 is within 1e-6 here, and TF32 is off by over 2e-4."""
WIDTH, WIDE, HEADS, ROWS = 64, 512, 2, 9


Groupings = Sequence[tuple[int, int]]
"""The group size and bits of each affine format to check."""


def disagreement(
    backend: Backend, reference: dict[str, Array], int8: bool, affine: Groupings = ()
) -> str | None:
    """The first operation that differs from the reference's `results`, if any."""
    try:
        ours = results(backend, int8, affine)
    except (RuntimeError, TypeError, ValueError) as error:
        return f"it failed with {error}"
    for name, expected in reference.items():
        error_share = np.abs(ours[name] - expected).max() / np.abs(expected).max()
        if not error_share <= TOLERANCE:
            return f"its {name} is off by {error_share:.1e}"
    return None


class _Inputs:
    """Seeded values, with the weights in a slot as a daemon's would be."""

    def __init__(self, pages: int) -> None:
        self._random = np.random.default_rng(0)
        size = pages * SLOT_MULTIPLE
        room = np.zeros(size + SLOT_MULTIPLE, np.uint8)
        self.slot = MappedSlot(room[-room.ctypes.data % SLOT_MULTIPLE :][:size])
        self._used = 8  # Slots promise no better alignment.

    def floats(self, *shape: int) -> Array:
        return self._random.standard_normal(shape, np.float32) / np.float32(2)

    def weight(self, kind: str, columns: int = WIDTH) -> Weight:
        if kind == "MXFP4":
            codes = self._random.integers(0, 256, (WIDTH, columns // 2), np.uint8)
            scales = self._random.integers(122, 126, (WIDTH, columns // 32), np.uint8)
            return Weight(self._placed(codes), self._placed(scales))
        if kind == "int8":
            levels = self._random.integers(-127, 128, (WIDTH, columns), np.int8)
            steps = self._random.uniform(0.002, 0.01, WIDTH).astype(np.float16)
            return Weight(self._placed(levels), self._placed(steps))
        return Weight(self._placed(_stored(self.floats(WIDTH, columns), kind)))

    def affine(self, group: int, bits: int, scale_kind: str) -> Weight:
        codes = self._random.integers(0, 1 << 32, (WIDTH, WIDE * bits // 32), np.uint32)
        offsets = self.floats(WIDTH, WIDE // group)
        scales = -offsets / np.float32(1 << bits - 1)
        levels = (self._placed(_stored(each, scale_kind)) for each in (scales, offsets))
        return Weight(self._placed(codes), *levels)

    def biased(self, weight: Weight) -> Weight:
        return weight._replace(bias=self._placed(_bf16(self.floats(len(weight.data)))))

    def _placed(self, data: Array) -> Array:
        start, self._used = self._used, self._used + data.nbytes
        view = self.slot.bytes[start : self._used].view(data.dtype).reshape(data.shape)
        view[:] = data
        return view


def _stored(values: Array, kind: str) -> Array:
    return _bf16(values) if kind == "BF16" else values.astype(kind)


def _bf16(values: Array) -> Array:
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def results(backend: Backend, int8: bool, affine: Groupings = ()) -> dict[str, Array]:
    inputs, quantized = _Inputs(11 + 6 * len(affine)), ("MXFP4", "int8") if int8 else ("MXFP4",)
    weights = {kind: inputs.weight(kind) for kind in ("BF16", "float16", "float32", *quantized)}
    wide = {kind: inputs.weight(kind, WIDE) for kind in quantized}
    for (group, bits), kind in itertools.product(affine, ("BF16", "float16")):
        wide[f"{bits}-bit by {group} {kind}"] = inputs.affine(group, bits, kind)
    bf16, packed = weights["BF16"], weights["MXFP4"]
    paired = Expert(inputs.biased(packed), None, inputs.biased(inputs.weight("MXFP4", WIDTH // 2)))
    found: dict[str, Array] = {}
    with mx.stream(backend.device):
        convolution = ShortConv1d(3 * WIDTH, 4)
        convolution.conv.weight = mx.array(inputs.floats(3 * WIDTH, 4, 1))
        a_log, dt_bias = mx.array(inputs.floats(HEADS)), mx.array(inputs.floats(WIDTH))
        recurrence = backend.recurrence(KdaWeights(convolution, a_log, dt_bias, -5.0))
        embed, unembed = (to_mlx(_bf16(inputs.floats(HEADS, 16, 16))) for _ in range(2))
        attention = backend.latent_attention(MlaWeights(embed, unembed, 0.2))
        state, history = recurrence.make_cache(), attention.make_cache()
        # The second step reads the first's state.
        for rows in (ROWS, 1):
            x, qkv, b, latent = (
                mx.array(inputs.floats(1, rows, width)) for width in (WIDTH, 3 * WIDTH, HEADS, 32)
            )
            works = [
                ExpertWork(Expert(packed, packed, packed), np.arange(rows) * 2 + 1, inputs.slot),
                ExpertWork(Expert(bf16, bf16, bf16), np.arange(rows) * 2, inputs.slot),
            ]
            step = {
                f"{kind} product": backend.linear(x, [Rows(0, weight, inputs.slot)], WIDTH)
                for kind, weight in weights.items()
            }
            step["experts"] = backend.experts(x, [works], inputs.floats(rows, 2), Activation(4, 25))
            works = [ExpertWork(paired, np.arange(rows), inputs.slot)]
            clamped = Activation(limit=1, alpha=1.7)
            step["biased experts"] = backend.experts(x, [works], inputs.floats(rows, 1), clamped)
            step["activation"] = backend.glu(x, x, Activation())
            step["recurrence"] = recurrence(qkv, x, b, state)
            step["attention"] = attention(x, latent, history)
            found |= {f"{name} of {rows} rows": np.array(out) for name, out in step.items()}
        # Metal picks a quantized kernel by width and by rows, and these reach those that K3 does.
        for kind, rows in itertools.product(wide, (1, 4, 40)):
            x = mx.array(inputs.floats(1, rows, WIDE))
            out = backend.linear(x, [Rows(0, wide[kind], inputs.slot)], WIDTH)
            found[f"wide {kind} product of {rows} rows"] = np.array(out)
    return found
