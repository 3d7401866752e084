"""Inputs for the native kernels with their exact values, and ways to compare results."""

import itertools

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from deltafin.client.arrays import MappedSlot
from deltafin.client.kernels import _native as native
from deltafin.client.kernels.backend import PlacedWeight
from deltafin.client.kernels.formats import Weight
from deltafin.tiers.catalog.packed_rows import blank_rows, pack_rows

PLAIN_FORMATS = ["bf16", "f16", "f32"]
# Bits, group size and the type of the scales.
AFFINE_FORMATS = ["2/128/bf16", "3/64/f16", "4/64/bf16", "5/32/f32", "6/64/bf16", "8/32/f16"]
# The rows and columns of a block, and the type of its scale.
FP8_FORMATS = ["fp8/16/128/f32", "fp8/1/32/u8", "fp8/1/65536/bf16"]
FORMATS = [*PLAIN_FORMATS, "packed", "mxfp4", "int8", *AFFINE_FORMATS, *FP8_FORMATS]
FORMATS += ["nvfp4", "int4/32/bf16"]
CODES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_SIZES = [n / 512 if n < 8 else (1 + n % 8 / 8) * 2.0 ** (n // 8 - 7) for n in range(127)]
E4M3 = np.outer([1, -1], [*_SIZES, np.nan]).ravel()


def normal(rng, *shape):
    return rng.standard_normal(shape, dtype=np.float32)


def blank(*shape):
    return np.full(shape, np.nan, np.float32)


def as_stored(values, kind):
    """Float32 values in a plain format, and exactly what they become."""
    if kind == "bf16":
        data = (values.view(np.uint32) >> 16).astype(np.uint16)
        return data, (data.astype(np.uint32) << 16).view(np.float32).astype(float)
    data = values.astype(np.float16 if kind == "f16" else np.float32)
    return data, data.astype(float)


def pack_codes(codes, bits):
    """Each row as one run of bits, lowest first."""
    run = codes[..., None] >> np.arange(bits) & 1
    run = run.reshape(len(codes), codes.shape[1] * bits)
    return np.packbits(run, axis=-1, bitorder="little").view(np.uint32)


def _make_affine(rng, kind, m, k):
    bits, group, plain = int(kind[0]), *kind.split("/")[1:]
    codes, middles = rng.integers(0, 1 << bits, (m, k)), normal(rng, m, k // int(group))
    middles /= np.float32(max(k, 1) ** 0.5)
    scales, steps = as_stored(middles / np.float32(1 << bits - 1), plain)
    offsets, starts = as_stored(-middles, plain)
    steps, starts = (np.repeat(each, int(group), axis=1) for each in (steps, starts))
    return Weight("affine", pack_codes(codes, bits), scales, offsets), codes * steps + starts


def _make_fp8(rng, kind, m, k):
    _, down, across, plain = kind.split("/")
    codes = rng.choice(np.flatnonzero(~np.isnan(E4M3)), (m, k)).astype(np.uint8)
    shape = -(-m // int(down)), -(-k // int(across))
    if plain == "u8":
        scales = rng.integers(113, 119, shape, np.uint8)
        exact = 2.0 ** (scales - 127.0)
    else:
        scales, exact = as_stored(rng.uniform(1e-4, 1e-3, shape).astype("f"), plain)
    exact = exact[np.arange(m) // int(down)][:, np.arange(k) // int(across)]
    return Weight("fp8", codes, scales), E4M3[codes] * exact


def _make_int4(rng, kind, m, k):
    _, group, plain = kind.split("/")
    codes = rng.integers(0, 16, (m, k))
    scales, exact = as_stored(normal(rng, m, k // int(group)) / np.float32(99), plain)
    weight = Weight("int4", pack_codes(codes, 4).view(np.int32), scales)
    return weight, (codes - 8) * exact.repeat(int(group), 1)


def packed(bits):
    """The same matrix as a weight, with a side list that has room for anything."""
    rows = blank_rows(*bits.shape, bits.size + 2)
    used = pack_rows(bits, rows) if bits.size else 0
    return Weight("packed", rows.groups, rows.row_index, rows.side[: used + 2])


def wide_bf16(rng, m, k):
    """Some weights are zero or tiny, which no code of their row stands for."""
    scales = rng.choice(np.float32([1, 1e-9, 0]), (m, k), p=[0.98, 0.01, 0.01])
    return as_stored(normal(rng, m, k) * scales / np.float32(max(k, 1) ** 0.5), "bf16")


def make_weight(rng, kind, m, k):
    """A weight and its exact values."""
    if kind == "packed":
        bits, exact = wide_bf16(rng, m, k)
        return packed(bits), exact
    if "/" in kind:
        make = {"fp8": _make_fp8, "int4": _make_int4}.get(kind.split("/")[0], _make_affine)
        return make(rng, kind, m, k)
    if kind == "nvfp4":
        codes, scales = rng.integers(0, 16, (m, k)), rng.integers(1, 24, (m, k // 16), np.uint8)
        data = pack_codes(codes, 4).view(np.uint8)
        return Weight(kind, data, scales), CODES[codes] * E4M3[scales].repeat(16, 1)
    if kind == "mxfp4":
        data = rng.integers(0, 256, (m, k // 2), np.uint8)
        scales = rng.integers(119, 124, (m, k // 32), np.uint8)
        codes = np.stack([data & 15, data >> 4], axis=-1).reshape(m, k)
        return Weight(kind, data, scales), CODES[codes] * np.repeat(
            2.0 ** (scales - 127.0), 32, axis=1
        )
    if kind == "int8":
        data = rng.integers(-128, 128, (m, k), np.int8)
        scales = rng.uniform(1e-4, 3e-3, m).astype(np.float16)
        return Weight(kind, data, scales), data * scales.astype(float)[:, None]
    data, exact = as_stored(normal(rng, m, k) / np.float32(max(k, 1) ** 0.5), kind)
    return Weight(kind, data), exact


def fit(kind, k):
    if kind.startswith("fp8"):
        return k
    group = int(kind.split("/")[1]) if "/" in kind else 32 if kind.endswith("fp4") else 1
    return -(-k // group) * group


def with_arrays(weight, change):
    return (weight.format, *(None if array is None else change(array) for array in weight[1:]))


def shifted(array, offset):
    """A read-only copy that starts `offset` bytes into a cache line."""
    raw = np.empty(array.nbytes + 128, np.uint8)
    start = -raw.ctypes.data % 64 + offset
    copy = raw[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    copy.flags.writeable = False
    return copy


def assert_close(actual, expected, tolerance=3e-6):
    assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=1e-30))


def assert_same_bits(actual, expected):
    assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def matmul(x, weight):
    out = blank(len(x), len(weight[1]))
    native.matmul(x, weight, out)
    return out


def in_slot(weights, columns):
    """Each weight by its places, then the slot and the starts. Each array is an extent."""
    arrays = [
        array for weight in filter(None, weights) for array in weight[1:] if array is not None
    ]
    starts = [*itertools.accumulate((a.nbytes + -a.nbytes % 8 + 8 for a in arrays), initial=8)]
    slot, extents = MappedSlot(np.zeros(starts.pop(), np.uint8)), itertools.count()
    for array, start in zip(arrays, starts, strict=True):
        slot.bytes[start:][: array.nbytes] = np.frombuffer(array.tobytes(), np.uint8)

    def stored(weight, columns):
        weight = Weight(*weight)
        places = [None if array is None else (next(extents), 0) for array in weight[1:]]
        return PlacedWeight(weight, columns, places)

    return *(w and stored(w, k) for w, k in zip(weights, columns, strict=True)), slot, starts


def linear(backend, x, weight):
    """As a back end multiplies by a matrix of one unit."""
    stored, slot, starts = in_slot([weight], [x.shape[-1]])
    table = backend.table([(backend.prepare(stored), 0, slot, starts)])
    return backend.linear(x, [table], len(weight[1]))


def expert_work(gate, up, down, positions, inputs):
    inner = len(gate[1]) // (1 if up else 2)
    *stored, slot, starts = in_slot([gate, up, down], [inputs, inputs, inner])
    return *(each and native.Stored(*each) for each in stored), [*map(int, positions)], slot, starts


def experts(x, works, out, *activation):
    native.experts(x, [expert_work(*work, x.shape[1]) for work in works], out, *activation)


def attend(q, keys, values, scale=0.2):
    out = blank(*q.shape[:2], values.shape[2])
    native.attend(q, keys, values, scale, out)
    return out
