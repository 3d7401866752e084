"""Makes Python on Linux resemble macOS's, in every process that has this folder on its path.

Only Deltafin and its tests are told that the platform is Darwin: libraries would load its code.
With DARWIN_CALLS, the calls that only macOS has are written to that file.
"""

import _posixshmem
import ctypes
import errno
import fcntl
import mmap
import os
import sys
import threading
import types

_ROOT = os.path.abspath(f"{__file__}/../../..")  # noqa: PTH100
_fcntl, _fsync, _shm_open, _ftruncate = fcntl.fcntl, os.fsync, _posixshmem.shm_open, os.ftruncate
_find_symbol = ctypes.CDLL.__getattr__


class _System(types.ModuleType):
    def __new__(cls, *arguments):
        return types.ModuleType(*arguments)  # importlib makes every module with `type(sys)`.

    @property
    def platform(self):
        caller = sys._getframe(1).f_globals
        is_ours = caller.get("__name__", "").startswith("deltafin.")
        return "darwin" if is_ours or caller.get("__file__", "").startswith(_ROOT) else "linux"


def _note(*words):
    if path := os.environ.get("DARWIN_CALLS"):
        with open(path, "a") as file:  # noqa: PTH123
            file.write("\t".join(map(str, words)) + "\n")


def _path_of(descriptor):
    return os.readlink(f"/proc/self/fd/{descriptor}")  # noqa: PTH115


def _control(descriptor, command, *arguments):
    if command == fcntl.F_FULLFSYNC:
        _note("F_FULLFSYNC", _path_of(descriptor))
        _fsync(descriptor)
    return 0 if command in (48, 51) else _fcntl(descriptor, command, *arguments)


def _open_shared(name, *arguments, **options):
    if len(os.fsencode(name)) > 31:
        raise OSError(errno.ENAMETOOLONG, "File name too long", name)
    return _shm_open(name, *arguments, **options)


def _truncate(descriptor, size):
    if _path_of(descriptor).startswith("/dev/shm/") and os.fstat(descriptor).st_size:
        raise OSError(errno.EINVAL, "Invalid argument")
    _ftruncate(descriptor, size)


def _sysctl(name, value, *_):
    with open("/proc/meminfo") as file:  # noqa: PTH123
        pages = {line.split(":")[0]: int(line.split()[1]) // 16 for line in file}
    value._obj.value = {
        b"vm.page_free_count": pages["MemFree"],
        b"vm.page_pageable_external_count": pages["Active(file)"] + pages["Inactive(file)"],
        b"vm.page_pageable_internal_count": pages["Active(anon)"] + pages["Inactive(anon)"],
    }.get(name, 0)


def _symbol(library, name):
    if name == "memfd_create":
        raise AttributeError(name)
    if name == "pthread_set_qos_class_self_np":
        return lambda *arguments: _note(name, threading.current_thread().name, *arguments)
    return _sysctl if name == "sysctlbyname" else _find_symbol(library, name)


for _name in dir(os):
    if _name.lower().startswith(
        ("posix_fadv", "posix_fallocate", "memfd_", "mfd_", "sched_getaff", "sched_setaff")
    ) or _name in ("O_DIRECT", "O_TMPFILE", "O_PATH", "fdatasync"):
        delattr(os, _name)
mmap.PAGESIZE = mmap.ALLOCATIONGRANULARITY = 16384
fcntl.F_NOCACHE, fcntl.F_FULLFSYNC, fcntl.fcntl = 48, 51, _control
_posixshmem.shm_open, os.ftruncate = _open_shared, _truncate
ctypes.CDLL.__getattr__ = _symbol
sys.__class__ = _System
