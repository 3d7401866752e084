"""Joins the pool that `mlx.launch` has started, if it has. One host alone imports no more."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from deltafin.client.mlx_lm_import import import_mlx_lm
from deltafin.daemon.settings import Settings, launch_variables, require_true_float32
from deltafin.tiers.errors import PoolError

if TYPE_CHECKING:
    from deltafin.client.pooling.pool import Pool

_pools: list["Pool"] = []
"""One at most, as MLX has one ring for each process."""


def joined() -> "Pool | None":
    return _pools[0] if _pools else None


def join(settings: Callable[[], Settings], ends_process: bool = False) -> "Pool | None":
    """On every host but the first this never returns: it works until the first has finished."""
    if _pools or not launch_variables():
        return joined()
    from deltafin.client.pooling.rank import find_place

    if not (place := find_place()):
        return None
    if threading.current_thread() is not threading.main_thread():
        # Only a signal ends MLX's wait for a host that never starts.
        raise PoolError("A pool starts only on the main thread: make the first `load` there.")
    require_true_float32()
    import_mlx_lm()
    from deltafin.client.pooling.pool import Pool

    _pools.append(pool := Pool(place, ends_process))
    if pool.parent:
        from deltafin.client.pooling.worker import work

        work(pool, settings)
    return pool
