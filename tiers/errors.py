"""The failures that a user can act on. Each message is a sentence with the cause and the remedy."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from concurrent.futures import Future


class DeltafinError(Exception):
    """An expected failure."""


class InputError(DeltafinError, ValueError):
    """A setting, prompt or request is not valid."""


class ModelError(DeltafinError):
    """A model is missing, unsupported or malformed."""


class StoreError(DeltafinError):
    """Bytes could not be read, fetched or kept."""


class SlotHeld(StoreError):
    """A drive hangs in a read, and may yet write to the slot. Try again with another slot."""

    def __init__(self, message: str, read: "Future[Any]") -> None:
        super().__init__(message)
        self.read = read
        """The slot is free when this is done."""


class SlotTooSmall(StoreError):
    """A unit was expected to pack and does not, so it needs a larger slot."""


class BudgetError(DeltafinError):
    """The work does not fit in the memory allowed."""


class DaemonError(DeltafinError):
    """The daemon cannot be started or reached."""


class PoolError(DeltafinError):
    """A host of a pool is lost, or does not fit the others."""


@contextlib.contextmanager
def attempt(action: str, remedy: str, file: str = "") -> Iterator[None]:
    """Words an OSError. With `file`, the failing file's name ends the action, or else `file`."""
    try:
        yield
    except OSError as error:
        place = file and f" {error.filename or file}"
        raise StoreError(f"Cannot {action}{place} ({error.strerror}): {remedy}") from error
