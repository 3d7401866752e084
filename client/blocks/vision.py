"""K3's vision tower and projector, computed a chunk of patches at a time.

Of a whole image only the residuals and one block's keys and values are held. As in the text's
layers, activations stay in NumPy if the back end works there.
"""

import math
from collections.abc import Callable, Generator, Iterator
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn

from deltafin.client.arrays import Array
from deltafin.client.blocks.norms import norm_for
from deltafin.client.images.settings import TowerSettings
from deltafin.client.kernels.backend import GATE, Backend, row_slices
from deltafin.client.kernels.conversions import concatenated, on_host, to_float32, to_mlx
from deltafin.tiers.sizes import MIB

CHUNK = 528
"""Patches. The native kernels take 66 rows at a time, and 48 queries."""
SCORES = 1 << 23
"""In one step of attention. MLX's fused attention would hold the whole square of them on the CPU,
and in float32 on CUDA too."""
EPSILON = 2.0**-23  # PyTorch's default for float32. No config has it.
ROTARY_BASE = 10_000
KERNEL_SCRATCH = 64 * MIB
"""The native kernels' staged rows, or the piece of a matrix that MLX has made float32."""

_EMBED, _ENCODER, _PROJECTOR = "vision_tower.patch_embed", "vision_tower.encoder", "mm_projector"

Layer = Callable[[Any], Any]


def tensor_shapes(settings: TowerSettings) -> dict[str, tuple[int, ...]]:
    width, inner, mlp = settings.width, settings.attention_width, settings.mlp_width
    joined = width * settings.merge**2
    block = {
        "norm0": (width,),
        "wqkv": (3 * inner, width),
        "wo": (width, inner),
        "norm1": (width,),
        "mlp.fc0": (mlp, width),
        "mlp.fc1": (width, mlp),
    }
    shapes = {
        f"{_EMBED}.proj": (width, 3, settings.patch_size, settings.patch_size),
        f"{_EMBED}.pos_emb": (settings.table_height, settings.table_width, width),
        f"{_ENCODER}.final_layernorm": (width,),
        f"{_PROJECTOR}.proj.0": (joined, joined),
        f"{_PROJECTOR}.proj.2": (settings.text_width, joined),
        f"{_PROJECTOR}.post_norm": (settings.text_width,),
    }
    for layer in range(settings.layers):
        shapes |= {f"{_ENCODER}.blocks.{layer}.{name}": shape for name, shape in block.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def working_memory(settings: TowerSettings, backend: Backend, patches: int) -> int:
    """The most that `VisionTower.encode` holds, with its patches and its result."""
    width, inner, pixels = settings.width, settings.attention_width, 3 * settings.patch_size**2
    result = math.ceil(settings.text_width / settings.merge**2)
    # MLX copies a buffer that is written while a GPU still reads it.
    whole = width + max(pixels, (2 if backend.host else 3) * inner, result)
    chunk = 2 * pixels + 6 * width + 8 * inner + 5 * settings.mlp_width + 3 * result
    scores = 0 if backend.host else 3 * min(SCORES, settings.heads * patches**2)
    places = 8  # Each patch's row and column, and what they are made from.
    floats = patches * (whole + places) + min(patches, CHUNK) * chunk + scores
    return 4 * floats + KERNEL_SCRATCH


class _Parts:
    """Makes layers of tensors, and lets go of each tensor once the back end has its copy."""

    def __init__(self, tensors: dict[str, Array], backend: Backend) -> None:
        self._tensors, self._backend = tensors, backend

    def take(self, name: str) -> Array:
        return self._tensors.pop(f"{name}.weight")

    def linear(self, weight: Array) -> Layer:
        matrix = to_mlx(weight.reshape(len(weight), -1))
        mx.eval(matrix)
        return self._backend.resident(matrix)

    def norm(self, name: str, epsilon: float = EPSILON) -> Any:
        weight = to_float32(self.take(name))
        stock = nn.RMSNorm(len(weight), epsilon)
        stock.weight = mx.array(weight)
        return norm_for(stock, self._backend)


class _TowerBlock:
    def __init__(self, parts: _Parts, name: str, settings: TowerSettings, backend: Backend) -> None:
        self._backend, self._heads = backend, settings.heads
        fused = np.split(parts.take(f"{name}.wqkv"), 3)
        self._query, self._key, self._value = map(parts.linear, fused)
        self._out, self._up, self._down = (
            parts.linear(parts.take(f"{name}.{part}")) for part in ("wo", "mlp.fc0", "mlp.fc1")
        )
        self._norm0, self._norm1 = parts.norm(f"{name}.norm0"), parts.norm(f"{name}.norm1")

    def queries(self, x: Any, turns: tuple[Any, Any]) -> Any:
        """[heads, patches, width], as are the keys and values."""
        return _rotated(self._by_head(self._query(self._norm0(x))), *turns)

    def keys_and_values(self, x: Any, turns: tuple[Any, Any]) -> tuple[Any, Any]:
        x = self._norm0(x)
        return _rotated(self._by_head(self._key(x)), *turns), self._by_head(self._value(x))

    def finish(self, x: Any, attended: Any) -> Any:
        x = x + self._out(attended.swapaxes(0, 1).reshape(len(x), -1))
        up = self._up(self._norm1(x))
        # GELU's tanh form is x times a sigmoid, for which the back ends have a kernel.
        steepness = math.sqrt(8 / math.pi)
        gate = up * up
        gate *= 0.044715 * steepness
        gate += steepness
        gate *= up
        return x + self._down(self._backend.glu(gate, up, GATE))

    def _by_head(self, x: Any) -> Any:
        return x.reshape(len(x), self._heads, -1).swapaxes(0, 1)


class VisionTower:
    def __init__(
        self, settings: TowerSettings, tensors: dict[str, Array], backend: Backend
    ) -> None:
        """`tensors` has those of `tensor_shapes`. It is emptied, so that none is held twice."""
        self._settings, self._backend = settings, backend
        self._own: Layer = np.asarray if backend.host else _in_mlx
        parts = _Parts(tensors, backend)
        self._embed = parts.linear(parts.take(f"{_EMBED}.proj"))
        self._table = parts.take(f"{_EMBED}.pos_emb")
        self._blocks = [
            _TowerBlock(parts, f"{_ENCODER}.blocks.{layer}", settings, backend)
            for layer in range(settings.layers)
        ]
        self._final_norm = parts.norm(f"{_ENCODER}.final_layernorm")
        self._up, self._down = (parts.linear(parts.take(f"{_PROJECTOR}.proj.{n}")) for n in (0, 2))
        self._post_norm = parts.norm(f"{_PROJECTOR}.post_norm", settings.projector_ln_eps)

    def encode(self, patches: Array) -> Generator[float, None, Array]:
        """From `Processor.patches` to float32 [rows, text width]. Each step gives the part done.

        The steps depend on the grid alone, so an image always gets the same bits.
        """
        settings, (down, across) = self._settings, patches.shape[:2]
        merge, joined, count = settings.merge, settings.merge**2, down * across
        # Attention does not mind the order, so patches go in that in which they are joined.
        order = np.arange(count).reshape(-1, merge, across // merge, merge).swapaxes(1, 2).ravel()
        rows, columns = np.divmod(order, across)
        size = max(1, min(CHUNK, self._backend.most_rows) // joined) * joined
        chunks = list(row_slices(count, size))

        xs = []
        for chunk in chunks:
            y, x = rows[chunk], columns[chunk]
            embedded = self._embed(self._own(patches[y, x].reshape(len(y), -1)))
            xs.append(_evaluated(embedded + self._own(self._positions(y, down, x, across))))
            yield 0.0
        del patches

        for number, block in enumerate(self._blocks):
            for done in self._through(block, xs, chunks, rows, columns):
                yield (number + done) / (settings.layers + 1)

        result = np.empty((count // joined, settings.text_width), np.float32)
        for chunk in chunks:
            blocks = self._final_norm(xs.pop(0)).reshape(-1, joined * settings.width)
            raised = self._own(nn.gelu(_in_mlx(self._up(blocks))))
            place = slice(chunk.start // joined, chunk.stop // joined)
            result[place] = on_host(self._post_norm(self._down(raised)))
            yield (settings.layers + chunk.stop / count) / (settings.layers + 1)
        return result

    def _through(
        self, block: _TowerBlock, xs: list[Any], chunks: list[slice], rows: Array, columns: Array
    ) -> Iterator[float]:
        """Replaces each chunk's residuals in `xs`."""
        settings, count = self._settings, len(rows)
        shape = settings.heads, count, settings.attention_width // settings.heads
        keys, values = (
            np.empty(shape, np.float32) if self._backend.host else mx.zeros(shape) for _ in range(2)
        )
        for x, chunk in zip(xs, chunks, strict=True):
            turns = self._turns(rows[chunk], columns[chunk])
            keys[:, chunk], values[:, chunk] = block.keys_and_values(x, turns)
            _evaluated(keys), _evaluated(values)
            yield 0.0
        for number, chunk in enumerate(chunks):
            queries = block.queries(xs[number], self._turns(rows[chunk], columns[chunk]))
            attended = yield from self._attend(queries, keys, values, chunk.start / count)
            xs[number] = _evaluated(block.finish(xs[number], attended))
            yield chunk.stop / count

    def _attend(
        self, queries: Any, keys: Any, values: Any, done: float
    ) -> Generator[float, None, Any]:
        """A head's queries pass for grouped heads of the last position, which sees every key."""
        (heads, rows, width), count = queries.shape, keys.shape[1]
        by_head = []
        for some in row_slices(heads, SCORES // (rows * count)):
            outputs, groups = [], some.stop - some.start
            for part in row_slices(rows, SCORES // count):
                asked = queries[some, part].reshape(1, -1, width)
                mixed = self._backend.attend_last(asked, keys[some], values[some], width**-0.5)
                outputs.append(_evaluated(self._own(mixed).reshape(groups, -1, width)))
                yield done
            by_head.append(concatenated(outputs, 1))
        return concatenated(by_head, 0)

    def _positions(self, rows: Array, down: int, columns: Array, across: int) -> Array:
        """The table, resized bilinearly to the grid and read at these places."""
        table = self._table
        terms = (
            to_float32(table[row, column]) * (row_weight * column_weight)
            for row, row_weight in _neighbours(rows, down, table.shape[0])
            for column, column_weight in _neighbours(columns, across, table.shape[1])
        )
        return np.asarray(sum(terms))

    def _turns(self, rows: Array, columns: Array) -> tuple[Any, Any]:
        """Cosines and sines [patches, pairs]. Even pairs turn by the column, odd by the row."""
        width = self._settings.attention_width // self._settings.heads
        frequencies = ROTARY_BASE ** (-np.arange(0, width, 4) / width)
        places = np.stack([columns, rows], axis=-1)[:, None]
        angles = (places * frequencies[:, None]).reshape(len(rows), -1).astype(np.float32)
        return self._own(np.cos(angles)), self._own(np.sin(angles))


def _neighbours(places: Array, count: int, size: int) -> list[tuple[Array, Array]]:
    """Along one axis of a table of `size`, the entries around each of `count`, with weights."""
    at = np.clip((places + 0.5) * size / count - 0.5, 0, size - 1)
    before = at.astype(np.intp)
    part = (at - before).astype(np.float32)[:, None]
    return [(before, 1 - part), (np.minimum(before + 1, size - 1), part)]


def _rotated(x: Any, cos: Any, sin: Any) -> Any:
    """Turns adjacent pairs, and leaves them as two halves, which no score can tell."""
    even, odd = x[..., ::2], x[..., 1::2]
    return concatenated([even * cos - odd * sin, even * sin + odd * cos], -1)


def _in_mlx(x: Any) -> mx.array:
    return x if isinstance(x, mx.array) else mx.array(x)


def _evaluated(x: Any) -> Any:
    """Or MLX would keep every step's temporaries, and do all the work in the last."""
    if isinstance(x, mx.array):
        mx.eval(x)
    return x
