"""A home whose daemon several tests share."""

import contextlib

from deltafin.client.control.launch import stop_daemon
from deltafin.tiers.home import Home


@contextlib.contextmanager
def shared_home(tmp_path_factory):
    home = Home(tmp_path_factory.mktemp("home"))
    try:
        yield home
    finally:
        stop_daemon(home)
