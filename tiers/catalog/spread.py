"""An order that is spread evenly, wherever it is cut."""

import numpy as np

from deltafin.tiers.catalog.units import Indices

_GOLDEN = 0.6180339887498949


def spread(count: int) -> Indices:
    """The numbers below `count`, so that every stretch of them covers the whole range evenly."""
    return np.argsort(np.arange(count) * _GOLDEN % 1)
