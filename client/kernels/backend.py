"""What a back end does, and the plain values that it takes. Activations are float32."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import numpy as np

from deltafin.client.arrays import Array, MappedSlot
from deltafin.client.footprint import SparseRow
from deltafin.client.kernels.formats import Weight
from deltafin.client.kernels.kv_cache import KVCache, KVSteps, RecurrentState


class PlacedWeight(NamedTuple):
    """Some rows of a matrix, by where they lie in their unit."""

    form: Weight
    """Stand-ins for its arrays."""
    columns: int
    places: list[tuple[int, int] | None]
    """For each of those arrays, its extent and its offset there."""


Piece = tuple[Any, int, MappedSlot, list[int]]
"""A prepared weight, its first row in the matrix, its unit's slot, and the extents' starts."""

ExpertWork = tuple[Any, Any, Any, list[int], MappedSlot, list[int]]
"""As in `Expert`, but prepared; then where the expert stands in the flattened routes
[rows, top_k], and its unit's slot and starts. These are plain tuples, which are made faster."""


class Expert(NamedTuple):
    gate: Weight
    up: Weight | None
    """None where `gate` has the rows of both in turn, its own first."""
    down: Weight


class Activation(NamedTuple):
    """SwiGLU; or with `beta` SiTU; or with `limit` gpt-oss's clamped SwiGLU; or `GATE`."""

    beta: float = 0.0
    linear_beta: float = 0.0
    """0 leaves SiTU's up branch unbounded."""
    limit: float = 0.0
    alpha: float = 0.0
    """Steepens the sigmoid of the clamped SwiGLU."""


GATE = Activation(alpha=1.0)
"""The plain gate: its sigmoid alone multiplies the other branch."""


@dataclass(frozen=True)
class KdaWeights:
    """The resident weights of a KDA layer's core, as mlx-lm holds them."""

    convolution: Any
    a_log: mx.array
    dt_bias: mx.array
    lower_bound: float | None


@dataclass(frozen=True)
class MlaWeights:
    """The resident weights of an MLA layer's core: `kv_b_proj`, split by head."""

    embed: mx.array
    """[heads, latent, key]"""
    unembed: mx.array
    """[heads, value, latent]"""
    scale: float


class Index(NamedTuple):
    """What an indexer makes of some rows, to pick the positions to which each attends.

    A position's score is the weighted sum over the heads of max(0, query . its key). A row keeps
    the `top_k` highest up to its own, and a tie goes to the earlier position.
    """

    queries: Any
    """[1, rows, heads * width]"""
    weights: Any
    """[1, rows, heads]"""
    keys: Any
    """[1, rows, width]"""
    top_k: int


def latent_blocks(
    past: int, rows: int, step: int, index: Index | None, heads: int, latent: int
) -> Iterator[tuple[slice, Index | None]]:
    """Blocks of at most `step` rows that see every position, then those that need the index."""
    dense = min(rows, max(0, index.top_k - past)) if index else rows
    yield from ((part, None) for part in row_slices(dense, step))
    if index:
        row = SparseRow.of(index.weights.shape[-1], index.top_k, heads, latent)
        for part in row_slices(rows - dense, row.block_rows(past + rows)):
            yield slice(dense + part.start, dense + part.stop), index


Recurrence = Callable[[Any, Any, Any, RecurrentState], Any]
"""KDA from its projections qkv, a and b, each [1, rows, ...], to its output before the norm."""


class Attention(Protocol):
    """MLA in its absorbed form, which never expands the cache: from the queries
    [1, rows, heads * (key + shared)] and the latent [1, rows, latent + shared].

    An index's keys become the cache's last array, so whatever keeps or cuts the one does both.
    """

    def __call__(
        self, queries: Any, latent: Any, cache: KVCache, index: Index | None = None
    ) -> Any: ...


ResidualMix = Callable[[Any, Any], Any]
"""AttnRes: from the earlier residuals [blocks, rows, width] and the latest [1, rows, width]."""

Router = Callable[[Any], Any]
"""Gives the logits [rows, experts]: on the host, or in MLX and not yet evaluated."""


class HostKernels(NamedTuple):
    """For the rest of a layer that stays in NumPy. See _native.pyi and native_cores.py."""

    normalize: Callable[..., None]
    rotate: Callable[..., None]
    attend: Callable[..., Array]


class Backend(Protocol):
    """What reads leased weights is evaluated, or queued, before the iterator is advanced."""

    name: str
    """For messages only. What the back end can do is told by the rest."""
    description: str
    device: mx.Device
    most_rows: int
    """In one pass."""
    kv_steps: KVSteps
    host: HostKernels | None
    """If it takes activations in NumPy as well as in MLX, and answers in kind."""

    def busy_s(self) -> float:
        """For how long its kernels have kept the caller, in all."""

    def temporaries(self, formats: Collection[str], unit_size: int) -> int:
        """The most bytes that it holds of copies and conversions of units in those formats."""

    def prepare(self, weight: PlacedWeight) -> Any: ...

    def table(self, pieces: list[Piece]) -> Any:
        """What `linear` needs in order to multiply by these rows in one step."""

    def may_bind(self, table: Any) -> bool:
        """Whether a table is worth keeping, and holds no copy of its weights."""

    def copy_of(self, slot: MappedSlot) -> MappedSlot:
        """One in the client's own memory, which outlives the lease."""

    def linear(self, x: mx.array, tables: Iterable[Any], width: int) -> mx.array:
        """The tables have each of the matrix's rows once, in any order."""

    def experts(
        self,
        x: mx.array,
        batches: Iterable[list[ExpertWork]],
        weights: Array,
        activation: Activation,
    ) -> mx.array:
        """Each row's experts, summed by `weights` [rows, top_k] in router order."""

    def mix(self, outputs: Array, weights: Array) -> mx.array | Array:
        """The sum that `experts` ends with, of outputs [rows, top_k, width] on the host."""

    def glu(self, gate: mx.array, up: mx.array, activation: Activation) -> mx.array: ...

    def router(self, weight: mx.array) -> Router: ...

    def choose(
        self, logits: Array, bias: Array | None, top_k: int, renormalizes: bool
    ) -> tuple[Array, Array]:
        """As `choose_experts`."""

    def residual_mix(self, scorer: mx.array, epsilon: float) -> ResidualMix: ...

    def resident(self, weight: mx.array) -> Callable[[Any], Any]:
        """The product with a matrix of floats that the client holds, outside any slot."""

    def make_history(self) -> KVCache: ...

    def attend_last(self, queries: mx.array, keys: Any, values: Any, scale: float) -> mx.array:
        """Queries [1, heads, width] of the last position, on the arrays of such a history."""

    def recurrence(self, delta: KdaWeights) -> Recurrence: ...

    def latent_attention(self, latent: MlaWeights) -> Attention: ...


def best(scores: Array, count: int) -> Array:
    """Each row's `count` highest, best first. A tie goes to the lower id on every back end."""
    if len(scores) == 1 and 0 < count < scores.shape[1]:
        # One token is the common case, and sorting all its scores would take ten times as long.
        (row,) = -scores
        near = np.flatnonzero(~(row > np.partition(row, count - 1)[count - 1]))
        return np.array([near[row[near].argsort(kind="stable")[:count]]])
    # A copy, since a pass keeps these and a view would keep every expert's rank.
    return np.argsort(-scores, axis=-1, kind="stable")[:, :count].copy()


def logistic(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(np.minimum(-x, 88))))  # Any more would overflow.


def choose_experts(
    logits: Array, bias: Array | None, top_k: int, renormalizes: bool
) -> tuple[Array, Array]:
    """The `best` experts and their weights, which add up to 1 if it `renormalizes`.

    With a `bias` the weights are sigmoids, which it only helps to rank. Else they are a softmax.
    """
    scores = logits if bias is None else logistic(logits)
    ids = best(scores if bias is None else scores + bias, top_k)
    weights = scores[np.arange(len(ids))[:, None], ids]
    if bias is None:
        peak = weights[:, :1]
        weights = np.exp(weights - peak)
        if not renormalizes:
            return ids, weights / np.exp(logits - peak).sum(axis=-1, keepdims=True)
    return ids, weights / (weights.sum(axis=-1, keepdims=True) + 1e-20) if renormalizes else weights


def row_slices(rows: int, step: int) -> Iterator[slice]:
    step = max(1, step)
    return (slice(first, min(rows, first + step)) for first in range(0, rows, step))
