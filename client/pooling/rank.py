"""Where a process stands among the hosts that `mlx.launch` has started."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from deltafin.daemon.settings import launch_variables
from deltafin.tiers.errors import PoolError
from deltafin.tiers.names.host_share import HostShare

LEADER = 1


@dataclass(frozen=True)
class HostRank:
    """MLX's ring joins only neighbours, so orders go down its two sides from the leader."""

    share: HostShare
    addresses: list[list[str]]
    """Each host's `IP:port` in the ring, one for each connection."""

    @property
    def host(self) -> int:
        return self.share.host

    @property
    def parent(self) -> int | None:
        """The neighbour that gives this host its orders."""
        if self.host == LEADER:
            return None
        side = [LEADER, *next(side for side in self._sides() if self.host in side)]
        return side[side.index(self.host) - 1]

    @property
    def branches(self) -> list[list[int]]:
        """Each neighbour that this host gives orders to, followed by the hosts beyond it."""
        sides = self._sides()
        if self.host != LEADER:
            sides = [side[side.index(self.host) + 1 :] for side in sides if self.host in side]
        return [side for side in sides if side]

    def ip(self, host: int) -> str:
        return self.addresses[host - 1][0].rpartition(":")[0]

    def name(self, host: int) -> str:
        return f"Host {host} of {self.share.hosts} ({self.ip(host)})"

    def _sides(self) -> list[list[int]]:
        hosts = self.share.hosts
        middle = hosts // 2 + 1
        return [list(range(2, middle + 1)), list(range(hosts, middle, -1))]


def find_place() -> HostRank | None:
    """None unless this process is one of several."""
    if not (launch := launch_variables()):
        return None
    rank, hostfile = launch
    if not hostfile:
        raise PoolError("A pool needs MLX's ring back end: use `mlx.launch --backend ring`.")
    try:
        # For a single host, `mlx.launch` writes a blank file.
        text = Path(hostfile).read_bytes().strip() or b"[]"
        addresses = msgspec.json.decode(text, type=list[list[str]])
        if len(addresses) < 2:
            return None
        if not all(own and all(":" in address for address in own) for own in addresses):
            raise ValueError("a host has no IP:port")
        return HostRank(HostShare(int(rank) + 1, len(addresses)), addresses)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise PoolError(
            f"MLX_RANK and MLX_HOSTFILE do not describe a pool ({str(error).rstrip('.')}): "
            "unset them, and start with `mlx.launch`."
        ) from error
