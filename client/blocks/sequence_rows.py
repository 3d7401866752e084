"""How a layer's attention, which alone tells sequences apart, runs over the rows of several."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import mlx.core as mx

from deltafin.client.kernels.backend import Recurrence
from deltafin.client.kernels.kv_cache import Cache, KVCache, RecurrentState


@dataclass
class SequenceRows:
    """One sequence's rows in one layer."""

    rows: slice
    before: Any
    """The layer's cache, which stays as it is."""
    marks: Sequence[int] = ()
    """Counts of rows, ascending, after which the cache will be asked for."""
    is_tentative: bool = False
    """Whether it may be asked for after any count."""
    after: Callable[[int], Cache] = field(init=False)
    """Set by the layer: the cache after that many of the rows."""


def history_of(span: SequenceRows) -> KVCache:
    """The history that the span's rows are to extend."""
    start: int = span.before.offset
    history: KVCache = span.before.cut(start)
    span.after = lambda count: history.cut(start + count)
    return history


def recur(core: Recurrence, span: SequenceRows, *projections: mx.array) -> mx.array:
    """The recurrence over the span's rows of `projections`, halting at each mark."""
    inputs, rows = [own(array, span) for array in projections], span.rows.stop - span.rows.start
    known, outputs = {0: span.before}, []
    for start, end in pairwise(sorted({0, *span.marks, rows})):
        known[end] = copy.copy(known[start])
        qkv, a, b = (_rows(array, start, end) for array in inputs)
        outputs.append(core(qkv, a, b, known[end]))
    # Copied, since a slice would keep the rows of all the other sequences alive.
    kept = [mx.contiguous(array) for array in inputs] if span.is_tentative else []
    mx.eval(kept)

    def after(count: int) -> RecurrentState:
        state: RecurrentState = copy.copy(known.get(count, known[0]))
        if count not in known:
            known.pop(rows, None)  # Or a rejection would hold three states, and two are planned.
            qkv, a, b = (array[:, :count] for array in kept)
            core(qkv, a, b, state)
        return state

    span.after = after
    return joined(outputs)


def own(array: mx.array, span: SequenceRows) -> mx.array:
    return _rows(array, span.rows.start, span.rows.stop)


def joined(parts: list[mx.array]) -> mx.array:
    return parts[0] if len(parts) == 1 else mx.concatenate(parts, axis=1)


def _rows(array: mx.array, start: int, end: int) -> mx.array:
    return array if end - start == array.shape[1] else array[:, start:end]
