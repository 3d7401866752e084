"""What a back end does, and the plain values that it takes. Activations are float32."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import numpy as np

from deltafin.client.arrays import Array, MappedSlot
from deltafin.client.kernels.formats import Weight
from deltafin.client.kernels.kv_cache import KVCache, RecurrentState


class Rows(NamedTuple):
    """Some rows of a matrix, which follow those of the piece before."""

    weight: Weight
    slot: MappedSlot


class Expert(NamedTuple):
    gate: Weight
    up: Weight | None
    """None where `gate` has the rows of both in turn, its own first."""
    down: Weight


class ExpertWork(NamedTuple):
    """An expert, and where it stands in the flattened routes [rows, top_k]."""

    expert: Expert
    positions: Array
    slot: MappedSlot


class Activation(NamedTuple):
    """SwiGLU; or with `beta` SiTU; or with `limit` gpt-oss's clamped SwiGLU."""

    beta: float = 0.0
    linear_beta: float = 0.0
    """0 leaves SiTU's up branch unbounded."""
    limit: float = 0.0
    alpha: float = 0.0
    """Steepens the sigmoid of the clamped SwiGLU."""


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


Recurrence = Callable[[mx.array, mx.array, mx.array, RecurrentState], mx.array]
"""KDA from its projections qkv, a and b, each [1, rows, ...], to its output before the norm."""

Attention = Callable[[mx.array, mx.array, KVCache], mx.array]
"""MLA in its absorbed form, which never expands the cache: from the queries
[1, rows, heads * (key + shared)] and the latent [1, rows, latent + shared]."""

Router = Callable[[mx.array], Array]
"""Gives the logits [rows, experts], on the host."""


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
    host: HostKernels | None
    """If it takes activations in NumPy as well as in MLX, and answers in kind."""

    def linear(self, x: mx.array, pieces: Iterable[Rows], width: int) -> mx.array: ...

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

    def softmax_top(self, logits: Array, top_k: int, renormalizes: bool) -> tuple[Array, Array]:
        """The `best` experts, and a softmax: over them if it `renormalizes`, and else over all."""

    def resident(self, weight: mx.array) -> Callable[[Any], Any]:
        """The product with a matrix of floats that the client holds, outside any slot."""

    def make_history(self) -> KVCache: ...

    def attend_last(self, queries: mx.array, keys: Any, values: Any, scale: float) -> mx.array:
        """Queries [1, heads, width] of the last position, on the arrays of such a history."""

    def recurrence(self, delta: KdaWeights) -> Recurrence: ...

    def latent_attention(self, latent: MlaWeights) -> Attention: ...


def best(scores: Array, count: int) -> Array:
    """Each row's `count` highest, best first. A tie goes to the lower id on every back end."""
    # A copy, since a pass keeps these and a view would keep every expert's rank.
    return np.argsort(-scores, axis=-1, kind="stable")[:, :count].copy()


def row_slices(rows: int, step: int) -> Iterator[slice]:
    step = max(1, step)
    return (slice(first, min(rows, first + step)) for first in range(0, rows, step))
