"""How a client finds the daemon."""

import msgspec

from deltafin.tiers import errors
from deltafin.tiers.home import Home
from deltafin.tiers.locks import is_locked


class Address(msgspec.Struct, frozen=True):
    """What a running daemon publishes in its home. Every version keeps these fields."""

    version: int
    pid: int
    epoch: str
    socket: str


def find_daemon(home: Home) -> Address | None:
    """The daemon that holds the home's lock, once it listens."""
    address = read_address(home)
    return address if address and is_locked(home.lock) else None


def read_address(home: Home) -> Address | None:
    try:
        return msgspec.json.decode(home.address.read_bytes(), type=Address)
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        return None
    except OSError as error:
        raise errors.DaemonError(
            f"Cannot look into {home.run} ({error.strerror}): set DELTAFIN_HOME to your own folder."
        ) from error
