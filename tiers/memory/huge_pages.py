"""Puts shared memory on 2 MiB pages, where Linux allows it.

A direct read pins each page of its slot and hands the drive a list of them. With small pages that
takes six times the CPU, and cuts the read into more requests. Linux keeps shared memory on small
pages by default, but since 6.1 it grants large ones to a process that asks with MADV_COLLAPSE.
"""

import ctypes
import mmap
import os
import sys
from functools import cache

import numpy as np

from deltafin.tiers.sizes import MIB

SIZE = 2 * MIB
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25


def map_shared(descriptor: int, size: int, writable: bool) -> memoryview:
    """Maps a file at an address that large pages can have, until its last view is dropped."""
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    if not _apply_to(size):
        return memoryview(mmap.mmap(descriptor, size, prot=protection))
    if os.fstat(descriptor).st_size < size:
        raise ValueError("The file is shorter than its mapping.")
    # Python cannot choose an address. So the file is laid over a part of a larger mapping,
    # whose end then unmaps both.
    room = memoryview(mmap.mmap(-1, size + SIZE, mmap.MAP_PRIVATE, protection))
    view = room[-_address(room) % SIZE :][:size]
    start = _address(view)
    if _libc().mmap(start, size, protection, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) != start:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return view


def request(descriptor: int, view: memoryview) -> None:
    """For a new, empty file and its `map_shared`. What the system refuses stays on small pages."""
    if _apply_to(len(view)):
        whole = len(view) - len(view) % SIZE
        # An empty range is not collapsed, and a full one would be copied.
        for offset in range(0, whole, SIZE):
            os.pwrite(descriptor, b"\0", offset)
        _libc().madvise(_address(view), whole, _MADV_COLLAPSE)


def private(size: int) -> memoryview:
    """A buffer of this process's own, which reads fill as cheaply as they do a slot."""
    room = memoryview(mmap.mmap(-1, size + SIZE, mmap.MAP_PRIVATE))
    view = room[-_address(room) % SIZE :][:size]
    if _apply_to(size):
        view[::SIZE] = bytes(len(view[::SIZE]))
        _libc().madvise(_address(view), size - size % SIZE, _MADV_COLLAPSE)
    return view


def _apply_to(size: int) -> bool:
    return sys.platform == "linux" and mmap.PAGESIZE == 4096 and size >= SIZE


def _address(view: memoryview) -> int:
    return int(np.frombuffer(view, np.uint8).ctypes.data)


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    address, length, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = address, length, number, number, number, ctypes.c_long
    libc.mmap.restype = address
    libc.madvise.argtypes = address, length, number
    return libc
