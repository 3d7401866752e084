"""How a client finds the daemon."""

import msgspec

from deltafin.tiers import errors
from deltafin.tiers.home import Home
from deltafin.tiers.system.locks import is_locked

RELEASE = "0.2.0"
"""The package's version. Reading its metadata would make every command slower."""


class Address(msgspec.Struct, frozen=True):
    """What a running daemon publishes in its home. Every version keeps these fields."""

    version: int
    pid: int
    epoch: str
    socket: str
    release: str = ""
    is_service: bool = False


def find_daemon(home: Home) -> Address | None:
    """The daemon that holds the home's lock, once it listens."""
    address = read_address(home)
    return address if address and is_locked(home.lock) else None


def check_release(address: Address, version: int) -> None:
    """Even with one protocol, an older daemon would ignore what a newer client adds to it."""
    if (address.release, address.version) == (RELEASE, version):
        return
    theirs, ours = address.release or "unknown", RELEASE
    if theirs == ours:
        theirs, ours = f"{theirs} with protocol {address.version}", f"{ours} with {version}"
    remedy = (
        "`deltafind install`, which moves the service to this release"
        if address.is_service
        else "`deltafind stop`, and the next command starts this release"
    )
    raise errors.DaemonError(
        f"The running daemon is release {theirs}, and this is {ours}: run {remedy}."
    )


def read_address(home: Home) -> Address | None:
    try:
        return msgspec.json.decode(home.address.read_bytes(), type=Address)
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        return None
    except OSError as error:
        raise errors.DaemonError(
            f"Cannot look into {home.run} ({error.strerror}): set DELTAFIN_HOME to your own folder."
        ) from error
