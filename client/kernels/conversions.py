"""Moves arrays between NumPy, where BF16 is uint16, and MLX."""

from collections.abc import Sequence
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from deltafin.client.arrays import Array

Values = TypeVar("Values", bound=mx.array | Array)


def to_float32(data: Array) -> Array:
    if data.dtype == np.uint16:
        return (data.astype(np.uint32) << 16).view(np.float32)
    return data.astype(np.float32)


def to_mlx(data: Array) -> mx.array:
    """A copy."""
    array = mx.array(data)
    return array.view(mx.bfloat16) if data.dtype == np.uint16 else array


def on_host(array: mx.array | Array) -> Array:
    """Evaluates the array, and views it without a copy where it is contiguous."""
    if isinstance(array, np.ndarray) or array.dtype != mx.bfloat16:
        return np.ascontiguousarray(array)
    return np.ascontiguousarray(array.view(mx.uint16))


def as_rows(x: mx.array | Array) -> Array:
    """As `on_host`, for float32 activations, which it makes [rows, width]."""
    return (x if isinstance(x, np.ndarray) else np.ascontiguousarray(x)).reshape(-1, x.shape[-1])


def like(x: Values, rows: mx.array | Array) -> Values:
    """A result in the kind of array, and with the leading axes, of its input."""
    shaped: Any = rows.reshape((*x.shape[:-1], rows.shape[-1]))
    return shaped if isinstance(x, np.ndarray) else mx.array(shaped)  # type: ignore[return-value]


def detached(view: mx.array | Array) -> mx.array | Array:
    """A copy, since a view would keep alive all of the array that it is a part of."""
    if isinstance(view, np.ndarray):
        return view.copy()
    mx.async_eval(copy := mx.contiguous(view))  # type: ignore[no-untyped-call]
    return copy


def concatenated(parts: Sequence[Values], axis: int) -> Values:
    join: Any = np.concatenate if isinstance(parts[0], np.ndarray) else mx.concatenate
    result: Values = parts[0] if len(parts) == 1 else join(list(parts), axis=axis)
    return result
