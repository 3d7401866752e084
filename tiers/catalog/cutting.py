"""Cuts a checkpoint into units, from its headers alone."""

import array
import operator
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from deltafin.tiers.catalog.layouts.layout import Layout
from deltafin.tiers.catalog.quantized import (
    CODE_DTYPES,
    COMPANIONS,
    FP8_CODES,
    block_shift,
    companions_of,
    is_unused,
    spine_name,
)
from deltafin.tiers.catalog.safetensors import ITEM_SIZES, Stored
from deltafin.tiers.catalog.units import EXTENT, PIECE, UNIT, Catalog, Kind, Table, Tensor
from deltafin.tiers.errors import ModelError
from deltafin.tiers.sizes import KIB, MIB

SMALLEST_UNIT = 16 * KIB
LARGEST_LOOKUP = MIB  # A token needs one row of it.
MOST_EXTENTS = 4  # Each is a read of its own, and pads every slot by up to two pages.
FLOATS = ("BF16", "F16", "F32")

_place = operator.attrgetter("file", "offset")
_signature = operator.attrgetter("name", "dtype", "shape")

Rows = tuple[Stored, int, int]
"""A stored tensor, the first of some of its rows, and their number."""


@dataclass
class _Sorted:
    """A checkpoint's tensors by what they are to become. Keys are layers, -1 for none."""

    resident: dict[int, list[Stored]] = field(default_factory=lambda: defaultdict(list))
    matrices: dict[int, dict[int, Stored]] = field(default_factory=lambda: defaultdict(dict))
    experts: dict[tuple[int, int], list[Stored]] = field(default_factory=lambda: defaultdict(list))
    ends: dict[str, Stored] = field(default_factory=dict)
    companions: dict[str, list[Stored]] = field(default_factory=dict)
    """The scales and offsets of each quantized matrix."""


def cut(layout: Layout, files: list[str], tensors: Iterable[Stored], name: str) -> Catalog:
    found = _sort(layout, tensors, name)
    _check_whole(layout, found, name)
    _claim_companions(found, name)
    # Spine units take the size of an expert, so that one slot size serves both.
    expert_size = max(sum(part.length for part in parts) for parts in found.experts.values())
    size = max(expert_size, SMALLEST_UNIT)

    tables, beside = Tables(), found.companions
    for layer, small in sorted(found.resident.items()):
        tables.add_all(Kind.RESIDENT, layer, fill_units(sorted(small, key=_place), size))
    if layout.head != layout.embedding:
        lookup = fill_units([found.ends[layout.embedding]], min(size, LARGEST_LOOKUP), beside)
        tables.add_all(Kind.LOOKUP, -1, lookup)
    for layer, by_use in sorted(found.matrices.items()):
        in_order = [by_use[use] for use in sorted(by_use)]
        tables.add_all(Kind.MATRIX, layer, fill_units(in_order, size, beside))
    tables.add_all(Kind.MATRIX, -1, fill_units([found.ends[layout.head]], size, beside))
    for layer in layout.expert_layers:
        experts = (sorted(found.experts[layer, i], key=_place) for i in range(layout.experts))
        whole = ([(part, 0, _row_count(part)) for part in parts] for parts in experts)
        tables.add_all(Kind.EXPERT, layer, whole)
    return tables.catalog(files)


def _row_count(tensor: Stored) -> int:
    return tensor.shape[0] if tensor.shape else 1


def _sort(layout: Layout, tensors: Iterable[Stored], name: str) -> _Sorted:
    found = _Sorted()
    uses = {matrix: use for use, matrix in enumerate(layout.matrices)}
    spine: set[str] = set()
    shapes: dict[tuple[int, ...], tuple[int, ...]] = {}
    for tensor in tensors:
        if is_unused(tensor.name):
            continue
        match = layout.layer.fullmatch(tensor.name)
        layer, rest = (int(match[1]), match[2]) if match else (-1, "")
        if not layout.is_wanted(tensor.name) or layer >= layout.layers or not tensor.length:
            continue
        # A client could not tell scales in FP8, as NVIDIA's formats have, from exponents.
        is_fp8_scale = tensor.dtype == FP8_CODES and tensor.name.endswith(COMPANIONS)
        if tensor.dtype not in ITEM_SIZES or is_fp8_scale:
            raise _unsupported(name, tensor)
        if expert := layout.expert.fullmatch(rest):
            if expert.groupdict().get("id") is None:
                for number, part in enumerate(_unstack(tensor, expert["part"], layout, name)):
                    found.experts[layer, number].append(part)
            else:
                # One object for each name and shape that thousands of experts have in common.
                tensor.name, tensor.dtype = sys.intern(expert["part"]), sys.intern(tensor.dtype)
                tensor.shape = shapes.setdefault(tensor.shape, tensor.shape)
                found.experts[layer, int(expert["id"])].append(tensor)
            continue
        tensor.name, rest = spine_name(tensor.name, tensor.dtype), spine_name(rest, tensor.dtype)
        if tensor.name in spine:
            raise _mismatch(name, f"it has {tensor.name} twice")
        spine.add(tensor.name)
        is_end = tensor.name in (layout.embedding, layout.head)
        if not is_end and rest not in uses:
            found.resident[layer].append(tensor)
        elif tensor.dtype not in (*FLOATS, *CODE_DTYPES) or len(tensor.shape) != 2:
            raise _unsupported(name, tensor)
        elif is_end:
            found.ends[tensor.name] = tensor
        else:
            found.matrices[layer][uses[rest]] = tensor
    return found


def _claim_companions(found: _Sorted, name: str) -> None:
    """Takes them from among the resident tensors, where no layout's names leave them."""
    small = {each.name: (each, group) for group in found.resident.values() for each in group}
    in_layers = (matrix for by_use in found.matrices.values() for matrix in by_use.values())
    for matrix in (*found.ends.values(), *in_layers):
        if matrix.dtype not in CODE_DTYPES:
            continue
        own = [small[each] for each in companions_of(matrix.name, matrix.dtype) if each in small]
        if not own or not all(_serves(each, matrix) for each, _ in own):
            raise _mismatch(name, f"the scales of {matrix.name} are missing or misshapen")
        found.companions[matrix.name] = [each for each, _ in own]
        for each, resident in own:
            resident.remove(each)


def _serves(companion: Stored, matrix: Stored) -> bool:
    if matrix.dtype == FP8_CODES:
        return block_shift(matrix.shape[0], _row_count(companion)) is not None
    return companion.shape[:-1] == matrix.shape[:1]


def _unstack(tensor: Stored, part: str, layout: Layout, name: str) -> Iterator[Stored]:
    if tensor.shape[:1] != (layout.experts,):
        raise _mismatch(name, f"{tensor.name} does not hold {layout.experts} experts")
    length = tensor.length // layout.experts
    for offset in range(tensor.offset, tensor.offset + tensor.length, length):
        yield Stored(part, tensor.dtype, tensor.shape[1:], tensor.file, offset, length)


def _check_whole(layout: Layout, found: _Sorted, name: str) -> None:
    for end in (layout.embedding, layout.head):
        if end not in found.ends:
            raise _mismatch(name, f"it lacks {end}")
    if not layout.expert_layers:
        raise ModelError(f"{name} is a dense model: Deltafin runs mixture-of-experts models.")
    if not found.experts:
        raise ModelError(
            f"{name} has no experts under its family's names: use the publisher's checkpoint, "
            "or one that `mlx_lm.convert` wrote."
        )
    for layer in layout.expert_layers:
        first = None  # Layers may be quantized differently.
        for number in range(layout.experts):
            signature = sorted(map(_signature, found.experts.get((layer, number), ())))
            first = first or signature
            if not signature or signature != first:
                why = f"expert {number} of layer {layer} is missing or unlike the others"
                raise _mismatch(name, why)


def fill_units(
    tensors: list[Stored], size: int, companions: Mapping[str, list[Stored]] | None = None
) -> Iterator[list[Rows]]:
    """Fills units of at most `size` bytes with the tensors' rows, in order.

    The same rows of a tensor's companions go with it, and their extents count as one with its own.
    Where a row of those serves a block of rows, the tensor is cut only between blocks.
    """
    unit: list[Rows] = []
    room, extents, end = size, 0, (-1, -1)
    for tensor in tensors:
        total = _row_count(tensor)
        parts = [tensor, *(companions or {}).get(tensor.name, ())]
        width = -(-sum(part.length for part in parts) // total)
        shifts = [block_shift(total, _row_count(part)) or 0 for part in parts]
        block = 1 << shifts[-1] if _row_count(parts[-1]) > 1 else 1
        row = 0
        while row < total:
            joins = end == _place(tensor) and (size - room) % 8 == 0
            # A sliver costs a multiplication of its own, and saves almost nothing.
            sliver = (total - row) * width > room and room < max(block * width, size // 16)
            if unit and (sliver or (extents == MOST_EXTENTS and not joins)):
                yield unit
                unit, room, extents, joins = [], size, 0, False
            rows = total - row
            if rows * width > room:
                rows = min(rows, max(1, room // (block * width)) * block)
            for part, shift in zip(parts, shifts, strict=True):
                unit.append((part, row >> shift, (row + rows - 1 >> shift) - (row >> shift) + 1))
            row += rows
            room -= rows * width
            extents += not joins
            end = (tensor.file, tensor.offset + row * width) if len(parts) == 1 else (-1, -1)
    if unit:
        yield unit


class Tables:
    """The catalog's tables as they grow, with no Python object for each row."""

    def __init__(self) -> None:
        self._tensors: dict[tuple[str, str, tuple[int, ...]], int] = {}
        self._units = array.array("q")
        self._pieces = array.array("q")
        self._extents = array.array("q")

    def add_all(self, kind: Kind, layer: int, units: Iterable[list[Rows]]) -> None:
        for number, unit in enumerate(units):
            self._open_unit(kind, layer, number)
            extent, file, start, end = -1, -1, 0, 0
            for stored, row, rows in unit:
                width = stored.length // _row_count(stored)
                offset = stored.offset + row * width
                # Readers align each extent to 8 bytes, and so each piece in it.
                if (stored.file, offset) != (file, end) or (offset - start) % 8:
                    extent, file, start = extent + 1, stored.file, offset
                    self._extents.extend((file, start, 0))
                end = offset + rows * width
                self._extents[-1] = end - start
                tensor = self._tensors.setdefault(_signature(stored), len(self._tensors))
                self._pieces.extend((tensor, row, rows, extent, offset - start))

    def _open_unit(self, kind: int, layer: int, number: int) -> None:
        firsts = len(self._pieces) // len(PIECE.descr), len(self._extents) // len(EXTENT.descr)
        self._units.extend((kind, layer, number, *firsts))

    def catalog(self, files: list[str]) -> Catalog:
        self._open_unit(0, 0, 0)
        return Catalog(
            files,
            [Tensor(*tensor) for tensor in self._tensors],
            _table(self._units, UNIT),
            _table(self._pieces, PIECE),
            _table(self._extents, EXTENT),
        )


def _table(values: "array.array[int]", dtype: np.dtype[np.void]) -> Table:
    columns = np.frombuffer(values, np.int64).reshape(-1, len(dtype.descr)).T
    return np.asarray(np.rec.fromarrays(list(columns), dtype=dtype)).view(dtype)


def _mismatch(name: str, why: str) -> ModelError:
    return ModelError(f"{name} does not match its config.json ({why}): download it again.")


def _unsupported(name: str, tensor: Stored) -> ModelError:
    return ModelError(
        f"{name} stores {tensor.name} as {tensor.dtype} {list(tensor.shape)}, "
        "which is not supported: use the original checkpoint."
    )
