"""Says where the checkout's results differ from the release's."""

from collections.abc import Collection, Iterator

TOLERANCE = 1e-3
ANY = "(any value)"

# They follow the clock, the cache, the choice of drafts, or whether saved state is still valid.
MEASURED = ("stats", "profile", "machine", "seconds")


def without_values(value, keys: Collection[str]):
    """Below each of these keys, at any depth, only the keys of objects are left to compare."""
    if isinstance(value, list):
        return [without_values(each, keys) for each in value]
    if isinstance(value, dict):
        return {k: keys_of(v) if k in keys else without_values(v, keys) for k, v in value.items()}
    return value


def keys_of(value):
    return {key: keys_of(v) for key, v in value.items()} if isinstance(value, dict) else ANY


def differences(released, current, place: str = "") -> Iterator[str]:
    """The checkout may add keys. Floats agree within the tolerance, and all else exactly."""
    if released == ANY:
        return
    if isinstance(released, dict) and isinstance(current, dict):
        for key, value in _corrected(released).items():
            if key in current:
                yield from differences(value, current[key], f"{place}/{key}")
            else:
                yield f"{place}/{key} is missing"
    elif isinstance(released, list) and isinstance(current, list) and len(released) == len(current):
        for index, pair in enumerate(zip(released, current, strict=True)):
            yield from differences(*pair, f"{place}/{index}")
    elif not _is_same(released, current):
        yield f"{place} was {released!r:.300} and is {current!r:.300}"


def _corrected(released: dict) -> dict:
    """The one result of the release that was wrong: it called a whole import `stream`."""
    is_whole = released.get("bytes_in_place") == released.get("bytes_total", -1)
    return (
        released | {"mode": "in place"}
        if is_whole and released.get("mode") == "stream"
        else released
    )


def _is_same(released, current) -> bool:
    if type(released) is float and type(current) in (int, float):
        return released == current or abs(released - current) <= TOLERANCE
    return type(released) is type(current) and released == current
