"""Which host of a pool has which unit. Installs on the drives depend on it, so it never changes."""

import re
from typing import Annotated, Self

import msgspec
import numpy as np

from deltafin.tiers.catalog import Catalog, Indices, Kind
from deltafin.tiers.errors import InputError
from deltafin.tiers.payload import Mask

MOST_HOSTS = 64
EVERY_HOST = 0

_Count = Annotated[int, msgspec.Meta(ge=1, le=MOST_HOSTS)]


class HostShare(msgspec.Struct, frozen=True, array_like=True):
    """The units of one host. Hosts count from 1, in the order of `mlx.launch --hosts`."""

    host: _Count = 1
    hosts: _Count = 1

    def __post_init__(self) -> None:
        if not 1 <= self.host <= self.hosts <= MOST_HOSTS:
            raise InputError(
                f"There is no share {self}: hosts count from 1, as in 1/2 and 2/2, "
                f"and a pool has {MOST_HOSTS} at most."
            )

    def __str__(self) -> str:
        return f"{self.host}/{self.hosts}"

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:/|of)\s*([0-9]{1,9})\s*", text)
        if not match:
            raise InputError(f"{text!r} is not a share like 1/2, the first host of two.")
        return cls(int(match[1]), int(match[2]))

    @property
    def is_whole(self) -> bool:
        return self.hosts == 1

    def units(self, catalog: Catalog) -> Mask:
        if self.is_whole:
            return np.ones(len(catalog), bool)
        return np.isin(owners(catalog, self.hosts), (EVERY_HOST, self.host))

    def installed(self, catalog: Catalog, with_int8: bool) -> Mask:
        """An int8 unit is rounded from other hosts' originals too, so that takes all of them."""
        is_matrix = catalog.units["kind"][:-1] == Kind.MATRIX
        return np.asarray(self.units(catalog) | (is_matrix & with_int8))


WHOLE = HostShare()


def owners(catalog: Catalog, hosts: int) -> Indices:
    """Each unit's host, or `EVERY_HOST` for a resident one."""
    units = catalog.units[:-1]
    # With the layer, so that a remainder of experts does not always fall to the same hosts.
    found = (units["layer"].astype(np.int64) + units["number"]) % hosts + 1
    found[catalog.of_kind(Kind.RESIDENT)] = EVERY_HOST
    for kind in (Kind.LOOKUP, Kind.MATRIX):
        # Each goes to the host with the fewest bytes so far, so all hosts share each large matrix.
        loads = [0] * hosts
        for unit in catalog.of_kind(kind).tolist():
            lightest = loads.index(min(loads))
            loads[lightest] += int(catalog.sizes[unit])
            found[unit] = lightest + 1
    return np.asarray(found)
