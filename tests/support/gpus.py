"""Stand-ins for a GPU's parts, on the CPU. They show that the logic is sound, and no more."""

import collections
import contextlib
import ctypes
import functools
import io
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from deltafin.client.kernels import choice, gpu_product, gpu_queue
from deltafin.client.kernels.metal_probe import Adoption
from deltafin.client.store.leases import Leases
from deltafin.tiers.catalog.packed_rows import row_bytes

# Lanes run one after another and lane 0 comes last, so a running total is whole when it is stored.
HARNESS = """
#include <math.h>
#include <stddef.h>
#define auto __auto_type
#define device
#define min(a, b) ((a) < (b) ? (a) : (b))
typedef unsigned uint;
typedef unsigned short ushort;
static struct {{ int x, y, z; }} thread_position_in_grid;
static float totals[64], *total;
static float simd_sum(float value) {{ return *total++ += value; }}
static float as_float(uint bits) {{ return *(float*)&bits; }}
static float as_half(ushort bits) {{
    int power = bits >> 10 & 31;
    float size = ldexpf(bits % 1024 + (power ? 1024 : 0), (power ? power : 1) - 25);
    if (power == 31) size = bits % 1024 ? NAN : INFINITY;
    return bits >> 15 ? -size : size;
}}
static void thread(const float* x, const int* tasks, const unsigned char** buffers, float* y) {{
    {buffers}
    {source}
}}
void run(void* x, void* tasks, void* buffers, float* y, int lanes, int groups, int count) {{
    for (int at = 0; at < lanes * groups * count; at++) {{
        if (at % lanes == 0) __builtin_memset(totals, 0, sizeof totals);
        thread_position_in_grid.x = lanes - 1 - at % lanes;
        thread_position_in_grid.y = at / lanes % groups;
        thread_position_in_grid.z = at / lanes / groups;
        total = totals;
        thread(x, tasks, buffers, y);
    }}
}}
"""


@functools.cache
def _compiled(text):
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder) / "kernel.so")
        flags = "-O1 -w -fno-strict-aliasing -shared -fPIC -xc - -lm -o"
        line = ["cc", *flags.split(), library]
        if (done := subprocess.run(line, input=text, text=True, capture_output=True)).returncode:
            raise RuntimeError(done.stderr)
        return ctypes.CDLL(library).run


def _check_launch(input_names, inputs, grid, threadgroup):
    """What Metal demands of it, and what the kernel's text takes for granted."""
    assert len(input_names) == len(inputs) <= 30
    assert threadgroup[0] == 32 and not np.any(np.remainder(grid, threadgroup))
    assert all(each.size >= 8 and each.dtype == mx.uint8 for each in inputs[2:])
    assert inputs[0].dtype == mx.float32 and inputs[1].size >= 8


def metal_kernel_in_c(name, input_names, output_names, source):
    """As `mx.fast.metal_kernel`, for the product's own text. It reads its inputs at once."""
    names = "".join(f"auto {each} = buffers[{n}];" for n, each in enumerate(input_names[2:]))
    source = source.replace("as_type<float>", "as_float").replace("as_type<half>", "as_half")

    return launcher(input_names, lambda *_: _compiled(HARNESS.format(buffers=names, source=source)))


def launcher(input_names, compiled):
    """`compiled` is told a call's inputs and options, and gives the function that runs its grid."""

    def call(inputs, **options):
        grid, output_shapes = options["grid"], options["output_shapes"]
        _check_launch(input_names, inputs, grid, options["threadgroup"])
        x, tasks, *buffers = map(np.ascontiguousarray, inputs)
        pointers = (ctypes.c_void_p * len(buffers))(*(each.ctypes.data for each in buffers))
        room = np.full(np.prod(output_shapes[0]) + 1024, np.nan, np.float32)
        run = compiled(inputs, options)
        run(x.ctypes, tasks.ctypes, pointers, room.ctypes, *map(int, grid))
        assert np.isnan(room[-1024:]).all()
        return [mx.array(room[:-1024].reshape(output_shapes[0]))]

    return call


def _lazily_unpacked(data, scales, outs, columns, side, misses):
    groups = data[: outs * row_bytes(columns)].reshape(outs, -1, 48).astype(mx.uint32)
    first, word = scales[: 8 * outs].view(mx.uint32).reshape(outs, 2).T[:, :, None]
    codes = mx.concatenate([groups[..., 32:] & 15, groups[..., 32:] >> 4], -1)
    bits = ((word & 255)[..., None] + (codes & 7)) << 8 | (codes & 8) << 12 | groups[..., :32]
    bits = bits.reshape(-1, 2, 2, 8).swapaxes(1, 2).reshape(outs, -1)[:, :columns].reshape(-1)
    entries, numbers = scales[side : side + 4 * misses].view(mx.uint32), mx.arange(misses)
    is_own = (first <= numbers) & (numbers < first + (word >> 8))
    places = is_own.argmax(0) * columns + (entries >> 8)
    places = mx.where(is_own.any(0) & (places < bits.size), places, bits.size)
    bits = mx.pad(bits, (0, 1))
    bits[places] = (entries & 255) << 8 | bits[places] & 255
    return (bits[:-1] << 16).view(mx.float32).reshape(outs, columns)


def _lazily_scaled(format, data, scales, outs, columns, blocks, stride):
    down, across, kind = blocks.to_bytes(3, "little")
    dtype = (mx.bfloat16, mx.float16, mx.float32, mx.uint8)[kind]
    levels = scales[: ((outs - 1 >> down) + 1) * stride * dtype.size].view(dtype).astype(mx.float32)
    levels = (2 ** (levels - 127) if dtype == mx.uint8 else levels).reshape(-1, stride)
    if format == "fp8":
        values = mx.from_fp8(data[: outs * columns], mx.float32)
    else:
        pairs = data[: outs * columns // 2]
        values = mx.stack([pairs & 15, pairs >> 4], -1).astype(mx.float32) - 8
    return (
        values.reshape(outs, -1) * levels[mx.arange(outs) >> down][:, mx.arange(columns) >> across]
    )


def lazy_metal_kernel(name, input_names, output_names, source):
    """The same product in MLX's operations, which like a GPU read only when they are evaluated."""
    format = name.split("_")[2]

    def matrix(data, scales, outs, columns, side, misses):
        if format == "packed":
            return _lazily_unpacked(data, scales, outs, columns, side, misses)
        if format == "mxfp4":
            codes = data[: outs * columns // 2].view(mx.uint32).reshape(outs, -1)
            powers = scales[: outs * columns // 32].reshape(outs, -1)
            return mx.dequantize(codes, powers, mode="mxfp4", dtype=mx.float32)
        if format == "nvfp4":
            codes = data[: outs * columns // 2].view(mx.uint32).reshape(outs, -1)
            levels = scales[: outs * columns // 16].reshape(outs, -1)
            return mx.dequantize(codes, levels, mode="nvfp4", dtype=mx.float32)
        if format in ("fp8", "int4"):
            return _lazily_scaled(format, data, scales, outs, columns, side, misses)
        dtype = {"bf16": mx.bfloat16, "f16": mx.float16, "int8": mx.int8}[format]
        w = data[: outs * columns * dtype.size].view(dtype).reshape(outs, -1).astype(mx.float32)
        return w * scales[: 2 * outs].view(mx.float16)[:, None] if format == "int8" else w

    def call(inputs, grid, threadgroup, output_shapes, output_dtypes):
        _check_launch(input_names, inputs, grid, threadgroup)
        (x, tasks, *buffers), runs = inputs, {}
        for one, at, other, to, outs, *side, first, rows, out, columns, width in tasks.tolist():
            w = matrix(buffers[one][at:], buffers[other][to:], outs, columns, *side)
            if not rows:
                return [w]
            for row in range(rows):
                runs[out + row * width] = w @ x.reshape(-1, columns)[first + row]
        return [mx.concatenate([runs[start] for start in sorted(runs)]).reshape(output_shapes[0])]

    return call


def lazy_product(warn):
    """A `GpuProduct` on `lazy_metal_kernel`, whether or not Metal is patched in."""

    class Lazy(gpu_product.GpuProduct):
        def _is_checked(self, variant):
            with (
                mock.patch.object(mx.metal, "is_available", lambda: True),
                mock.patch.object(mx.fast, "metal_kernel", lazy_metal_kernel),
            ):
                return super()._is_checked(variant)

    return Lazy(warn)


def switch_metal_on(patch, mode=Adoption.READ_ONLY, working_set=10**11):
    """`patch` is as `setattr`. Gives the addresses of the slots that get wrapped."""
    # It builds Metal kernels if it is imported under the patch.
    from mlx_lm.models import kimi_k3  # noqa: F401

    wrapped, grant = [], Leases._lease

    def asarray(slot, copy):
        assert copy is False
        assert slot.ctypes.data % 4096 == len(slot) % 16384 == 0
        wrapped.append(slot.ctypes.data)
        return mx.array(slot)

    device = {"device_name": "a stand-in", "max_recommended_working_set_size": working_set}
    patch(mx.metal, "is_available", lambda: True)
    patch(mx, "device_info", lambda _: device)
    patch(mx, "asarray", asarray)
    patch(choice, "GPU", mx.Device(mx.cpu))
    patch(choice, "probe_adoption", lambda: mode)
    patch(Leases, "_lease", lambda self, message: _following(grant(self, message)))
    return wrapped


def _following(lease):
    if lease.slot.wrapped is not None:
        np.array(lease.slot.wrapped, copy=False)[:] = lease.slot.bytes
    return lease


def read_late(monkeypatch):
    """Work runs only when it is waited for, and an array that wraps a slot follows its lease.

    It has the slot's bytes from the grant on, and NaN from the moment that the lease ends.
    """
    grant, release = Leases._lease, Leases._release

    def released(self, lease):
        release(self, lease)
        if lease.unit not in self.held and lease.slot.wrapped is not None:
            np.array(lease.slot.wrapped, copy=False)[:] = 0xFF

    monkeypatch.setattr(Leases, "_lease", lambda self, message: _following(grant(self, message)))
    monkeypatch.setattr(Leases, "_release", released)
    monkeypatch.setattr(gpu_queue, "start_work", lambda *arrays: None)


class GraphCount:
    """Counts MLX's `nodes`, our kernel's `launches` among them, and the host's `waits`."""

    def __init__(self):
        self.counts = collections.Counter()
        self._evaluate = mx.eval

    def metal_kernel(self, *arguments):
        kernel = metal_kernel_in_c(*arguments)

        def call(inputs, **options):
            self._run(inputs)
            self.counts.update(nodes=1, launches=1)
            return kernel(inputs, **options)

        return call

    @contextlib.contextmanager
    def counting(self):
        def waiting(*arrays):
            self.counts["waits"] += 1
            self._run(arrays)

        self.counts.clear()
        with mock.patch.multiple(mx, eval=waiting, async_eval=lambda *arrays: self._run(arrays)):
            yield self.counts

    @staticmethod
    def rms_norm(x, weight, eps):
        """One node, as on Metal, where the CPU builds nine. Its values do not matter to a count."""
        return mx.softmax(x, axis=-1, precise=True)

    def _run(self, arrays):
        flat = [array for _, array in tree_flatten(list(arrays))]
        mx.export_to_dot(graph := io.StringIO(), *flat)
        self.counts["nodes"] += graph.getvalue().count("shape=rectangle")
        self._evaluate(flat)


@contextlib.contextmanager
def counting_buffers():
    """The bytes that MLX has `allocated` and `freed`, rather than reused, from wait to wait."""
    counts, evaluate, before = collections.Counter(), mx.eval, None

    def look():
        nonlocal before
        mx.synchronize()
        total = mx.get_active_memory() + mx.get_cache_memory()
        if before not in (None, total):
            counts["allocated" if total > before else "freed"] += abs(total - before)
        before = total

    def waiting(*arrays):
        look()
        evaluate(*arrays)
        look()

    with mock.patch.object(mx, "eval", waiting):
        yield counts


def lazy_upload(view, slot):
    """As `Upload`: a copy, which reads the slot only when it is evaluated."""
    if slot.wrapped is None:
        slot.wrapped = mx.array(slot.bytes)
    start = view.ctypes.data - slot.bytes.ctypes.data
    return slot.wrapped[start : start + view.nbytes] ^ mx.array(0, mx.uint8)
