"""Compiles a Metal kernel's exact text, as MLX writes it, with Clang's own address spaces.

Clang is not Apple's compiler, and the CPU is no GPU. But a pointer that loses its address space
is an error in both.
"""

import contextlib
import ctypes
import functools
import io
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import mlx.core as mx

from support.gpus import launcher

ZIG = (sys.executable, "-m", "ziglang")
_metal_kernel = mx.fast.metal_kernel

PRELUDE = """
#define device __attribute__((address_space(1)))
#define constant __attribute__((address_space(2)))
typedef __SIZE_TYPE__ size_t;
typedef unsigned char uint8_t;
typedef int int32_t;
typedef unsigned uint;
typedef unsigned short ushort;
typedef _Float16 half;
struct uint3 { uint x, y, z; };
template <class To, class From> To as_type(From bits) { return __builtin_bit_cast(To, bits); }
template <class T> T min(T a, T b) { return a < b ? a : b; }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
// Lanes run one after another and lane 0 comes last, so a running total is whole when it is stored.
static float totals[64], *total;
inline float simd_sum(float value) { return *total++ += value; }
// The one function of the compiler's library that a CPU without F16C needs.
extern "C" float __extendhfsf2(half value) {
    const ushort bits = as_type<ushort>(value);
    const float size = as_type<float>((bits & 0x7fffu) << 13) * 0x1p112f;
    return bits >> 15 ? -size : size;
}
"""
DRIVER = """
struct Any { void* to; template <class T> operator T*() const { return (T*)(size_t)to; } };
extern "C" void run(void* x, void* tasks, void** all, void* y, uint lanes, uint groups, uint n) {
    for (uint at = 0; at < lanes * groups * n; at++) {
        if (at % lanes == 0) __builtin_memset(totals, 0, sizeof totals);
        total = totals;
        const uint3 position{lanes - 1 - at % lanes, at / lanes % groups, at / lanes / groups};
        KERNEL(Any{x}, Any{tasks}, BUFFERS Any{y}, position);
    }
}
"""


def exact_text(definition, inputs, options, capture):
    """MLX prints it while it exports a function, which needs no Metal. `capture` reads stdout."""
    kernel = _metal_kernel(*definition)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        capture()
        mx.export_function(
            f"{folder}/kernel.mlxfn",
            lambda *arrays: kernel(inputs=list(arrays), verbose=True, **options),
            *inputs,
        )
    return capture().split("```")[1]


@functools.cache
def _compiled(text, buffers):
    name = re.search(r"\[\[kernel\]\] void (\w+)", text)[1]
    arguments = "".join(f"Any{{all[{number}]}}, " for number in range(buffers))
    source = PRELUDE + text + DRIVER.replace("KERNEL", name).replace("BUFFERS", arguments)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cpp")).write_text(source)
        flags = "-std=c++17 -O1 -fPIC -fno-strict-aliasing -Wno-unknown-attributes -c -o"
        for line in (
            [*ZIG, "clang", path, *flags.split(), f"{folder}/kernel.o"],
            ["cc", "-shared", f"{folder}/kernel.o", "-lm", "-o", f"{folder}/kernel.so"],
        ):
            if (done := subprocess.run(line, text=True, capture_output=True)).returncode:
                raise RuntimeError(done.stderr)
        return ctypes.CDLL(f"{folder}/kernel.so").run


def metal_kernel_by_clang(capture, *definition):
    """As `mx.fast.metal_kernel`, once it has been given `capture`."""

    def compiled(inputs, options):
        return _compiled(exact_text(definition, inputs, options, capture), len(inputs) - 2)

    return launcher(definition[1], compiled)
