"""Compares a checkpoint's tensors with the parameters that its config gives a model."""

from collections.abc import Mapping

from deltafin.tiers.errors import ModelError

Shape = tuple[int, ...]


def first_misfit(given: Mapping[str, Shape], parameters: Mapping[str, Shape]) -> str | None:
    """In words. None if they have the same names and shapes."""
    for name, shape in parameters.items():
        if name not in given:
            return f"it lacks {name}"
        if given[name] != shape:
            return f"{name} has the wrong shape, {list(given[name])} and not {list(shape)}"
    unused = given.keys() - parameters.keys()
    return f"it has no use for {min(unused)}" if unused else None


def check_parameters(given: Mapping[str, Shape], parameters: Mapping[str, Shape]) -> None:
    """A parameter that is missed would keep mlx-lm's random initial values."""
    if why := first_misfit(given, parameters):
        raise mismatch(why)


def mismatch(why: str) -> ModelError:
    return ModelError(
        f"The checkpoint does not match its config.json ({why}): use the publisher's own, or one "
        "that `mlx_lm.convert` wrote."
    )
