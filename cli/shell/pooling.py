"""Lets a command run on the pool of hosts that `mlx.launch` has started."""

import functools
from typing import Any, cast

from deltafin.cli.shell.flags import SETTINGS, Command, given


def pooled(command: Command) -> Command:
    """Only the first host runs the command. The others take their settings from its flags."""

    @functools.wraps(command)
    def run(**flags: Any) -> None:
        from deltafin.client.pooling.joining import join  # `--help` does not need these.
        from deltafin.daemon.settings import load_settings

        pool = join(lambda: load_settings(**given(flags, SETTINGS)), ends_process=True)
        try:
            command(**flags)
        except SystemExit:
            if pool:
                pool.watchdog.check()  # A server takes the signal after a loss for a plain stop.
            raise

    return cast(Command, run)


def is_pooled() -> bool:
    from deltafin.client.pooling.joining import joined

    return joined() is not None
