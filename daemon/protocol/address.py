"""How a client finds the daemon."""

import contextlib
from collections.abc import Iterator

import msgspec

from deltafin.tiers import errors
from deltafin.tiers.home import Home
from deltafin.tiers.system.files import twice
from deltafin.tiers.system.locks import is_locked
from deltafin.tiers.system.records import checked_fields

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
    with _looking(home):
        return address if address and twice(lambda: is_locked(home.lock)) else None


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
    with _looking(home), contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
        fields = checked_fields(home.address, twice(home.address.read_bytes), None)
        return msgspec.convert(fields, Address)
    return None


@contextlib.contextmanager
def _looking(home: Home) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_denied = isinstance(error, PermissionError)
        remedy = "set DELTAFIN_HOME to your own folder." if is_denied else errors.remedy_for(error)
        raise errors.DaemonError(
            f"Cannot look into {home.run} ({error.strerror}): {remedy}"
        ) from error
