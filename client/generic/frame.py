"""Takes mlx-lm's model apart by running it without weights, and noting what it calls."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx.utils import tree_flatten
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.models.mla import MultiLinear
from mlx_lm.models.switch_layers import SwitchGLU, SwitchMLP

from deltafin.client.generic.caches import CacheKind, written
from deltafin.client.generic.graphs import blank, graph_of
from deltafin.client.generic.refusals import FAULTS, UnsupportedError
from deltafin.client.generic.routing import probe, stand_in
from deltafin.client.generic.runs import OWN, Call, Port, PortKind, Run, intercept
from deltafin.client.generic.stock import stock_model

FAR = 1 << 17
"""A position at which sparse attention calls all its modules."""
FEW_ROWS = 16
_CACHE, _HANDED = object(), object()
_PLAIN = (type(None), bool, int, float, str, mx.array)


@dataclass(eq=False)
class FrameLayer:
    number: int
    port: Port
    cache: CacheKind = field(default_factory=lambda: CacheKind(None))
    extras: int | None = None
    """How many values it gives beside the residual stream, if it gives a tuple."""
    linears: list[Port] = field(default_factory=list)
    """In the order of their use."""
    block: Port | None = None
    experts: Port | None = None
    norm: Any = None
    """The module that makes the block's input, if one does."""
    router: Any = None
    """For a block that is handed its choice, the linear layer that scores the experts."""
    top_k: int = 0

    @functools.cached_property
    def signature(self) -> tuple[Any, ...]:
        """Equal for layers that are built alike."""
        modules = self.port.module.named_modules()
        kinds = tuple((path, type(module).__name__) for path, module in modules)
        return kinds, self.cache.windows

    @functools.cached_property
    def expands_cache(self) -> bool:
        """MLA, which for several rows makes keys and values of every position."""
        return any(isinstance(each, MultiLinear) for each in self.port.module.modules())

    def projections(self) -> list[tuple[str, Any]]:
        """The experts' gate, up and down, or their two matrices, with their paths."""
        assert self.experts
        path, module = self.experts.path, self.experts.module
        names = ("fc1", "fc2") if "fc1" in module else ("gate_proj", "up_proj", "down_proj")
        return [(f"{path}.{name}", module[name]) for name in names]


class Frame:
    """Afterwards only layers, experts with their blocks, the embedding and `linears` halt a run."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.model = model = stock_model(config)
        self.config = config
        parameters: dict[str, mx.array] = dict(tree_flatten(model.parameters()))
        self.shapes = {name: each.shape for name, each in parameters.items()}
        if not any(isinstance(each, SwitchGLU | SwitchMLP) for each in model.modules()):
            raise UnsupportedError("mlx-lm's model for it has no SwitchGLU or SwitchMLP of experts")
        made = make_prompt_cache(model)
        self._kinds = [CacheKind(each) for each in made]
        self._ports = _intercepted(model)
        by_module = {id(port.module): port for port in self._ports}
        self.layers = [FrameLayer(n, by_module[id(each)]) for n, each in enumerate(model.layers)]
        self._by_port = {layer.port: layer for layer in self.layers}
        self._ranks = itertools.count()
        self._calls = functools.lru_cache(2 * FEW_ROWS)(self._outline)
        self.embedding: Port
        self.head: Port
        self._inspect()
        self.width, self.vocabulary = self.embedding.shape[1], self.head.shape[0]
        kept = {self.embedding, self.head, *(p for each in self.layers for p in each.linears)}
        for port in self._ports:
            if (
                port.kind in (PortKind.LINEAR, PortKind.EMBEDDING, PortKind.NORM)
                and port not in kept
            ):
                port.release()

    @property
    def linears(self) -> list[Port]:
        """Those that may be stored, with the head and the embedding."""
        ends = dict.fromkeys([self.embedding, self.head])
        return [*ends, *(port for layer in self.layers for port in layer.linears)]

    def keep_resident(self, port: Port) -> None:
        if port in (self.embedding, self.head):
            raise UnsupportedError(f"its catalog does not have {port.path} as a large matrix")
        port.release()
        for layer in self.layers:
            layer.linears = [each for each in layer.linears if each is not port]

    def start(self, layer: FrameLayer, x: mx.array, cache: Any, position: int) -> Run:
        """The layer on rows [1, rows, width], with the masks that the model would give it."""
        # A prompt's masks are too large to keep.
        calls = (self._calls if x.shape[1] <= FEW_ROWS else self._outline)(position, x.shape[1])
        _, args, kwargs, _ = calls[layer.number]
        args = tuple(cache if each is _CACHE else each for each in args[1:])
        kwargs = {key: cache if each is _CACHE else each for key, each in kwargs.items()}
        if layer.extras is None:
            return Run(layer.port.own, x, *args, **kwargs)
        return Run(lambda: layer.port.own(x, *args, **kwargs)[0])

    def enter(self, ids: mx.array) -> mx.array:
        run = Run(self.model, ids, cache=self._caches(0))
        while (call := run.call) and call.port.kind is not PortKind.LAYER:
            run.answer(call.port.stored(*call.args))
        assert call
        x: mx.array = call.args[0]
        return x

    def logits(self, x: mx.array) -> mx.array:
        """From the last layer's output."""

        def answer(call: Call) -> Any:
            if call.port.kind is PortKind.LAYER:
                return _given(self._by_port[call.port], x, None)
            if call.is_linear:
                return call.port.stored.as_linear(*call.args)
            return (
                call.port.stored(*call.args)
                if call.port.kind is PortKind.LINEAR
                else stand_in(call)
            )

        run = Run(self.model, mx.zeros(x.shape[:2], mx.int32), cache=self._caches(0))
        logits: mx.array = run.finish(answer)
        return logits

    def _caches(self, position: int) -> list[Any]:
        return [kind.opened(kind.empty(), position) for kind in self._kinds]

    def _outline(self, position: int, rows: int) -> list[Call]:
        """How the model calls each of its layers."""
        caches, calls = self._caches(position), list[Call]()
        known = set(map(id, caches))
        run = Run(self.model, mx.zeros((1, rows), mx.int32), cache=caches)
        while (call := run.call) and len(calls) < len(self.layers):
            port, args, kwargs, _ = call
            if port.kind is not PortKind.LAYER:
                run.answer(stand_in(call))
                continue
            args = tuple(_CACHE if id(each) in known else each for each in args)
            kwargs = {key: _CACHE if id(each) in known else each for key, each in kwargs.items()}
            calls.append(Call(port, args, kwargs))
            run.answer(_given(self._by_port[port], args[0], None))
        return calls

    def _inspect(self) -> None:
        caches, outside, done = self._caches(FAR), list[Call](), list[FrameLayer]()
        kinds = dict(zip(map(id, caches), self._kinds, strict=True))
        run, x = Run(self.model, mx.zeros((1, 1), mx.int32), cache=caches), None
        while call := run.call:
            if call.port.kind is not PortKind.LAYER:
                outside.append(call)
                run.answer(stand_in(call))
                continue
            if len(outside) != 1 or outside[0].port.kind is not PortKind.EMBEDDING:
                raise UnsupportedError("its layers' input is not one plain embedding of the tokens")
            layer, (first, *others) = self._by_port[call.port], (*call.args, *call.kwargs.values())
            own = [each for each in others if id(each) in kinds]
            is_plain = all(isinstance(each, _PLAIN) or id(each) in kinds for each in others)
            if not is_plain or len(own) > 1 or (done and first is not x) or first.ndim != 3:
                raise UnsupportedError("its layers hand each other more than the residual stream")
            layer.cache = kinds[id(own[0])] if own else layer.cache
            x = self._inspect_layer(layer, call)
            if own and any(each is None or each.dtype != mx.float32 for each in written(own[0])):
                raise UnsupportedError("a layer keeps a state that is not all float32")
            done.append(layer)
            run.answer(_given(layer, x, _HANDED))
        if done != self.layers or len(outside) != 2:
            raise UnsupportedError("it is not an embedding, a row of layers and a head")
        self.embedding, self.head = (call.port for call in outside)
        if self.embedding.is_read or self.head.is_read:
            raise UnsupportedError("mlx-lm's code reads its head's or its embedding's whole matrix")

    def _inspect_layer(self, layer: FrameLayer, call: Call) -> mx.array:
        normed: list[tuple[Port, mx.array]] = []
        inputs: list[mx.array] = []
        last: list[Call] = []

        def answer(call: Call) -> Any:
            port = call.port
            if port.rank < 0:
                port.rank = next(self._ranks)
                layer.linears += [port] * (port.kind is PortKind.LINEAR)
                if last and last[0].port.kind is port.kind and last[0].args[0] is call.args[0]:
                    port.shares_input = last[0].port
            last[:] = [call]
            if port.kind is PortKind.EMBEDDING or (port.kind is PortKind.EXPERTS and layer.experts):
                raise UnsupportedError("a layer has an embedding, or several sets of experts")
            if port.kind is PortKind.NORM:
                normed.append((port, Run(port.own, *call.args, **call.kwargs).finish(stand_in)))
                return normed[-1][1]
            if port.kind is PortKind.BLOCK:
                layer.block, inputs[:] = port, call.args
                layer.norm = next((p.module for p, y in normed if y is inputs[0]), None)
            elif port.kind is PortKind.EXPERTS:
                layer.experts, layer.top_k = port, call.args[1].shape[-1]
            return stand_in(call)

        result = Run(layer.port.own, *call.args, **call.kwargs).finish(answer)
        layer.extras = len(result) - 1 if isinstance(result, tuple) else None
        routers = _routers(layer, inputs) if layer.experts else set()
        if layer.block and layer.experts:
            _try_summing(layer.block, layer.experts, inputs)
        layer.linears = [p for p in layer.linears if not p.is_read and p not in routers]
        x: mx.array = result if layer.extras is None else result[0]
        return x


def _given(layer: FrameLayer, x: mx.array, extra: object) -> Any:
    return x if layer.extras is None else (x, *[extra] * layer.extras)


def _try_summing(block: Port, experts: Port, inputs: list[mx.array]) -> None:
    experts.sums = True
    try:
        Run(block.own, *inputs).finish(stand_in)
    except (*FAULTS, RuntimeError):
        experts.sums = False


def _routers(layer: FrameLayer, inputs: list[mx.array]) -> set[Port]:
    """The linear layers on which the choice depends. They stay resident, for the lookahead."""
    assert layer.block
    block, ports = layer.block, layer.linears
    if len(inputs) > 1:
        shape = layer.projections()[0][1].weight.shape[0], inputs[0].shape[-1]
        found = [port for port in ports if port.shape == shape]
        layer.router = found[-1].module if found else None
        return set(found[-1:])

    def choice(*seeds: mx.array) -> tuple[mx.array]:
        by_port = dict(zip(ports, seeds, strict=False))

        def answer(call: Call) -> Any:
            y = stand_in(call)
            return y if y is OWN else y + by_port.get(call.port, 0)

        return probe(block, [blank(inputs[0].shape) + seeds[-1]], answer)[:1]

    graph = graph_of(choice, [mx.array(0.0) for _ in range(len(ports) + 1)])
    used = {value[0] for operation in graph.operations for value in operation.inputs}
    return {port for port, seed in zip(ports, graph.inputs, strict=False) if seed[0] in used}


def _intercepted(model: Any) -> list[Port]:
    modules = dict(model.named_modules())
    layers = {id(layer) for layer in model.layers}
    ports = [intercept(kind, path, modules[path]) for path, kind in _port_kinds(modules, layers)]
    for port in ports:
        if port.kind in (PortKind.LINEAR, PortKind.EMBEDDING):
            port.shape = port.module["weight"].shape
    return ports


def _port_kinds(modules: dict[str, Any], layers: set[int]) -> Iterator[tuple[str, PortKind]]:
    kinds: dict[Callable[..., Any], PortKind] = {
        Linear: PortKind.LINEAR,
        Embedding: PortKind.EMBEDDING,
    }
    for path, module in modules.items():
        parent = path.rpartition(".")[0]
        if id(module) in layers:
            yield path, PortKind.LAYER
        elif type(module) in kinds:
            yield path, kinds[type(module)]
        elif isinstance(module, SwitchGLU | SwitchMLP):
            if id(modules[parent]) in layers:
                raise UnsupportedError("its experts have no block of their own")
            yield path, PortKind.EXPERTS
            yield parent, PortKind.BLOCK
        elif id(modules.get(parent)) in layers and "Norm" in type(module).__name__:
            yield path, PortKind.NORM
