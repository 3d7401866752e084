"""Runs mlx-lm's code as a coroutine, which halts at each call of a module that we answer for.

So several sequences can each run the unchanged layer, and still share its products.
"""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
from greenlet import getcurrent, greenlet  # type: ignore[import-untyped]

OWN = object()
"""The answer that lets the module's own code run."""


class PortKind(enum.Enum):
    LAYER = enum.auto()
    LINEAR = enum.auto()
    EMBEDDING = enum.auto()
    BLOCK = enum.auto()
    """The module that calls a layer's routed experts."""
    EXPERTS = enum.auto()
    NORM = enum.auto()


@dataclass(eq=False)
class Port:
    """A module whose calls halt the run."""

    kind: PortKind
    path: str
    module: Any
    rank: int = -1
    """Its place in the order of a pass. -1 if no pass calls it."""
    is_read: bool = False
    """Whether other code uses its weight without calling it."""
    shape: tuple[int, ...] = ()
    """Of a linear layer's matrix, or an embedding's."""
    stored: Any = None
    shares_input: "Port | None" = None
    """The linear layer that is called just before this one, if that takes the same array."""
    sums: bool = False
    """Whether all that is done with these experts' outputs is their weighted sum.

    The call then comes at that sum, with the weights as a third argument, and asks for it.
    """

    def own(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).__mro__[1].__call__(self.module, *args, **kwargs)

    def release(self) -> None:
        object.__setattr__(self.module, "__class__", type(self.module).__mro__[1])


class Call(NamedTuple):
    port: Port
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_linear: bool = False
    """An embedding that serves as the head."""


class Run:
    """One that is dropped before its end has no further effect."""

    def __init__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.call: Call | None = None
        """What it waits for. None at its end."""
        self.result: Any = None
        self._greenlet = greenlet(function)
        self._take(self._greenlet.switch(*args, **kwargs))

    def answer(self, value: Any) -> None:
        self._take(self._greenlet.switch(value))

    def finish(self, answer: Callable[[Call], Any]) -> Any:
        while self.call:
            self.answer(answer(self.call))
        return self.result

    def _take(self, value: Any) -> None:
        self.call, self.result = (None, value) if self._greenlet.dead else (value, None)


def intercept(kind: PortKind, path: str, module: Any) -> Port:
    """Only the module's class changes, to a subclass, so other code finds it as it was."""
    port = Port(kind, path, module)
    object.__setattr__(module, "__class__", _halting(type(module)))  # type: ignore[arg-type]
    object.__setattr__(module, "_port", port)
    return port


def _halt(call: Call) -> Any:
    parent: Any = getcurrent().parent
    return parent.switch(call)


class _Outputs:
    """Stands for experts' outputs until they are summed. Any other use of it raises."""

    dtype = mx.float32

    def __init__(self, port: Port, *args: mx.array) -> None:
        self._port, self._args = port, args

    def __mul__(self, weights: mx.array) -> "_Outputs":
        x, ids = self._args
        if weights.shape != (*ids.shape, 1):
            raise ValueError("These are no router's weights.")
        return _Outputs(self._port, x, ids, weights)

    def sum(self, axis: int) -> Any:
        if axis != -2 or len(self._args) != 3:
            raise ValueError("This is no weighted sum of experts.")
        return _halt(Call(self._port, self._args, {}))


@functools.cache
def _halting(base: Any) -> type:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._port.sums:
            return _Outputs(self._port, *args)
        answer = _halt(Call(self._port, args, kwargs))
        return base.__call__(self, *args, **kwargs) if answer is OWN else answer

    def as_linear(self: Any, x: Any) -> Any:
        return _halt(Call(self._port, (x,), {}, is_linear=True))

    def weight(self: Any) -> Any:
        self._port.is_read = True
        return self.__getattr__("weight")

    members = {"__call__": call, "as_linear": as_linear, "weight": property(weight)}
    return type(base.__name__, (base,), members)
