"""Groups units into few, large Range requests. No I/O."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from deltafin.tiers.catalog.payload import Starts
from deltafin.tiers.catalog.units import Catalog, Extent
from deltafin.tiers.sizes import MIB

BATCH_BYTES = 36 * MIB  # Two of K3's experts. An interruption costs the batches under way.


@dataclass(frozen=True)
class RangeRequest:
    ranges: list[Extent]
    """To be read into one buffer, end to end."""
    starts: dict[int, Starts]
    """Where each unit's extents then lie in it."""

    @property
    def size(self) -> int:
        return sum(extent.length for extent in self.ranges)


def batches(
    catalog: Catalog, units: Iterable[int], limit: int = BATCH_BYTES
) -> Iterator[RangeRequest]:
    """In the order of the files, so that neighbours share a request."""
    extents = {unit: catalog.extents_of(unit) for unit in units}
    group: dict[int, list[Extent]] = {}
    size = 0
    for unit in sorted(extents, key=extents.__getitem__):
        if group and size + catalog.sizes[unit] > limit:
            yield _merge(group)
            group, size = {}, 0
        group[unit] = extents[unit]
        size += int(catalog.sizes[unit])
    if group:
        yield _merge(group)


def _merge(group: dict[int, list[Extent]]) -> RangeRequest:
    ranges: list[Extent] = []
    places, used = {}, 0
    for extent in sorted(extent for extents in group.values() for extent in extents):
        last = ranges[-1] if ranges else None
        if last and (last.file, last.offset + last.length) == (extent.file, extent.offset):
            ranges[-1] = last._replace(length=last.length + extent.length)
        else:
            ranges.append(extent)
        places[extent] = used
        used += extent.length
    return RangeRequest(ranges, {unit: [places[e] for e in group[unit]] for unit in group})
