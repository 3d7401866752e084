"""Projects a token's seconds from the bytes that it has to read. No I/O."""

from deltafin.tiers.catalog.units import Catalog, Kind


def seconds_per_token(
    catalog: Catalog,
    top_k: int,
    cache: int,
    speeds: tuple[float, float, float],
    local: float,
    hosts: int = 1,
) -> float:
    """`speeds` are those of the spine, of local experts and of the remote, and `local` is the
    share of experts on the drives. Every expert counts as equally likely, and computing as free.
    With several `hosts`, these are the reads of one.
    """
    spine_speed, expert_speed, remote_speed = speeds
    spine, experts = catalog.bytes_of(Kind.MATRIX) / hosts, catalog.bytes_of(Kind.EXPERT) / hosts
    routed = top_k * len(catalog.expert_ranges) * catalog.expert_size / hosts
    cached = min(1.0, max(0, cache - spine) / experts)
    from_drives, from_remote = max(0.0, local - cached), 1 - max(local, cached)
    return max(0, spine - cache) / spine_speed + routed * (
        from_drives / expert_speed + from_remote / remote_speed
    )
