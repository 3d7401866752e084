"""Which host of a pool has which unit. Installs on the drives depend on it, so it never changes."""

import numpy as np

from deltafin.tiers.catalog.payload import Mask
from deltafin.tiers.catalog.units import Catalog, Indices, Kind
from deltafin.tiers.names.host_share import HostShare

EVERY_HOST = 0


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


def owned_by(share: HostShare, catalog: Catalog) -> Mask:
    if share.is_whole:
        return np.ones(len(catalog), bool)
    return np.isin(owners(catalog, share.hosts), (EVERY_HOST, share.host))


def installed_for(share: HostShare, catalog: Catalog, has_form: bool) -> Mask:
    """A matrix unit in another form is made from other hosts' originals too, so it takes all."""
    is_matrix = catalog.is_of(Kind.MATRIX)
    return np.asarray(owned_by(share, catalog) | (is_matrix & has_form))
