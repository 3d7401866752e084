"""Times the native kernels at the shapes of Granite, K3 and others.

Only cases whose name holds one of the words are run. Weights rotate through more memory than the
CPU caches, as they do in a model.
"""

import argparse
import itertools
import statistics
import time
from functools import cache, partial

import numpy as np

from deltafin.client.kernels import _native as native
from support.native import expert_work

ROTATION_BYTES = 512 << 20
# The format, the type of its data and the weights in an item, its block, and a scale.
SCALED = {
    "mxfp4": ("mxfp4", np.uint8, 2, (1, 32), np.uint8(121)),
    "nvfp4": ("nvfp4", np.uint8, 2, (1, 16), np.uint8(9)),
    "fp8": ("fp8", np.uint8, 1, (128, 128), np.float32(0.01)),
    "mxfp8": ("fp8", np.uint8, 1, (1, 32), np.uint8(121)),
    "int4": ("int4", np.int32, 8, (1, 32), np.uint16(0x3B00)),
}
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, dtype=np.float32)


@cache
def memory():
    """Bytes that are ordinary numbers whether read as BF16, F16, F32, or codes of 4 or 8 bits."""
    return np.tile(rng.integers(0x38, 0x3E, 1 << 20, np.uint8), ROTATION_BYTES >> 20)


def weights(kind, m, k):
    """Yields weights without end, each from the memory after the last."""
    if kind in SCALED:
        format, dtype, per_item, (down, across), scale = SCALED[kind]
        items, columns = memory().view(dtype), k // per_item
        data = items[: items.size // (m * columns) * m * columns].reshape(-1, m, columns)
        scales = np.full((len(data), m // down, k // across), scale)
        return itertools.cycle(zip(itertools.repeat(format), data, scales))
    if kind.startswith("affine"):
        data = memory().view(np.uint32)
        words = k * int(kind[-1]) // 32
        data = data[: data.size // (m * words) * m * words].reshape(-1, m, words)
        levels = rng.integers(0x3A00, 0x3C00, (2, len(data), m, k // 64), np.uint16)
        return itertools.cycle(zip(itertools.repeat("affine"), data, *levels))
    items = memory().view({"bf16": np.uint16, "f16": np.float16, "f32": np.float32}[kind])
    data = items[: items.size // (m * k) * m * k].reshape(-1, m, k)
    return itertools.cycle((kind, matrix) for matrix in data)


def size(weight):
    return sum(array.nbytes for array in weight[1:])


# Each case returns what to call, the bytes that a call reads, and its multiply-adds.


def matmul(kind, m, k, n):
    source, x, out = weights(kind, m, k), normal(n, k), normal(n, m)
    return lambda: native.matmul(x, next(source), out), size(next(source)), n * m * k


def matmul_heads(m, k, n):
    source, x, out = weights("bf16", 96 * m, k), normal(n, 96, k), normal(n, 96, m)

    def call():
        native.matmul_heads(x, ("bf16", next(source)[1].reshape(96, m, k)), out)

    return call, size(next(source)), n * 96 * m * k


def experts(kind, hidden, k, count, n):
    source, x, out = weights(kind, hidden, k), normal(n, k), normal(n, count, k)
    betas = (4, 25) if kind == "mxfp4" else (0, 0)

    def expert(index):
        gate, up, down = itertools.islice(source, 3)
        down = (down[0], *(array.reshape(len(array) * k // hidden, -1) for array in down[1:]))
        return expert_work(gate, up, down, np.arange(n) * count + index, k)

    expert_bytes = 3 * size(next(source))
    rounds = range(ROTATION_BYTES // (count * expert_bytes))
    calls = itertools.cycle([[expert(index) for index in range(count)] for _ in rounds])
    work = 3 * count * n * hidden * k
    return lambda: native.experts(x, next(calls), out, *betas), count * expert_bytes, work


def attend(heads, groups, dk, dv, length, n):
    q, out = normal(n, heads, dk), normal(n, heads, dv)
    caches = weights("f32", groups * length, dk)

    def call():
        keys = next(caches)[1].reshape(groups, length, dk)
        values = keys[..., :dv] if dv < dk else next(caches)[1].reshape(keys.shape)
        native.attend(q, keys, values, dk**-0.5, out)

    read = 4 * groups * length * (dk if dv < dk else dk + dv)
    return call, read, n * heads * (length - (n - 1) / 2) * (dk + dv)


def glu(n):
    arrays = [normal(n, 6144) for _ in range(3)]
    return partial(native.glu, *arrays, 4, 25), 2 * arrays[0].nbytes, 0


def convolve(n):
    arrays = [normal(rows, 36864) for rows in (n, 4, 3, n)]
    return partial(native.convolve, *arrays), 4 * 36864 * (n + 7), 4 * 36864 * n


def delta_rule(n):
    h, d = 96, 128
    inputs = normal(n, 3, h, d), normal(n, h, d), normal(n, h), normal(h), normal(h, d)
    state, out = normal(h, d, d), normal(n, h, d)
    return (
        partial(native.delta_rule, *inputs, -5, state, state, out),
        state.nbytes,
        3 * n * state.size,
    )


# A name, a case, its shape and the numbers of rows to try.
CASES = [
    ("matmul bf16 512x1024", matmul, ("bf16", 512, 1024), (1, 4, 256)),
    ("matmul bf16 1280x7168", matmul, ("bf16", 1280, 7168), (1, 2, 4, 8, 64)),
    ("matmul bf16 256x33792", matmul, ("bf16", 256, 33792), (1, 4, 64)),
    ("matmul f16 1280x7168", matmul, ("f16", 1280, 7168), (1,)),
    ("matmul f32 1280x7168", matmul, ("f32", 1280, 7168), (1,)),
    ("matmul mxfp4 3072x3584", matmul, ("mxfp4", 3072, 3584), (1, 2, 3, 4, 8, 64)),
    ("matmul affine4 3072x3584", matmul, ("affine4", 3072, 3584), (1, 2, 4, 64)),
    ("matmul affine8 3072x3584", matmul, ("affine8", 3072, 3584), (1, 4, 64)),
    ("matmul affine3 3072x3584", matmul, ("affine3", 3072, 3584), (1, 2)),
    ("matmul affine6 3072x3584", matmul, ("affine6", 3072, 3584), (1, 2)),
    *(
        (f"matmul {kind} 3072x3584", matmul, (kind, 3072, 3584), (1, 4, 64))
        for kind in ("fp8", "mxfp8", "nvfp4", "int4")
    ),
    ("matmul_heads 512x128", matmul_heads, (512, 128), (1, 64)),
    ("matmul_heads 128x512", matmul_heads, (128, 512), (1, 64)),
    ("8 experts of granite", experts, ("bf16", 512, 1024, 8), (1, 64)),
    ("experts granite affine4", experts, ("affine4", 512, 1024, 8), (1, 64)),
    ("1 expert of k3", experts, ("mxfp4", 3072, 3584, 1), (1, 16)),
    ("16 experts of k3", experts, ("mxfp4", 3072, 3584, 16), (1,)),
    ("8 experts of deepseek", experts, ("fp8", 2048, 7168, 8), (1,)),
    ("8 experts of kimi k2.5", experts, ("int4", 2048, 7168, 8), (1,)),
    ("attend granite, T=512", attend, (16, 8, 64, 64, 512), (1, 512)),
    ("attend granite, T=4000", attend, (16, 8, 64, 64, 4000), (1, 64)),
    ("attend mla, T=1000", attend, (96, 1, 576, 512, 1000), (1, 64)),
    ("glu 6144", glu, (), (1, 64)),
    ("convolve", convolve, (), (1, 64)),
    ("delta_rule", delta_rule, (), (1, 64)),
]


def measure(call, seconds):
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times), statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--variant", choices=native.variants(), default=native.selected())
    parser.add_argument("--seconds", type=float, default=0.15, help="spent on each line")
    options = parser.parse_args()
    native.select(options.variant)
    native.set_threads(options.threads)
    print(f"{options.variant}, {options.threads} threads; rates are of the median")
    print(f"{'':26}{'rows':>5}{'best ms':>10}{'median ms':>11}{'GB/s':>8}{'GFLOP/s':>9}")
    for name, case, shape, row_counts in CASES:
        if options.words and not any(word in name for word in options.words):
            continue
        for n in row_counts:
            call, read, work = case(*shape, n)
            best, median = measure(call, options.seconds)
            print(
                f"{name:26}{n:5}{best * 1e3:10.3f}{median * 1e3:11.3f}"
                f"{read / median / 1e9:8.1f}{2 * work / median / 1e9:9.1f}"
            )


if __name__ == "__main__":
    main()
