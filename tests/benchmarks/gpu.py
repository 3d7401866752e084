"""The MLX back end on a GPU, on the filled K3-shaped checkpoint, beside what limits it."""

import argparse
import collections
import contextlib
import ctypes
import os
import statistics
import sys
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks import k3_shaped
from benchmarks.measuring import alternating, fresh_home, seconds_of, spread
from deltafin.client import load
from deltafin.client.arrays import MappedSlot
from deltafin.client.profile import Profile
from deltafin.daemon.settings import require_true_float32
from deltafin.tiers.drives import speed
from support.internals import engine_of, forward
from support.running import Notes

MATRIX = 12288, 7168
"""A whole projection of K3, since a launch takes as long as the product with one unit."""
EXPERT = 2048, 7168
PLANS = {
    "drive": ("2GB", "off"),
    "link": ("24GB", "off"),
    "part": ("2GB", "7GB"),
    "kept": ("2GB", "auto"),
}
"""The daemon's memory and the GPU's. Only CUDA has the second."""


def _median_seconds(action, runs=5):
    action()
    return statistics.median(seconds_of(action) for _ in range(runs))


def drive_rate(folder, seconds=3):
    """Random direct reads of 16 MiB, four at a time, as in the fio job of the other benchmarks."""
    return speed.read_speed([speed.sample_of(str(folder), [folder])], seconds)


def link_rate(size=1 << 30):
    """The best of CUDA's own copies of a gigabyte of pinned memory."""
    cuda, context, host, device = ctypes.CDLL("libcuda.so.1"), *(ctypes.c_void_p() for _ in "123")

    def call(name, *arguments):
        assert not getattr(cuda, name)(*arguments), name

    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuMemAllocHost_v2", ctypes.byref(host), ctypes.c_size_t(size))
    call("cuMemAlloc_v2", ctypes.byref(device), ctypes.c_size_t(size))
    copy = "cuMemcpyHtoD_v2", device, host, ctypes.c_size_t(size)
    seconds = min(seconds_of(lambda: call(*copy)) for _ in range(20))
    call("cuMemFreeHost", host)
    call("cuMemFree_v2", device)
    return size / seconds


def products():
    import mlx.core as mx

    from deltafin.client.kernels.gpu_product import GpuProduct
    from deltafin.client.kernels.mlx_products import MlxProducts

    own = MlxProducts(None, GpuProduct(sys.exit))
    pieces = [mx.random.normal(MATRIX).astype(mx.bfloat16) for _ in range(8)]
    ways = [own.resident(w) for w in pieces], [lambda x, w=w: x @ w.T for w in pieces]
    print(f"Microseconds for a BF16 matrix of {pieces[0].nbytes / 1e6:.0f} MB that is on the GPU")
    for rows in (1, 4, 8, 16):
        x = mx.random.normal((rows, MATRIX[1]))
        mx.eval(x, pieces)
        ours, theirs = (
            _median_seconds(lambda: mx.eval([times(x) for times in way])) / len(pieces)  # noqa: B023
            for way in ways
        )
        print(f"  {rows:2} rows: {ours * 1e6:.0f}, against {theirs * 1e6:.0f} for MLX's product")


def packed_products():
    """Our kernel on the same Gaussian matrices, in BF16 and packed, each way in one launch."""
    import mlx.core as mx

    from deltafin.client.kernels.formats import Weight
    from deltafin.client.kernels.gpu_product import GpuProduct
    from deltafin.client.kernels.mlx_products import MlxProducts, prepare
    from deltafin.tiers.catalog.packed_rows import blank_rows, pack_rows
    from support.native import as_stored, in_slot, normal

    own, random, count = MlxProducts(None, GpuProduct(sys.exit)), np.random.default_rng(0), 8
    bits, _ = as_stored(normal(random, *MATRIX) / 50, "bf16")
    pack_rows(bits, packed := blank_rows(*MATRIX, bits.size // 256))

    def table(weight):
        stored, slot, starts = in_slot([weight], [MATRIX[1]])
        # On a device, a unit's copy starts a buffer. The sum makes one in the device's own memory.
        data, starts = slot.bytes[starts[0] :], [start - starts[0] for start in starts]
        slots = [MappedSlot(data, mx.array(data) + 0) for _ in range(count)]
        return own.table([(prepare(stored), n * len(bits), s, starts) for n, s in enumerate(slots)])

    tables = table(Weight("bf16", bits)), table(Weight("packed", *packed))
    print(f"Microseconds for each of {count} matrices of {bits.nbytes / 1e6:.0f} MB in BF16")
    for rows in (1, 4, 16):
        x = mx.array(normal(random, rows, MATRIX[1]))
        steps = [step for each in tables for _, step in own.steps(each, rows)]
        if len({np.array(step(x)).tobytes() for step in steps}) > 1:
            raise SystemExit("The packed product has other bits.")
        times = {step: [] for step in steps}
        for step in alternating(steps, 10):
            seconds = seconds_of(lambda: mx.eval([step(x) for _ in range(10)]))  # noqa: B023
            times[step].append(seconds / 10 / count * 1e6)
        plain, ours = map(statistics.median, times.values())
        print(f"  {rows:2} rows: {ours:.1f} packed, {plain:.1f} plain, {plain / ours:.2f}x")


def format_products():
    """Each quantized format at an expert of DeepSeek's size, checked against float64 and timed."""
    import mlx.core as mx

    from deltafin.client.kernels.gpu_product import GpuProduct
    from deltafin.client.kernels.mlx_products import MlxProducts, prepare
    from support.native import assert_close, in_slot, make_weight, normal

    own, random, count = MlxProducts(None, GpuProduct(sys.exit)), np.random.default_rng(0), 8
    (outs, columns), row_counts = EXPERT, (1, 4, 16, 17, 256)
    print(f"Microseconds for each of {count} matrices {list(EXPERT)}, by rows {row_counts}")
    for kind in ("bf16", "mxfp4", "nvfp4", "int4/32/bf16", "fp8/128/128/f32", "fp8/1/32/u8"):
        weight, exact = make_weight(random, kind, outs, columns)
        stored, slot, starts = in_slot([weight], [columns])
        extents = list(zip(starts, weight[1:], strict=False))
        pieces, times = [], []
        for number in range(count):  # As a device keeps a unit: a buffer for each extent.
            copies = [mx.array(slot.bytes[at : at + array.nbytes]) + 0 for at, array in extents]
            pieces.append((prepare(stored), number * outs, MappedSlot(slot.bytes, copies), starts))
        table = own.table(pieces)
        for rows in row_counts:
            x, steps = normal(random, rows, columns), [step for _, step in own.steps(table, rows)]
            assert_close(np.array(steps[-1](inputs := mx.array(x)))[:, -outs:], x @ exact.T, 1e-5)
            times.append(_median_seconds(lambda: mx.eval([step(inputs) for step in steps])))  # noqa: B023
        print(f"  {kind:16}", *(f"{seconds / count * 1e6:7.0f}" for seconds in times))


@contextlib.contextmanager
def _syncs():
    """Counts the waits after which the GPU has nothing queued."""
    import mlx.core as mx

    count, evaluate = collections.Counter(), mx.eval

    def counting(*arrays):
        count["syncs"] += not sys._getframe(1).f_locals.get("leaving")
        evaluate(*arrays)

    with mock.patch.object(mx, "eval", counting):
        yield count


def answer(folder, name, tokens, limits):
    """Answers twice, so that kernels are compiled and caches full, and times the second."""
    import mlx.core as mx

    backend, notes = "native" if name == "native" else "mlx", Notes()
    memory, on_gpu = PLANS.get(name, PLANS["drive"])
    variables = {"DELTAFIN_GPU_MEMORY": on_gpu} if mx.cuda.is_available() else {}
    prompt = np.random.default_rng(0).integers(0, 256, 84).tolist()
    with (
        mock.patch.dict(os.environ, variables if backend == "mlx" else {}),
        fresh_home(),
        load(folder, memory=memory, backend=backend, observer=notes) as model,
    ):
        engine = engine_of(model)
        store, layers = engine.store, engine.network.layers
        if backend == "native":
            return model.complete(prompt, max_new=tokens).finish().output_ids
        model.complete(prompt, max_new=tokens).finish()
        state, ids, profile = engine.network.make_cache(), [], Profile()

        def advance(fed, profile):
            ids.append(int(forward(engine, fed, state, profile).argmax()))

        first = seconds_of(lambda: advance(prompt, Profile()))
        before = store.delivered.copy()
        with _syncs() as count:
            times = [seconds_of(lambda: advance(ids[-1:], profile)) for _ in range(tokens - 1)]
        moved = store.delivered - before
    if moved["drive"]:  # A drive's speed wanders, so its limit is the best reading so far.
        limits["drive"] = max(limits["drive"], drive_rate(folder), drive_rate(folder))
    drive, whole = moved["drive"] / sum(times), moved.total() / sum(times)
    print(f"## {name}: {notes.said('Back end')} {notes.said('Memory')}", *notes.warned, sep="\n")
    print(f"  {len(prompt)}-token prompt: {first:.2f} s; a new token: {spread(times, 3)} s")
    limit = f"{drive / limits['drive']:.0%} of its {limits['drive'] / 1e9:.1f}"
    print(f"  from the drive: {drive / 1e9:.1f} GB/s, {limit}")
    share = f", {whole / limits['link']:.0%} of the link" if on_gpu == "off" and variables else ""
    print(f"  weights used: {whole / 1e9:.1f} GB/s{share}")
    print(f"  syncs a layer: {count['syncs'] / len(times) / layers:.1f}")
    phases = (f"{phase} {seconds / len(times):.3f}" for phase, seconds in profile.seconds.items())
    print(f"  seconds a token: {', '.join(phases)}")
    print(f"  ids: {ids}", flush=True)
    return ids


def main():
    kernels = {"products": products, "packed": packed_products, "formats": format_products}
    cases = [*kernels, *PLANS, "native"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(cases)}")
    parser.add_argument("--filled", type=Path, help="a checkpoint that k3_shaped made")
    parser.add_argument("--tokens", type=int, default=9)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(cases):
        parser.error(f"there is no case {unknown.pop()}")
    require_true_float32()
    import mlx.core as mx

    if mx.default_device() != mx.gpu:
        sys.exit("MLX has no GPU here.")
    cases = options.cases or cases
    for name in filter(kernels.__contains__, cases):
        kernels[name]()
    if not (plans := [name for name in cases if name not in kernels]):
        return
    with contextlib.ExitStack() as stack:
        folder = options.filled or stack.enter_context(k3_shaped.temporary("filled"))
        limits = {"drive": max(drive_rate(folder) for _ in range(2))}
        limits |= {"link": link_rate()} if mx.cuda.is_available() else {}
        print("Limits:", *(f"{name} {rate / 1e9:.1f} GB/s" for name, rate in limits.items()))
        answers = {tuple(answer(folder, name, options.tokens, limits)) for name in plans}
    if len(answers) != 1:
        sys.exit(f"The ids differ: {answers}")
    print(f"The ids are equal in: {', '.join(plans)}.")


if __name__ == "__main__":
    main()
