"""Float32 activations as rows in NumPy, and results in the kind of array that they came in."""

from typing import TypeVar, cast

import mlx.core as mx
import numpy as np

from deltafin.client.arrays import Array

Values = TypeVar("Values", bound=mx.array | Array)


def as_rows(x: mx.array | Array) -> Array:
    """Evaluates the array, and views it without a copy where it is contiguous."""
    return (x if isinstance(x, np.ndarray) else np.ascontiguousarray(x)).reshape(-1, x.shape[-1])


def like(x: Values, rows: mx.array | Array) -> Values:
    shaped = rows.reshape(*x.shape[:-1], rows.shape[-1])
    return cast(Values, shaped if isinstance(x, np.ndarray) else mx.array(shaped))
