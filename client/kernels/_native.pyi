"""Threaded CPU kernels with float32 activations and sums.

Within one variant, an output element has the same bits whatever the thread count, the other rows
or experts in the call, the cut of a matrix by rows and the alignment of the data.

Arrays are float32 and C-contiguous unless said otherwise; "strided" allows any strides but the
last. An output must not overlap an input, except that `glu` may write over one of its own. A
wrong type or dtype raises TypeError; a wrong shape, stride or value raises ValueError.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from deltafin.client.arrays import MappedSlot

_Floats: TypeAlias = NDArray[np.float32]
# As `formats.Weight`: a format's name and its arrays. Those that end it may be None or left out.
_Weight: TypeAlias = tuple[str | NDArray[Any] | None, ...]
_Piece: TypeAlias = tuple[Stored, int, MappedSlot, list[int]]
_ExpertWork: TypeAlias = tuple[Stored, Stored | None, Stored, list[int], MappedSlot, list[int]]

class Stored:
    """A weight by its shape and its places in a unit. `weight` may have stand-ins for arrays."""

    def __init__(
        self, weight: _Weight, columns: int, places: Sequence[tuple[int, int] | None], /
    ) -> None:
        """For each of the four arrays that a weight may have, its extent and its offset there."""

class Table:
    """Some or all rows of a matrix. It keeps their slots mapped, but holds no lease."""

    def __init__(self, pieces: Sequence[_Piece], /) -> None:
        """Each piece is a weight, its first row in the matrix, a slot and its extents' starts."""

def busy_s() -> float:
    """The seconds for which kernels have run in this process."""

def variants() -> list[str]:
    """The variants that this CPU runs, best first."""

def select(name: str, /) -> None:
    """Use one of `variants()` from now on. The default is the best."""

def selected() -> str:
    """The variant in use."""

def set_threads(n: int, /) -> None:
    """Compute on n threads, counting the caller and at most 256. The default is one a CPU."""

def matmul(x: _Floats, weight: _Weight | Table, out: _Floats, /) -> None:
    """out [n, M] = x [n, K] @ weight.T, with x and out strided. A table fills only its columns."""

def matmul_heads(x: _Floats, weight: _Weight, out: _Floats, /) -> None:
    """For each head, out [n, H, M] = x [n, H, K] @ floats [H, M, K].T, with x and out strided."""

def glu(gate: _Floats, up: _Floats, out: _Floats, /, *activation: float) -> None:
    """`activation` is beta and linear_beta, then perhaps limit and alpha: see `Activation`."""

def experts(x: _Floats, works: Sequence[_ExpertWork], out: _Floats, /, *activation: float) -> None:
    """Run each (gate, up, down, positions, slot, starts) on strided x [n, K], into [n, top_k, D].

    A position is a flat index into n * top_k and occurs at most once. Other rows are untouched.
    Where up is None, the odd rows of gate take its place.
    """

def mix(y: _Floats, weights: _Floats, out: _Floats, /) -> None:
    """out [n, D] = the sum, in order, of weights [n, top_k] * y [n, top_k, D], all strided."""

def attend(
    q: _Floats,
    keys: _Floats,
    values: _Floats,
    scale: float,
    out: _Floats,
    sinks: _Floats | None = None,
    window: int = 0,
    /,
) -> None:
    """Causal attention, in which q [n, H, dk] holds the last n of T positions.

    keys are [G, T, dk], values [G, T, dv] and out [n, H, dv], all strided. Each of `sinks` [H] is
    a score without a value. With a `window`, a query sees that many positions, counting its own.
    """

def pick_positions(
    q: _Floats, weights: _Floats, keys: _Floats, scores: _Floats, chosen: NDArray[np.int64], /
) -> None:
    """The indexer, for q [n, H, d] and weights [n, H] of the last n of keys [T, d], all strided.

    A score in scores [n, T] is the weighted sum over the heads of max(0, q . key). chosen [n, k]
    gets the positions of a row's k highest, ascending. A tie goes to the earlier position.
    """

def attend_chosen(
    q: _Floats,
    keys: _Floats,
    values: _Floats,
    chosen: NDArray[np.int64],
    scale: float,
    out: _Floats,
    /,
) -> None:
    """As `attend` with G = 1, but each row sees just its positions in chosen [n, k]."""

def normalize(x: _Floats, weight: _Floats, epsilon: float, out: _Floats, /) -> None:
    """The RMS norm of x [n, H, d] by weight [d]. x and out are strided, and may be the same."""

def rotate(x: _Floats, cos: _Floats, sin: _Floats, /) -> None:
    """Turns channels i and i + p of strided x [n, H, d] in place, by the angles [n, p]."""

def mix_residuals(
    blocks: _Floats, x: _Floats, scorer: _Floats, epsilon: float, out: _Floats, /
) -> None:
    """AttnRes: for each row, a weighted mean of blocks [B, n, D] and x [n, D], all strided.

    The weights are the softmax of each vector's RMS norm, times scorer [D].
    """

def choose(
    logits: _Floats,
    bias: _Floats | None,
    renormalizes: bool,
    ids: NDArray[np.int64],
    weights: _Floats,
    /,
) -> None:
    """The ids [n, k] and weights [n, k] that `backend.choose_experts` gives for logits [n, E]."""

def convolve(x: _Floats, weight: _Floats, state: _Floats, out: _Floats, /) -> None:
    """Causal convolution of x [n, C] by weight [taps, C], then SiLU. Updates state [taps-1, C]."""

def delta_rule(
    qkv: _Floats,
    a: _Floats,
    b: _Floats,
    a_log: _Floats,
    dt_bias: _Floats,
    lower_bound: float | None,
    before: _Floats,
    state: _Floats,
    out: _Floats,
    /,
) -> None:
    """KDA's recurrence over qkv [n, 3, H, d]. Writes to state [H, value, key] what becomes of
    `before`, which may be the same array.

    a and out are [n, H, d], b is [n, H], a_log [H] and dt_bias [H, d].
    """
