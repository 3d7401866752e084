"""Stand-ins for a GPU's parts, on the CPU. They show that the logic is sound, and no more."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import mlx.core as mx
import numpy as np

from deltafin.client.kernels import gpu_queue
from deltafin.client.store.leases import Leases
from deltafin.client.weights import access

# Lanes run one after another and lane 0 comes last, so a running total is whole when it is stored.
HARNESS = """
#include <stddef.h>
#define auto __auto_type
#define fma __builtin_fmaf
static struct {{ int x, y, z; }} thread_position_in_grid;
static float totals[64], *total;
static float simd_sum(float value) {{ return *total++ += value; }}
#define PARAMETERS const float* x, int* x_shape, int x_ndim, \\
    const {element}* w, int* w_shape, int w_ndim, float* y
static void thread(PARAMETERS) {{ {source} }}
void run(PARAMETERS, int lanes, int groups, int tiles) {{
    for (int at = 0; at < lanes * groups * tiles; at++) {{
        if (at % lanes == 0) __builtin_memset(totals, 0, sizeof totals);
        thread_position_in_grid.x = lanes - 1 - at % lanes;
        thread_position_in_grid.y = at / lanes % groups;
        thread_position_in_grid.z = at / lanes / groups;
        total = totals;
        thread(x, x_shape, x_ndim, w, w_shape, w_ndim, y);
    }}
}}
"""


@functools.cache
def _compiled(text):
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder) / "kernel.so")
        line = ["cc", "-O1", "-w", "-shared", "-fPIC", "-xc", "-", "-lm", "-o", library]
        if (done := subprocess.run(line, input=text, text=True, capture_output=True)).returncode:
            raise RuntimeError(done.stderr)
        return ctypes.CDLL(library).run


def metal_kernel_in_c(name, input_names, output_names, source):
    """As `mx.fast.metal_kernel`, for the product. It reads its inputs at once."""

    def call(inputs, grid, threadgroup, output_shapes, output_dtypes):
        assert threadgroup[0] == 32 and not np.any(np.remainder(grid, threadgroup))
        x, w = (
            np.array(each if each.dtype == mx.int8 else each.astype(mx.float32), order="C")
            for each in inputs
        )
        element = "signed char" if w.dtype == np.int8 else "float"
        run = _compiled(HARNESS.format(element=element, source=source))
        room = np.full(np.prod(output_shapes[0]) + 1024, np.nan, np.float32)
        shaped = [(a.ctypes, (ctypes.c_int * a.ndim)(*a.shape), a.ndim) for a in (x, w)]
        run(*shaped[0], *shaped[1], room.ctypes, *map(int, grid))
        assert np.isnan(room[-1024:]).all()
        return [mx.array(room[:-1024].reshape(output_shapes[0]))]

    return call


def lazy_product(warn):
    """As `GpuProduct`, and like the real kernel it reads its inputs only when evaluated."""
    return lambda x, w, _: x @ w.astype(mx.float32).swapaxes(-1, -2) if x.shape[-2] <= 4 else None


def read_late(monkeypatch):
    """Work runs only when it is waited for, and an array that wraps a slot follows its lease.

    It has the slot's bytes from the grant on, and NaN from the moment that the lease ends.
    """
    grant, drop = Leases._lease, Leases.drop

    def granted(self, message):
        lease = grant(self, message)
        if lease.slot.wrapped is not None:
            np.array(lease.slot.wrapped, copy=False)[:] = lease.slot.bytes
        return lease

    def dropped(self, units=None):
        before = dict(self.held)
        drop(self, units)
        for unit, lease in before.items():
            if unit not in self.held and lease.slot.wrapped is not None:
                np.array(lease.slot.wrapped, copy=False)[:] = 0xFF

    monkeypatch.setattr(Leases, "_lease", granted)
    monkeypatch.setattr(Leases, "drop", dropped)
    for module in (gpu_queue, access):
        monkeypatch.setattr(module, "start_work", lambda *arrays: None)


def lazy_upload(view, slot):
    """As `Upload`: a copy, which reads the slot only when it is evaluated."""
    if slot.wrapped is None:
        slot.wrapped = mx.array(slot.bytes)
    start = view.ctypes.data - slot.bytes.ctypes.data
    return slot.wrapped[start : start + view.nbytes] ^ mx.array(0, mx.uint8)
