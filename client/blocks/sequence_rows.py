"""How a layer's attention, which alone tells sequences apart, runs over the rows of several."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from deltafin.client.kernels.backend import Recurrence
from deltafin.client.kernels.conversions import concatenated, detached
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


def recur(core: Recurrence, span: SequenceRows, *projections: Any) -> Any:
    """The recurrence over the span's rows of `projections`, halting at each mark."""
    inputs, rows = [own(array, span) for array in projections], span.rows.stop - span.rows.start
    known, outputs, start = {0: span.before}, [], 0
    for end in sorted({*span.marks, rows} - {0}):
        known[end] = RecurrentState(known[start].arrays)
        qkv, a, b = inputs if end - start == rows else [each[:, start:end] for each in inputs]
        outputs.append(core(qkv, a, b, known[end]))
        start = end
    kept = list(map(detached, inputs)) if span.is_tentative else []

    def after(count: int) -> RecurrentState:
        state = RecurrentState(known.get(count, known[0]).arrays)
        if count not in known:
            known.pop(rows, None)  # Or a rejection would hold three states, and two are planned.
            qkv, a, b = (array[:, :count] for array in kept)
            core(qkv, a, b, state)
        return state

    span.after = after
    return joined(outputs)


def own(array: Any, span: SequenceRows) -> Any:
    rows = span.rows
    return array if rows.stop - rows.start == array.shape[1] else array[:, rows]


def joined(parts: list[Any]) -> Any:
    return concatenated(parts, 1)
