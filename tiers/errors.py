"""The failures that a user can act on. Each message is a sentence with the cause and the remedy."""

import contextlib
import errno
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


GGUF = ".gguf"


def gguf_error(what: str) -> ModelError:
    return ModelError(
        f"{what} is a GGUF file, llama.cpp's format, which Deltafin does not read: use the "
        "model's safetensors, or a conversion for MLX."
    )


@contextlib.contextmanager
def attempt(action: str, remedy: str, file: str = "") -> Iterator[None]:
    """Words an OSError. With `file`, the failing file's name ends the action, or else `file`."""
    try:
        yield
    except OSError as error:
        place = file and f" {error.filename or file}"
        raise StoreError(f"Cannot {action}{place} ({error.strerror}): {remedy}") from error


_REMEDIES = {
    errno.ENOSPC: "free some space",
    errno.EDQUOT: "free some space",
    errno.EIO: "check its drive and cable",
    errno.EROFS: "mount its drive for writing",
    errno.EACCES: "check its permissions",
    errno.EPERM: "check its permissions",
    errno.EMFILE: "raise `ulimit -n`",
}


def remedy_for(error: OSError) -> str:
    return f"{_REMEDIES.get(error.errno or 0, 'check the path')}, and try again."


def explained(error: OSError) -> str:
    """The sentence for a failure that no `attempt` has worded."""
    cause = error.strerror or str(error)
    if error.errno in _REMEDIES:
        place = f"Cannot use {error.filename} ({cause})" if error.filename else cause
        return f"{place}: {remedy_for(error)}"
    return f"{error.filename}: {cause}." if error.filename else f"{cause}."
