"""A layer of any family, in two halves with its routed experts between them.

A long prompt takes all its chunks through the first half before any goes on, so that each expert
is read once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from deltafin.client.arrays import Array
from deltafin.client.blocks.runtime import Runtime
from deltafin.client.blocks.sequence_rows import SequenceRows
from deltafin.client.profile import Phase

Stream = list[Any]
"""What goes from layer to layer, in MLX or NumPy. The first is the residual stream
[1, rows, hidden]. A second has earlier ones [blocks, rows, hidden], to which a layer only adds."""
Dense = Callable[[Any], Any]


class RoutedRows(NamedTuple):
    """Rows that wait for their experts."""

    x: Any
    """The experts' input."""
    ids: Array
    weights: Array
    shared: Any = None
    """The shared experts' output."""


class Mixture(Protocol):
    def begin(self, x: Any, stream: Stream) -> RoutedRows:
        """`x` is the normed input, which was made of `stream`."""

    def end(self, y: Any, shared: Any) -> Any:
        """The block's output, from the weighted sum of its routed experts'."""


class Halves(Protocol):
    """A layer as a long prompt takes it. See `Layer`."""

    def begin(
        self, stream: Stream, spans: list[SequenceRows]
    ) -> tuple[Stream, RoutedRows | None]: ...

    def end(self, x: Any, y: Any, shared: Any) -> Any: ...


class Layer:
    """A pre-norm layer. `gain` multiplies what each block adds to the residual stream."""

    def __init__(
        self,
        number: int,
        runtime: Runtime,
        attend: Callable[[Stream, list[SequenceRows]], tuple[Stream, Any]],
        mlp: Mixture | Dense,
        gain: float = 1.0,
    ) -> None:
        """`attend` gives the stream after attention, and the normed input of `mlp`."""
        self._number, self._runtime, self._switch = number, runtime, runtime.weights.meter.switch
        self._attend, self._gain = attend, gain
        self._mlp: Any = mlp

    def __call__(self, stream: Stream, spans: list[SequenceRows]) -> Stream:
        stream, routed = self.begin(stream, spans)
        if routed is None:
            return stream
        y = self._runtime.products.experts(self._number, routed.x, routed.ids, routed.weights)
        return [self.end(stream[0], y, routed.shared), *stream[1:]]

    def begin(self, stream: Stream, spans: list[SequenceRows]) -> tuple[Stream, RoutedRows | None]:
        """A layer without routed experts is through with this."""
        self._switch(Phase.ATTENTION)
        stream, x = self._attend(stream, spans)
        self._switch(Phase.EXPERTS)
        if not callable(self._mlp):
            return stream, self._mlp.begin(x, stream)
        return [self._added(stream[0], self._mlp(x)), *stream[1:]], None

    def end(self, x: Any, y: Any, shared: Any) -> Any:
        """The residual stream after the layer, from the one that `begin` gave."""
        return self._added(x, self._mlp.end(y, shared))

    def _added(self, x: Any, y: Any) -> Any:
        return x + (y if self._gain == 1 else y * self._gain)
