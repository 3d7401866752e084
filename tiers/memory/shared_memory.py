"""The memory tier's segments: shared memory that the daemon writes and clients map."""

import _posixshmem  # shm_open itself: `multiprocessing` unlinks what any process attached.
import contextlib
import ctypes
import errno
import os
import sys

from deltafin.tiers.errors import BudgetError
from deltafin.tiers.memory import huge_pages


class Segment:
    """The daemon's side of a segment. `address` is what a client passes to `attach`."""

    def __init__(self, name: str, size: int) -> None:
        self.address = name
        self._descriptor = -1
        try:
            try:
                self._descriptor, self.view = _reserve(_create(name), size)
            except OSError:
                unlink(name)
                if sys.platform != "linux":
                    raise
                # A container's /dev/shm is often 64 MB. Anonymous memory has no such limit.
                self._descriptor, self.view = _reserve(_create_anonymous(name), size)
                os.fchmod(self._descriptor, 0o600)
                self.address = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        except OSError as error:
            unlink(name)
            if self._descriptor >= 0:
                os.close(self._descriptor)
            raise BudgetError(
                f"The system refused shared memory ({error.strerror}): use a smaller --memory."
            ) from error

    def close(self) -> None:
        """The memory is free once every process has dropped its views."""
        if not _is_path(self.address):
            unlink(self.address)
        os.close(self._descriptor)
        self.view = memoryview(b"")


def attach(address: str, name: str, size: int, writable: bool = False) -> memoryview:
    """Maps the segment called `name`. Raises FileNotFoundError if it is gone."""
    flags = os.O_RDWR if writable else os.O_RDONLY
    descriptor = os.open(address, flags) if _is_path(address) else _posixshmem.shm_open(name, flags)
    try:
        # A dead daemon's pid and descriptor can come to mean another file.
        if _is_path(address):
            target = os.readlink(f"/proc/self/fd/{descriptor}")  # noqa: PTH115
            if not target.startswith(f"/memfd:{name.lstrip('/')} "):
                raise FileNotFoundError(errno.ENOENT, "The segment is gone", name)
        return huge_pages.map_shared(descriptor, size, writable)
    finally:
        os.close(descriptor)


def unlink(name: str) -> None:
    with contextlib.suppress(OSError):
        _posixshmem.shm_unlink(name)


def _is_path(address: str) -> bool:
    return address.startswith("/proc/")


def _create(name: str) -> int:
    return int(_posixshmem.shm_open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600))


def _create_anonymous(name: str) -> int:
    """Through libc, since Pythons that were built for any Linux lack `os.memfd_create`."""
    create, closed_on_exec = ctypes.CDLL(None, use_errno=True).memfd_create, 1
    if (descriptor := int(create(name.lstrip("/").encode(), closed_on_exec))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _reserve(descriptor: int, size: int) -> tuple[int, memoryview]:
    try:
        os.ftruncate(descriptor, size)
        view = huge_pages.map_shared(descriptor, size, writable=True)
        huge_pages.request(descriptor, view)
        if hasattr(os, "posix_fallocate"):
            # Else a page beyond the file system's room is a SIGBUS when it is touched.
            os.posix_fallocate(descriptor, 0, size)
    except OSError:
        # The traceback keeps the view, and so would keep its pages beside those of the next try.
        with contextlib.suppress(OSError):
            os.ftruncate(descriptor, 0)
        os.close(descriptor)
        raise
    return descriptor, view
