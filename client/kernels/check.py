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
)
from deltafin.client.kernels.formats import FLOAT_FORMATS, FORMATS, Variety, Weight
from deltafin.client.kernels.kv_cache import RecurrentState
from deltafin.tiers.catalog.payload import SLOT_MULTIPLE

TOLERANCE = 5e-5
"""Of the largest value. Float32 is within 1e-6 here, and TF32 is off by over 2e-4."""
WIDTH, WIDE, HEADS, ROWS = 64, 512, 2, 9
BASIC: list[Variety] = [(name,) for name in (*FLOAT_FORMATS, "mxfp4")]
"""Checked for every model: floats may be resident, and the check's experts have MXFP4."""


def disagreement(
    backend: Backend, reference: dict[str, Array], formats: Sequence[Variety]
) -> str | None:
    """The first operation that differs from the reference's `results`, if any."""
    try:
        ours = results(backend, formats)
    except (RuntimeError, TypeError, ValueError) as error:
        return f"it failed with {error}"
    for name, expected in reference.items():
        relative = np.abs(ours[name] - expected).max() / np.abs(expected).max()
        if not relative <= TOLERANCE:
            return f"its {name} is off by {relative:.1e}"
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

    def weight(self, format: str, *parameters: object, columns: int = WIDTH) -> Weight:
        arrays = FORMATS[format].sample(self._random, WIDTH, columns, *parameters)
        return Weight(format, *map(self._placed, arrays))

    def biased(self, weight: Weight) -> Weight:
        return weight._replace(bias=self.weight("bf16", columns=1).data[:, 0])

    def _placed(self, data: Array) -> Array:
        start, self._used = self._used, self._used + data.nbytes
        view = self.slot.bytes[start : self._used].view(data.dtype).reshape(data.shape)
        view[:] = data
        return view


def results(backend: Backend, formats: Sequence[Variety]) -> dict[str, Array]:
    formats = list(dict.fromkeys([*BASIC, *formats]))
    inputs = _Inputs(4 * len(formats))
    # A variety may need more columns than the narrow ones have.
    weights = {name: inputs.weight(name) for name, *parameters in formats if not parameters}
    wide = {
        " ".join(map(str, variety)): inputs.weight(*variety, columns=WIDE)
        for variety in formats
        if variety[0] not in FLOAT_FORMATS
    }
    bf16, packed = weights["bf16"], weights["mxfp4"]
    down = inputs.weight("mxfp4", columns=WIDTH // 2)
    paired = Expert(inputs.biased(packed), None, inputs.biased(down))
    found: dict[str, Array] = {}
    with mx.stream(backend.device):
        convolution = ShortConv1d(3 * WIDTH, 4)
        convolution.conv.weight = mx.array(inputs.floats(3 * WIDTH, 4, 1))
        a_log, dt_bias = mx.array(inputs.floats(HEADS)), mx.array(inputs.floats(WIDTH))
        recurrence = backend.recurrence(KdaWeights(convolution, a_log, dt_bias, -5.0))
        embed, unembed = (mx.array(inputs.floats(HEADS, 16, 16), mx.bfloat16) for _ in range(2))
        attention = backend.latent_attention(MlaWeights(embed, unembed, 0.2))
        state, history = RecurrentState(), backend.make_history()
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
                f"{kind} product": backend.linear(x, [Rows(weight, inputs.slot)], WIDTH)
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
            out = backend.linear(x, [Rows(wide[kind], inputs.slot)], WIDTH)
            found[f"wide {kind} product of {rows} rows"] = np.array(out)
    return found
