"""The catalog: which units a checkpoint is cut into, and where their bytes lie."""

import array
import enum
import io
import zipfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
import numpy.typing as npt

from deltafin.tiers.errors import StoreError
from deltafin.tiers.system.files import check_version

VERSION = 1
CATALOG = "catalog.npz"

# The fields `piece` and `extent` are a unit's first rows in those tables.
UNIT = np.dtype(
    [("kind", "u1"), ("layer", "<i4"), ("number", "<i4"), ("piece", "<i8"), ("extent", "<i8")]
)
PIECE = np.dtype(
    [("tensor", "<i4"), ("row", "<i8"), ("rows", "<i8"), ("extent", "<i4"), ("offset", "<i8")]
)
EXTENT = np.dtype([("file", "<i4"), ("offset", "<i8"), ("length", "<i8")])

Indices = npt.NDArray[np.int64]
Table = npt.NDArray[Any]


class Kind(enum.IntEnum):
    RESIDENT = 0
    """Small tensors, which a client copies once."""
    LOOKUP = 1
    """Rows of an embedding, read only when a token names them."""
    MATRIX = 2
    """Rows of the spine's large matrices, in the order in which a pass uses them."""
    EXPERT = 3


class Tensor(NamedTuple):
    """An expert's tensors are named within the expert, so that all experts share the entries."""

    name: str
    dtype: str
    shape: tuple[int, ...]


class TensorRows(NamedTuple):
    """Some rows of a tensor, `offset` bytes into the unit's extent number `extent`."""

    tensor: Tensor
    row: int
    rows: int
    extent: int
    offset: int


class Extent(NamedTuple):
    file: int
    offset: int
    length: int


class _Names(msgspec.Struct):
    version: int
    files: list[str]
    tensors: list[Tensor]


@dataclass(frozen=True)
class Catalog:
    """A unit is its row in `units`, which ends with a row that closes the last unit's ranges."""

    files: list[str]
    tensors: list[Tensor]
    units: Table
    pieces: Table
    extents: Table

    def __len__(self) -> int:
        return len(self.units) - 1

    @cached_property
    def kinds(self) -> list[Kind]:
        members = list(Kind)
        return [members[kind] for kind in self.units["kind"][:-1].tolist()]

    @cached_property
    def layers(self) -> list[int]:
        """Each unit's layer; -1 for what belongs to none."""
        return list(self.units["layer"][:-1].tolist())

    @cached_property
    def sizes(self) -> Indices:
        """Each unit's payload bytes."""
        return self.per_unit(self.extents["length"])

    @property
    def total_bytes(self) -> int:
        return int(self.sizes.sum())

    @cached_property
    def first_expert(self) -> int:
        """The experts are the last units, so this is also how many the spine has."""
        return len(self) - len(self.of_kind(Kind.EXPERT))

    @cached_property
    def expert_size(self) -> int:
        """The mean, since layers may be quantized differently."""
        return self.mean_size(Kind.EXPERT, self.sizes)

    @cached_property
    def expert_ranges(self) -> dict[int, range]:
        """For each layer with experts, their units in the order of their ids."""
        experts = self.of_kind(Kind.EXPERT)
        layers, firsts, counts = np.unique(
            self.units["layer"][experts], return_index=True, return_counts=True
        )
        return {
            int(layer): range(first, first + count)
            for layer, first, count in zip(layers, experts[firsts], counts, strict=True)
        }

    def per_unit(self, per_extent: Indices) -> Indices:
        """Sums a value over each unit's extents."""
        return np.asarray(np.add.reduceat(per_extent, self.units["extent"][:-1]))

    def in_files(self, files: npt.ArrayLike) -> npt.NDArray[np.bool_]:
        """Given a truth for each file, whether each unit has bytes in such a file."""
        return self.per_unit(np.asarray(files, np.int64)[self.extents["file"]]) > 0

    def files_of(self, units: npt.NDArray[np.bool_]) -> npt.NDArray[np.bool_]:
        """Given a truth for each unit, whether each file has bytes of such a unit."""
        files = self.extents["file"][np.repeat(units, np.diff(self.units["extent"]))]
        return np.bincount(files, minlength=len(self.files)) > 0

    def of_kind(self, *kinds: Kind) -> Indices:
        return np.flatnonzero(self.is_of(*kinds))

    def is_of(self, *kinds: Kind) -> npt.NDArray[np.bool_]:
        return np.isin(self.units["kind"][:-1], kinds)

    def mean_size(self, kind: Kind, sizes: Indices) -> int:
        """Of that kind's units, if the units have those sizes. 1 where there are none."""
        own = sizes[self.is_of(kind)]
        return int(own.mean()) if len(own) else 1

    def bytes_of(self, *kinds: Kind) -> int:
        return int(self.sizes[self.of_kind(*kinds)].sum())

    def key(self, unit: int) -> str:
        """The unit's name in files and messages, such as `L3-E7`."""
        kind, layer, number, _, _ = self.units[unit].item()
        name = f"{'RLME'[kind]}{number}"
        return name if layer < 0 else f"L{layer}-{name}"

    def pieces_of(self, unit: int) -> list[TensorRows]:
        first, end = self.units["piece"][unit : unit + 2]
        return [
            TensorRows(self.tensors[tensor], row, rows, extent, offset)
            for tensor, row, rows, extent, offset in self.pieces[first:end].tolist()
        ]

    def extents_of(self, unit: int) -> list[Extent]:
        return list(map(Extent._make, self.extent_rows(unit)))

    def extent_rows(self, unit: int) -> list[tuple[int, int, int]]:
        """As `extents_of` in plain tuples, for what runs at every read."""
        firsts = self._first_extents
        rows: list[tuple[int, int, int]] = self.extents[firsts[unit] : firsts[unit + 1]].tolist()
        return rows

    @cached_property
    def _first_extents(self) -> "array.array[int]":
        return array.array("q", self.units["extent"].tolist())

    def encode(self) -> bytes:
        names, file = msgspec.json.encode(_Names(VERSION, self.files, self.tensors)), io.BytesIO()
        np.savez(
            file,
            names=np.frombuffer(names, np.uint8),
            units=self.units,
            pieces=self.pieces,
            extents=self.extents,
        )
        return file.getvalue()

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with zipfile.ZipFile(path) as archive:
                names, *tables = (
                    read_array(archive, member)
                    for member in ("names", "units", "pieces", "extents")
                )
            header = msgspec.json.decode(names.tobytes(), type=_Names)
        except Exception as error:  # A damaged archive fails in many ways.
            raise StoreError(f"The catalog {path} cannot be read ({error}): try again.") from error
        check_version(path, header.version, VERSION)
        return cls(header.files, header.tensors, *tables)


def read_array(archive: zipfile.ZipFile, name: str) -> Table:
    """Reads the member of an `.npz` whole, because only then is its CRC checked."""
    return np.asarray(np.load(io.BytesIO(archive.read(f"{name}.npy"))))
