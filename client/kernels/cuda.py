"""The few things that MLX does not offer on CUDA: pinning memory, and compiling quickly."""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from deltafin.client.arrays import Array

_PORTABLE, _MAPPED, _READ_ONLY = 1, 2, 8  # Flags of cuMemHostRegister.


def pin(data: Array, is_read_only: bool) -> int:
    """Returns the address at which the device sees the data."""
    start, seen = ctypes.c_void_p(data.ctypes.data), ctypes.c_uint64()
    flags = _PORTABLE | _MAPPED | _READ_ONLY * is_read_only
    _call("cuCtxSetCurrent", _context())
    _call("cuMemHostRegister_v2", start, ctypes.c_size_t(data.nbytes), flags)
    try:
        _call("cuMemHostGetDevicePointer_v2", ctypes.byref(seen), start, 0)
    except RuntimeError:
        unpin(data)
        raise
    return seen.value


def unpin(data: Array) -> None:
    """From any thread."""
    with contextlib.suppress(RuntimeError):  # Only a context that is lost refuses.
        _call("cuCtxSetCurrent", _context())
        _call("cuMemHostUnregister", ctypes.c_void_p(data.ctypes.data))


def kernel(name: str, parameters: str, body: str, before: str = "") -> Callable[..., Any]:
    """Takes the arguments of `mx.fast.precompiled_cuda_kernel`: inputs, outputs, then scalars.

    `mx.fast.cuda_kernel` compiles MLX's headers too, for seconds a kernel at every start.
    """
    source = f'{before}\nextern "C" __global__ void {name}({parameters}) {{\n{body}\n}}'
    option = f"--gpu-architecture={mx.device_info(mx.Device(mx.gpu))['architecture']}"
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    _call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), None, 0, None, None)
    try:
        _call("nvrtcCompileProgram", program, 1, (ctypes.c_char_p * 1)(option.encode()))
        _call("nvrtcGetCUBINSize", program, ctypes.byref(size))
        code = ctypes.create_string_buffer(size.value)
        _call("nvrtcGetCUBIN", program, code)
    finally:
        _call("nvrtcDestroyProgram", ctypes.byref(program))
    return functools.partial(
        mx.fast.precompiled_cuda_kernel,
        name=name,
        compiled_source=code.raw,
        ensure_row_contiguous=True,
    )


@functools.cache
def _libraries() -> ctypes.CDLL:
    """MLX's module leads to the driver and the compiler that it was built with."""
    return ctypes.CDLL(mx.__file__)


@functools.cache
def _context() -> ctypes.c_void_p:
    """The one that MLX uses."""
    context, device = ctypes.c_void_p(), ctypes.c_int()
    _call("cuInit", 0)
    _call("cuDeviceGet", ctypes.byref(device), 0)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


def _call(name: str, *arguments: object) -> None:
    function = getattr(_libraries(), name, None)
    if function is None:
        raise RuntimeError(f"CUDA lacks {name}")
    if status := function(*arguments):
        raise RuntimeError(f"error {status} from {name}")
