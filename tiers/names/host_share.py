"""One host's place in a pool, which names its share of the units."""

import re
from typing import Annotated, Self

import msgspec

from deltafin.tiers.errors import InputError

MOST_HOSTS = 64

_Count = Annotated[int, msgspec.Meta(ge=1, le=MOST_HOSTS)]


class HostShare(msgspec.Struct, frozen=True, array_like=True):
    """Hosts count from 1, in the order of `mlx.launch --hosts`."""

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


WHOLE = HostShare()
