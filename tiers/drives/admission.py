"""Decides whether a full streaming install takes a new expert, and in whose place. No I/O."""

import numpy as np
import numpy.typing as npt

from deltafin.tiers.catalog.payload import Mask

MARGIN = 1.25
"""Without it, two experts of like heat would take turns, and wear the drive for nothing."""


def victim(expert: int, heat: npt.NDArray[np.float32], stored: Mask) -> int | None:
    """The coldest stored expert, if `expert` is clearly hotter."""
    if not stored.any():
        return None
    coldest = int(np.where(stored, heat, np.inf).argmin())
    return coldest if heat[expert] > MARGIN * heat[coldest] else None
