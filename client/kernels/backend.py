"""What a back end does, and the plain values that it takes. Activations are float32."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import numpy as np

from deltafin.client.arrays import Array, MappedSlot


class Weight(NamedTuple):
    """A matrix [out, in], whose format shows in the type of `data`.

    Floats, of which uint16 is BF16; uint8 for MXFP4; int8 with a scale for each row; or uint32
    for MLX's affine codes, where a weight is its code times a group's scale, plus its offset.
    """

    data: Array
    scales: Array | None = None
    offsets: Array | None = None
    bias: Array | None = None
    """[out], added to the product."""

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self if array is not None)

    def grouping(self, columns: int) -> tuple[int, int]:
        """An affine matrix's group size and bits, which its arrays alone do not tell."""
        assert self.scales is not None
        return columns // self.scales.shape[1], 32 * self.data.shape[1] // columns


class Rows(NamedTuple):
    """The rows of a matrix from `first` on."""

    first: int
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
    """What reads leased weights is evaluated, or `Pending`, before the iterator is advanced."""

    name: str
    description: str
    device: mx.Device
    most_rows: int
    """In one pass."""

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

    def recurrence(self, delta: KdaWeights) -> Recurrence: ...

    def latent_attention(self, latent: MlaWeights) -> Attention: ...


def to_float32(data: Array) -> Array:
    if data.dtype == np.uint16:
        return (data.astype(np.uint32) << 16).view(np.float32)
    return data.astype(np.float32)


def to_mlx(data: Array) -> mx.array:
    """A copy."""
    array = mx.array(data)
    return array.view(mx.bfloat16) if data.dtype == np.uint16 else array


def to_numpy(array: mx.array) -> Array:
    """A view."""
    return np.asarray(array.view(mx.uint16) if array.dtype == mx.bfloat16 else array)


def row_slices(rows: int, step: int) -> Iterator[slice]:
    step = max(1, step)
    return (slice(first, min(rows, first + step)) for first in range(0, rows, step))
