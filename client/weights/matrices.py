"""The large matrices of a catalog, and the units that each is cut into."""

from dataclasses import dataclass, field

from deltafin.client.arrays import Array
from deltafin.client.kernels.formats import (
    COMPANIONS,
    PACKED,
    Weight,
    formats_among,
    stand_in,
    weight_in,
)
from deltafin.tiers.catalog.payload import Mask
from deltafin.tiers.catalog.units import Catalog, Kind, Tensor


@dataclass
class Matrix:
    """A large matrix, cut by rows. In a pool, it lists only this host's units."""

    tensor: Tensor
    form: Weight
    """Stand-ins for the whole of its arrays."""
    name: str
    """Of its module."""
    units: list[int] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    """The first row in each unit."""
    ends_last_unit: bool = False


def matrices_of(catalog: Catalog, owned: Mask) -> dict[str, Matrix]:
    """By their tensors' names."""
    matrices: dict[str, Matrix] = {}
    for unit in catalog.of_kind(Kind.LOOKUP, Kind.MATRIX).tolist():
        pieces = [p for p in catalog.pieces_of(unit) if not p.tensor.name.endswith(COMPANIONS)]
        for piece in pieces:
            if (matrix := matrices.get(piece.tensor.name)) is None:
                name = piece.tensor.name.removesuffix(".weight")
                form = weight_in(stand_ins(catalog, unit), name)
                matrix = matrices[piece.tensor.name] = Matrix(piece.tensor, form, name)
            if owned[unit]:
                matrix.units.append(unit)
                matrix.rows.append(piece.row)
                matrix.ends_last_unit = piece is pieces[-1]
    return matrices


def stand_ins(catalog: Catalog, unit: int) -> dict[str, Array]:
    """For the whole of each tensor that the unit has a part of."""
    return {piece.tensor.name: stand_in(piece.tensor) for piece in catalog.pieces_of(unit)}


def formats_of(catalog: Catalog, matrices: dict[str, Matrix], is_packed: bool) -> set[str]:
    """Those of the large matrices and the experts, some of which may be packed in the cache."""
    found = {matrix.form.format for matrix in matrices.values()}
    for units in catalog.expert_ranges.values():
        found |= formats_among(stand_ins(catalog, units[0]))
    return found | {PACKED} if is_packed else found
