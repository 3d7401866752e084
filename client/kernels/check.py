"""Runs every operation of a back end on a small input, to compare it with the reference."""

import itertools
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.kimi_linear import ShortConv1d

from deltafin.client.arrays import Array, MappedSlot
from deltafin.client.kernels.backend import (
    GATE,
    Activation,
    Backend,
    Index,
    KdaWeights,
    MlaWeights,
    PlacedWeight,
)
from deltafin.client.kernels.formats import FLOAT_FORMATS, FORMATS, Variety, Weight
from deltafin.client.kernels.kv_cache import RecurrentState
from deltafin.tiers.catalog.payload import SLOT_MULTIPLE

TOLERANCE = 5e-5
"""Of the largest value. Float32 is within 1e-6 here, and TF32 is off by over 2e-4."""
WIDTH, WIDE, HEADS, ROWS = 64, 512, 2, 9
EXPERT_ROWS = (1, 2, 3, 4, 5, 6, 8, 9, 12, 16, 17, 33)
"""Metal has quantized kernels for 1, 2 to 5, 6 to 8, 9 to 16 and more rows, by its chip."""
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

    def __init__(self, backend: Backend, pages: int) -> None:
        self._backend = backend
        self._random = np.random.default_rng(0)
        size = pages * SLOT_MULTIPLE
        room = np.zeros(size + SLOT_MULTIPLE, np.uint8)
        self.slot = MappedSlot(room[-room.ctypes.data % SLOT_MULTIPLE :][:size])
        self._used = 8  # Slots promise no better alignment.

    def floats(self, *shape: int) -> Array:
        return self._random.standard_normal(shape, np.float32) / np.float32(2)

    def weight(
        self, format: str, *parameters: object, columns: int = WIDTH, rows: int = WIDTH
    ) -> Weight:
        arrays = FORMATS[format].sample(self._random, rows, columns, *parameters)
        return Weight(format, *map(self._placed, arrays))

    def shift(self, remainder: int) -> None:
        """The next weights start at that, modulo 16."""
        self._used += (remainder - self._used) % 16

    def biased(self, weight: Weight) -> Weight:
        return weight._replace(bias=self.weight("bf16", columns=1).data[:, 0])

    def prepared(self, weight: Weight, columns: int = WIDTH) -> Any:
        base = self.slot.bytes.ctypes.data
        places = [None if each is None else (0, each.ctypes.data - base) for each in weight[1:]]
        return self._backend.prepare(PlacedWeight(weight, columns, places))

    def product(self, x: mx.array, weight: Any) -> mx.array:
        """With the matrix twice, one below the other, as if it were cut in two."""
        table = self._backend.table([(weight, first, self.slot, [0]) for first in (WIDTH, 0)])
        return self._backend.linear(x, [table], 2 * WIDTH)

    def _placed(self, data: Array) -> Array:
        start, self._used = self._used, self._used + data.nbytes
        view = self.slot.bytes[start : self._used].view(data.dtype).reshape(data.shape)
        view[:] = data
        return view


def results(backend: Backend, formats: Sequence[Variety]) -> dict[str, Array]:
    formats = list(dict.fromkeys([*BASIC, *formats]))
    inputs = _Inputs(backend, 12 * len(formats))
    prepared, slot = inputs.prepared, inputs.slot
    # A variety may need more columns than the narrow ones have.
    narrow = {name: inputs.weight(name) for name, *parameters in formats if not parameters}
    weights = {name: prepared(weight) for name, weight in narrow.items()}
    wide = {
        " ".join(map(str, variety)): prepared(inputs.weight(*variety, columns=WIDE), WIDE)
        for variety in formats
        if variety[0] not in FLOAT_FORMATS
    }
    # The experts of a long pass are MLX's to multiply, each with as many rows as chose it.
    experts = {}
    for variety, remainder in itertools.product(formats, (0, 8)):
        if variety[0] not in FLOAT_FORMATS:
            inputs.shift(remainder)
            gate = prepared(inputs.weight(*variety, columns=WIDE), WIDE)
            experts[f"{' '.join(map(str, variety))} experts at {remainder} modulo 16"] = gate
    lowering = prepared(inputs.weight("bf16", rows=WIDE))
    down = prepared(inputs.biased(inputs.weight("mxfp4", columns=WIDTH // 2)), WIDTH // 2)
    paired = prepared(inputs.biased(narrow["mxfp4"])), None, down
    found: dict[str, Array] = {}
    with mx.stream(backend.device):
        convolution = ShortConv1d(3 * WIDTH, 4)
        convolution.conv.weight = mx.array(inputs.floats(3 * WIDTH, 4, 1))
        a_log, dt_bias = mx.array(inputs.floats(HEADS)), mx.array(inputs.floats(WIDTH))
        recurrence = backend.recurrence(KdaWeights(convolution, a_log, dt_bias, -5.0))
        embed, unembed = (mx.array(inputs.floats(HEADS, 16, 16), mx.bfloat16) for _ in range(2))
        attention = backend.latent_attention(MlaWeights(embed, unembed, 0.2))
        mix_residuals = backend.residual_mix(mx.array(inputs.floats(WIDTH) / 4), 1e-5)
        state, history = RecurrentState(), backend.make_history()
        indexed = backend.make_history()
        # The second step reads the first's state.
        for rows in (ROWS, 1):
            x, qkv, b, latent = (
                mx.array(inputs.floats(1, rows, width)) for width in (WIDTH, 3 * WIDTH, HEADS, 32)
            )
            step = {f"{kind} product": inputs.product(x, each) for kind, each in weights.items()}
            for kind, situ in (("mxfp4", Activation(4, 25)), ("bf16", Activation())):
                expert, halves = [weights[kind]] * 3, (range(n, 2 * rows, 2) for n in (1, 0))
                works: list[Any] = [(*expert, list(half), slot, [0]) for half in halves]
                step[f"{kind} experts"] = backend.experts(x, [works], inputs.floats(rows, 2), situ)
            works = [(*paired, list(range(rows)), slot, [0])]
            clamped = Activation(limit=1, alpha=1.7)
            step["biased experts"] = backend.experts(x, [works], inputs.floats(rows, 1), clamped)
            step["gate"] = backend.glu(x, x, GATE)
            step["residuals"] = mix_residuals(mx.array(inputs.floats(3, rows, WIDTH)), x)
            step["recurrence"] = recurrence(qkv, x, b, state)
            step["attention"] = attention(x, latent, history)
            # Whole numbers, whose scores are exact and often tied.
            q, w, k = (mx.array(inputs.floats(1, rows, n).round()) for n in (HEADS * 8, HEADS, 8))
            step["sparse attention"] = attention(x, latent, indexed, Index(q, w, k, top_k=4))
            found |= {f"{name} of {rows} rows": np.array(out) for name, out in step.items()}
        # Metal picks a quantized kernel by width and by rows, and these reach those that K3 does.
        for kind, rows in itertools.product(wide, (1, 4, 7, 12, 40)):
            x = mx.array(inputs.floats(1, rows, WIDE))
            found[f"wide {kind} product of {rows} rows"] = np.array(inputs.product(x, wide[kind]))
        ends = list(itertools.accumulate(EXPERT_ROWS, initial=0))
        x, shares = mx.array(inputs.floats(1, ends[-1], WIDE)), np.ones((ends[-1], 1), np.float32)
        for name, gate in experts.items():
            works = [
                (gate, gate, lowering, [*range(*run)], slot, [0])
                for run in itertools.pairwise(ends)
            ]
            found[f"product of {name}"] = np.array(
                backend.experts(x, [works], shares, Activation())
            )
    return found
