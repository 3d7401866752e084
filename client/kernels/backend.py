"""What a back end does, and the plain values that it takes. Activations are float32."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import numpy as np

from deltafin.client.leases import Array, Slot


class Weight(NamedTuple):
    """A matrix [out, in] of floats (uint16 is BF16), or with scales: MXFP4 bytes, or int8."""

    data: Array
    scales: Array | None

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.data.shape
        return rows, 2 * columns if self.data.dtype == np.uint8 else columns


class Rows(NamedTuple):
    """The rows of a matrix from `first` on."""

    first: int
    weight: Weight
    slot: Slot


class Expert(NamedTuple):
    gate: Weight
    up: Weight
    down: Weight


class Job(NamedTuple):
    """An expert, and where it stands in the flattened routes [rows, top_k]."""

    expert: Expert
    positions: Array
    slot: Slot


@dataclass(frozen=True)
class Activation:
    """SwiGLU, or with `beta` SiTU. A `linear_beta` of 0 leaves the up branch unbounded."""

    beta: float = 0.0
    linear_beta: float = 0.0


@dataclass(frozen=True)
class Delta:
    """The resident weights of a KDA layer's core, as mlx-lm holds them."""

    convolution: Any
    a_log: mx.array
    dt_bias: mx.array
    lower_bound: float | None


@dataclass(frozen=True)
class Latent:
    """The resident weights of an MLA layer's core: `kv_b_proj`, split by head."""

    embed: mx.array
    """[heads, latent, key]"""
    unembed: mx.array
    """[heads, value, latent]"""
    scale: float


class Recurrence(Protocol):
    """KDA from its projections [1, rows, ...] to its output before the norm."""

    def make_cache(self) -> Any: ...

    def __call__(self, qkv: mx.array, a: mx.array, b: mx.array, cache: Any) -> mx.array: ...


class Attention(Protocol):
    """MLA in its absorbed form, which never expands the cache.

    `queries` is [1, rows, heads * (key + shared)], and `latent` [1, rows, latent + shared].
    """

    def make_cache(self) -> Any: ...

    def __call__(self, queries: mx.array, latent: mx.array, cache: Any) -> mx.array: ...


class Router(Protocol):
    def __call__(self, x: mx.array) -> Array:
        """The logits [rows, experts], on the host."""


class Backend(Protocol):
    """Whatever reads leased weights is evaluated before the iterator is advanced."""

    name: str
    description: str
    device: mx.Device
    most_rows: int
    """In one pass."""

    def linear(self, x: mx.array, pieces: Iterable[Rows], width: int) -> mx.array: ...

    def experts(
        self, x: mx.array, batches: Iterable[list[Job]], weights: Array, activation: Activation
    ) -> mx.array:
        """Each row's experts, summed by `weights` [rows, top_k] in router order."""

    def glu(self, gate: mx.array, up: mx.array, activation: Activation) -> mx.array: ...

    def router(self, weight: mx.array) -> Router: ...

    def recurrence(self, delta: Delta) -> Recurrence: ...

    def latent_attention(self, latent: Latent) -> Attention: ...


def to_float32(data: Array) -> Array:
    if data.dtype == np.uint16:
        return (data.astype(np.uint32) << 16).view(np.float32)
    return data.astype(np.float32)


def to_mlx(data: Array) -> mx.array:
    """A copy."""
    array = mx.array(data)
    return array.view(mx.bfloat16) if data.dtype == np.uint16 else array


def row_slices(rows: int, step: int) -> Iterator[slice]:
    step = max(1, step)
    return (slice(first, min(rows, first + step)) for first in range(0, rows, step))
