"""The native kernels against float64 references, and the promise that their bits never move."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from deltafin.client.kernels import _native as native

PLAIN_FORMATS = ["bf16", "f16", "f32"]
FORMATS = [*PLAIN_FORMATS, "mxfp4", "int8"]
CODES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.fixture(autouse=True)
def _three_threads():
    native.set_threads(3)
    yield
    native.set_threads(os.cpu_count())


@pytest.fixture(params=native.variants())
def variant(request):
    before = native.selected()
    native.select(request.param)
    yield request.param
    native.select(before)


@pytest.fixture
def rng():
    return np.random.default_rng(7)


def normal(rng, *shape):
    return rng.standard_normal(shape, dtype=np.float32)


def blank(*shape):
    return np.full(shape, np.nan, np.float32)


def make_weight(rng, kind, m, k):
    """A weight and its exact values."""
    if kind == "mxfp4":
        data = rng.integers(0, 256, (m, k // 2), np.uint8)
        scales = rng.integers(119, 124, (m, k // 32), np.uint8)
        codes = np.stack([data & 15, data >> 4], axis=-1).reshape(m, k)
        return (data, scales), CODES[codes] * np.repeat(2.0 ** (scales - 127.0), 32, axis=1)
    if kind == "int8":
        data = rng.integers(-128, 128, (m, k), np.int8)
        scales = rng.uniform(1e-4, 3e-3, m).astype(np.float16)
        return (data, scales), data * scales.astype(float)[:, None]
    values = normal(rng, m, k) / np.float32(max(k, 1) ** 0.5)
    if kind == "bf16":
        data = (values.view(np.uint32) >> 16).astype(np.uint16)
        return (data, None), (data.astype(np.uint32) << 16).view(np.float32).astype(float)
    data = values.astype(np.float16 if kind == "f16" else np.float32)
    return (data, None), data.astype(float)


def fit(kind, k):
    return -(-k // 32) * 32 if kind == "mxfp4" else k


def shifted(array, offset):
    """A read-only copy that starts `offset` bytes into a cache line."""
    if array is None:
        return None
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


def reference_glu(gate, up, beta, linear_beta):
    if beta == 0:
        return gate * sigmoid(gate) * up
    linear = linear_beta * np.tanh(up / linear_beta) if linear_beta else up
    return beta * np.tanh(gate / beta) * sigmoid(gate) * linear


def matmul(x, weight):
    out = blank(len(x), len(weight[0]))
    native.matmul(x, weight, out)
    return out


def attend(q, keys, values, scale=0.2):
    out = blank(*q.shape[:2], values.shape[2])
    native.attend(q, keys, values, scale, out)
    return out


def test_the_best_variant_is_the_default_and_portable_is_the_last():
    assert native.selected() == native.variants()[0]
    assert native.variants()[-1] == "portable"


@pytest.mark.parametrize("kind", FORMATS)
def test_matmul_matches_float64_on_odd_shapes(variant, rng, kind):
    shapes = [(1, 1, 1), (2, 3, 31), (3, 67, 33), (4, 33, 1061), (7, 130, 2100), (140, 9, 70)]
    for n, m, k in [*shapes, (1, 5, 33792), (0, 4, 32), (2, 0, 32), (2, 3, 0), (9, 3, 0)]:
        weight, exact = make_weight(rng, kind, m, fit(kind, k))
        x = normal(rng, n, fit(kind, k))
        assert_close(matmul(x, weight), x @ exact.T)


def test_every_16_bit_weight_decodes_exactly(variant):
    bits = np.arange(65536, dtype=np.uint16)[:, None]
    one = np.ones((1, 1), np.float32)
    half = bits.view(np.float16)
    assert_array_equal(matmul(one, (half, None)).T, half.astype(np.float32))
    assert_array_equal(matmul(one, (bits, None)).T, (bits.astype(np.uint32) << 16).view(np.float32))


def test_every_mxfp4_code_decodes_exactly_under_every_finite_scale(variant):
    scales = np.arange(253, dtype=np.uint8)[:, None]
    codes = (np.arange(32) * 7 + np.arange(32) // 16 + scales) % 16
    data = (codes[:, ::2] | codes[:, 1::2] << 4).astype(np.uint8)
    decoded = matmul(np.eye(32, dtype=np.float32), (data, scales))
    assert_array_equal(decoded.T, CODES[codes] * 2.0 ** (scales - 127.0))


def test_every_int8_code_decodes_exactly_and_so_does_every_finite_scale(variant):
    codes = np.arange(-128, 128, dtype=np.int8)[None]
    assert_array_equal(matmul(np.eye(256, dtype="f"), (codes, np.float16([1]))).T, codes)
    scales = np.arange(0x7C00, dtype=np.uint16).view(np.float16)
    column = np.full((len(scales), 1), -127, np.int8)
    assert_array_equal(matmul(np.ones((1, 1), "f"), (column, scales))[0], scales.astype("f") * -127)


@pytest.mark.parametrize("kind", FORMATS)
def test_matmul_bits_ignore_rows_threads_cuts_and_alignment(variant, rng, kind):
    weight, _ = make_weight(rng, kind, 103, fit(kind, 2093))
    x = normal(rng, 71, fit(kind, 2093))
    whole = matmul(x, weight)
    for n in range(1, 15):
        assert_same_bits(matmul(x[n : 2 * n], weight), whole[n : 2 * n])
    for threads in (1, 2, 5):
        native.set_threads(threads)
        assert_same_bits(matmul(x, weight), whole)
    for n in (1, 3, 9):
        out = blank(n, 103)
        for cut in (slice(0, 1), slice(1, 38), slice(38, 103)):
            part = tuple(None if array is None else shifted(array[cut], 8) for array in weight)
            native.matmul(shifted(x[:n], 4), part, out[:, cut])
        assert_same_bits(out, whole[:n])


def test_matmul_follows_row_strides_and_writes_only_its_own_columns(variant, rng):
    weight, exact = make_weight(rng, "bf16", 7, 45)
    x, wide = normal(rng, 12, 60)[::-2, 5:50], blank(6, 20)
    native.matmul(x, weight, wide[:, 3:10])
    assert_close(wide[:, 3:10], x @ exact.T)
    assert np.isnan(wide[:, :3]).all() and np.isnan(wide[:, 10:]).all()


def test_matmul_is_right_when_its_rows_outgrow_the_scratch(rng):
    weight, exact = make_weight(rng, "bf16", 5, 9000)
    x = normal(rng, 300, 9000)
    assert_close(matmul(x, weight), x @ exact.T)


@pytest.mark.parametrize("kind", PLAIN_FORMATS)
@pytest.mark.parametrize(("n", "heads"), [(1, 131), (8, 3), (0, 2)])
def test_matmul_heads_equals_a_matmul_for_each_head(variant, rng, kind, n, heads):
    (data, _), _ = make_weight(rng, kind, heads * 37, 50)
    data = data.reshape(heads, 37, 50)
    x, out = normal(rng, n, heads, 70)[..., 20:], blank(heads, n, 40).transpose(1, 0, 2)[..., :37]
    native.matmul_heads(x, data, out)
    for head in range(heads):
        assert_same_bits(out[:, head], matmul(x[:, head], (data[head], None)))


@pytest.mark.parametrize("betas", [(0, 0), (0, 25), (4, 25), (4, 0)])
def test_glu_is_accurate_near_zero_and_safe_for_huge_inputs(variant, rng, betas):
    sizes = np.concatenate([np.geomspace(1e-12, 80, 3001), [0, 200, 1e10, 3e38]])
    gate = np.concatenate([sizes, -sizes]).astype(np.float32)
    up = rng.permutation(gate) if betas == (4, 25) else rng.uniform(-1, 1, gate.size).astype("f")
    out = blank(gate.size)
    native.glu(gate, up, out, *betas)
    expected = reference_glu(gate.astype(float), up.astype(float), *betas)
    assert_allclose(out, expected, rtol=1e-6, atol=1e-37)


def test_glu_passes_on_a_nan(variant):
    out = np.zeros(2, np.float32)
    native.glu(np.float32([np.nan, 1]), np.float32([1, np.nan]), out, 4, 25)
    assert np.isnan(out).all()


def make_jobs(rng, kinds, counts, places, k, hidden, d):
    jobs, exact = [], []
    for positions in np.split(rng.permutation(places), np.cumsum(counts))[:-1]:
        shapes = [(hidden, k), (hidden, k), (d, hidden)]
        made = [make_weight(rng, kind, *shape) for kind, shape in zip(kinds, shapes, strict=True)]
        jobs.append((*(weight for weight, _ in made), positions))
        exact.append([values for _, values in made])
    return jobs, exact


@pytest.mark.parametrize(
    ("kinds", "k", "hidden", "betas"),
    [
        (["bf16"] * 3, 77, 101, (0, 0)),
        (["mxfp4"] * 3, 96, 160, (4, 25)),
        (["f16", "mxfp4", "bf16"], 64, 35, (4, 0)),
    ],
)
def test_experts_match_float64_and_leave_other_rows_alone(variant, rng, kinds, k, hidden, betas):
    jobs, exact = make_jobs(rng, kinds, [1, 0, 4, 9, 70], 90, k, hidden, 43)
    x, out, expected = normal(rng, 30, k), blank(30, 3, 43), np.full((90, 43), np.nan)
    native.experts(x, jobs, out, *betas)
    for (*_, positions), (gate, up, down) in zip(jobs, exact, strict=True):
        rows = x[positions // 3]
        expected[positions] = reference_glu(rows @ gate.T, rows @ up.T, *betas) @ down.T
    assert_allclose(out.reshape(90, 43), expected, rtol=0, atol=5e-6)


@pytest.mark.parametrize("kind", ["bf16", "mxfp4"])
def test_an_expert_row_has_the_same_bits_alone_as_among_many_jobs(variant, rng, kind):
    jobs, _ = make_jobs(rng, [kind] * 3, [70, 3, 5] + [1] * 130, 208, 96, 96, 37)
    x, together, alone = normal(rng, 52, 96), blank(52, 4, 37), blank(52, 4, 37)
    native.experts(x, jobs, together, 4, 25)
    native.set_threads(1)
    for *weights, positions in jobs:
        for position in positions[:, None]:
            native.experts(x, [(*weights, position)], alone, 4, 25)
    assert_same_bits(alone, together)


def test_mix_is_the_weighted_sum(variant, rng):
    for n, top_k, d in [(1, 1, 1), (3, 8, 37), (40, 16, 131), (0, 2, 5)]:
        y, weights, out = normal(rng, n, top_k, d), normal(rng, n, top_k), blank(n, d)
        native.mix(y, weights, out)
        assert_close(out, np.einsum("nk,nkd->nd", weights, y, dtype=float))


@pytest.mark.parametrize(
    ("n", "heads", "groups", "length", "dk", "dv", "scale"),
    [
        (1, 1, 1, 1, 1, 1, 1),
        (1, 16, 8, 301, 64, 64, 0.1),
        (140, 4, 2, 140, 19, 70, 0.3),
        (5, 7, 1, 259, 88, 72, 0.1),
        (9, 3, 3, 400, 8, 5, 8),
        (0, 2, 1, 0, 4, 4, 1),
    ],
)
def test_attend_matches_float64(variant, rng, n, heads, groups, length, dk, dv, scale):
    q = normal(rng, heads, n, dk).transpose(1, 0, 2)
    cache = normal(rng, groups, length + 9, max(dk, dv))
    keys, values = cache[:, :length, :dk], cache[:, :length, -dv:]
    group = np.arange(heads) // (heads // groups)
    scores = np.einsum("nhd,htd->hnt", q, keys[group], dtype=float) * scale
    scores[:, ~np.tri(n, length, length - n, dtype=bool)] = -np.inf
    weights = np.exp(scores - np.logaddexp.reduce(scores, axis=-1, keepdims=True))
    expected = (weights @ values[group]).transpose(1, 0, 2)
    assert_close(attend(q, keys, values, scale), expected, 1e-5)


@pytest.mark.parametrize(("heads", "groups"), [(4, 2), (7, 1), (2, 2)])
def test_an_attention_row_has_the_same_bits_alone_as_in_a_batch(variant, rng, heads, groups):
    q = normal(rng, 40, heads, 37)
    keys, values = normal(rng, groups, 275, 37), normal(rng, groups, 275, 70)
    # Nothing of a later position may reach an earlier row.
    keys[:, -1] = values[:, -1] = np.nan
    batch = attend(q, keys, values)
    assert np.isfinite(batch[:-1]).all()
    native.set_threads(1)
    for row in range(39):
        seen = shifted(keys[:, : 236 + row], 4), shifted(values[:, : 236 + row], 8)
        assert_same_bits(attend(q[row : row + 1], *seen)[0], batch[row])


@pytest.mark.parametrize(
    ("n", "channels", "taps"), [(1, 5, 4), (2, 37, 4), (9, 2101, 4), (3, 9, 1), (0, 9, 3)]
)
def test_convolve_matches_float64_and_its_own_single_steps(variant, rng, n, channels, taps):
    x, weight = normal(rng, n, channels), normal(rng, taps, channels)
    state, out, steps = normal(rng, taps - 1, channels), blank(n, channels), blank(n, channels)
    inputs, stepped = np.concatenate([state, x], dtype=float), state.copy()
    native.convolve(x, weight, state, out)
    sums = sum(inputs[tap : tap + n] * weight[tap] for tap in range(taps))
    assert_close(out, sums * sigmoid(sums))
    assert_array_equal(state, inputs[n:])
    native.set_threads(1)
    for row in range(n):
        native.convolve(x[row : row + 1], weight, stepped, steps[row : row + 1])
    assert_same_bits(steps, out)
    assert_same_bits(stepped, state)


def reference_delta_rule(qkv, a, b, a_log, dt_bias, lower_bound, state):
    q, k, v = qkv.astype(float).transpose(1, 0, 2, 3)
    q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    rate, a = np.exp(a_log.astype(float))[:, None], a.astype(float) + dt_bias
    decay = np.exp(
        -rate * np.logaddexp(0, a) if lower_bound is None else lower_bound * sigmoid(rate * a)
    )
    out = np.empty(v.shape)
    for t in range(len(v)):
        state = state * decay[t][:, None]
        change = sigmoid(b[t].astype(float))[:, None] * (
            v[t] - np.einsum("hvk,hk->hv", state, k[t])
        )
        state = state + change[..., None] * k[t][:, None]
        out[t] = np.einsum("hvk,hk->hv", state, q[t]) / np.sqrt(q.shape[-1])
    return out, state


@pytest.mark.parametrize("lower_bound", [-5.0, None])
@pytest.mark.parametrize(("n", "h", "d"), [(1, 1, 1), (19, 5, 21), (11, 3, 128), (0, 2, 8)])
def test_delta_rule_matches_float64_and_its_own_single_steps(variant, rng, lower_bound, n, h, d):
    inputs = normal(rng, n, 3, h, d), normal(rng, n, h, d) * 3 - 2, normal(rng, n, h)
    fixed = normal(rng, h), normal(rng, h, d), lower_bound
    state, out, steps = normal(rng, h, d, d), blank(n, h, d), blank(n, h, d)
    expected, expected_state = reference_delta_rule(*inputs, *fixed, state)
    stepped = state.copy()
    native.delta_rule(*inputs, *fixed, state, out)
    assert_close(out, expected)
    assert_close(state, expected_state)
    native.set_threads(1)
    for t in range(n):
        native.delta_rule(*(x[t : t + 1] for x in inputs), *fixed, stepped, steps[t : t + 1])
    assert_same_bits(steps, out)
    assert_same_bits(stepped, state)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def valid_arguments():
    weight = zeros(32, 32), None
    return {
        "matmul": [zeros(2, 32), weight, zeros(2, 32)],
        "matmul_heads": [zeros(2, 3, 4), zeros(3, 5, 4), zeros(2, 3, 5)],
        "glu": [zeros(2, 3), zeros(2, 3), zeros(2, 3), 0, 0],
        "experts": [zeros(2, 32), [(weight, weight, weight, np.arange(4))], zeros(2, 2, 32), 0, 0],
        "mix": [zeros(2, 3, 4), zeros(2, 3), zeros(2, 4)],
        "attend": [zeros(2, 4, 3), zeros(2, 5, 3), zeros(2, 5, 6), 1, zeros(2, 4, 6)],
        "convolve": [zeros(2, 5), zeros(4, 5), zeros(3, 5), zeros(2, 5)],
        "delta_rule": [
            *(zeros(2, 3, 4, 5), zeros(2, 4, 5), zeros(2, 4), zeros(4), zeros(4, 5)),
            *(-5, zeros(4, 5, 5), zeros(2, 4, 5)),
        ],
    }


def spoiled(array):
    """Arrays that are each wrong in one way, with the error that each should raise."""
    yield array.astype(np.float64), TypeError
    yield array.astype(">f4"), TypeError
    yield array.tolist(), TypeError
    yield array[None], ValueError
    yield np.repeat(array, 2, axis=-1)[..., ::2], ValueError
    yield zeros(array.nbytes + 1, dtype=np.uint8)[1:].view("f").reshape(array.shape), ValueError
    for axis in range(array.ndim):
        yield np.delete(array, 0, axis), ValueError


@pytest.mark.parametrize("name", valid_arguments())
def test_a_wrong_dtype_shape_or_stride_in_any_array_is_refused(name):
    kernel, arguments = getattr(native, name), valid_arguments()[name]
    kernel(*arguments)
    arrays = [i for i, argument in enumerate(arguments) if isinstance(argument, np.ndarray)]
    for i in arrays:
        for wrong, error in spoiled(arguments[i]):
            with pytest.raises(error):
                kernel(*arguments[:i], wrong, *arguments[i + 1 :])
    arguments[arrays[-1]].flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        kernel(*arguments)


@pytest.mark.parametrize(
    ("weight", "error"),
    [
        (zeros(4, 32), TypeError),
        ((zeros(4, 32),), TypeError),
        ((zeros(4, 32, dtype=np.int16), None), TypeError),
        ((zeros(4, 16, dtype=np.uint8), None), TypeError),
        ((zeros(4, 32), zeros(4, 1, dtype=np.uint8)), TypeError),
        ((zeros(4, 16, dtype=np.uint8), zeros(4, 1)), TypeError),
        ((zeros(4, 16, dtype=np.uint8), zeros(3, 1, dtype=np.uint8)), ValueError),
        ((zeros(4, 16, dtype=np.uint8), zeros(4, 2, dtype=np.uint8)[:, :1]), ValueError),
        ((zeros(4, 17, dtype=np.uint8), zeros(4, 1, dtype=np.uint8)), ValueError),
        ((zeros(4, 32, dtype=np.uint8), zeros(4, 2, dtype=np.uint8)), ValueError),
        ((zeros(4, 40)[:, :32], None), ValueError),
        ((zeros(4, 32, dtype=np.int8), None), TypeError),
        ((zeros(4, 32, dtype=np.int8), zeros(4)), TypeError),
        ((zeros(4, 32, dtype=np.int8), zeros(3, dtype=np.float16)), ValueError),
        ((zeros(4, 32, dtype=np.int8), zeros(4, 1, dtype=np.float16)), ValueError),
        ((zeros(4, 32, dtype=np.int8), zeros(8, dtype=np.float16)[::2]), ValueError),
        ((zeros(4, 31, dtype=np.int8), zeros(4, dtype=np.float16)), ValueError),
    ],
)
def test_a_malformed_weight_is_refused(weight, error):
    with pytest.raises(error):
        native.matmul(zeros(1, 32), weight, zeros(1, 4))


@pytest.mark.parametrize(
    ("positions", "error"),
    [
        (np.array([4]), ValueError),
        (np.array([-1]), ValueError),
        (np.array([1, 1]), ValueError),
        (np.array([[1]]), ValueError),
        (np.array([1], np.int32), TypeError),
    ],
)
def test_bad_positions_are_refused_before_anything_is_written(positions, error):
    weights, out = [(zeros(8, 8), None)] * 3, blank(2, 2, 8)
    with pytest.raises(error, match="position"):
        native.experts(zeros(2, 8), [(*weights, np.array([0])), (*weights, positions)], out, 0, 0)
    assert np.isnan(out).all()


def test_impossible_settings_are_refused():
    with pytest.raises(ValueError, match="no variant"):
        native.select("abacus")
    with pytest.raises(ValueError, match="at least 1"):
        native.set_threads(0)
    with pytest.raises(ValueError, match="multiple"):
        attend(zeros(1, 3, 4), zeros(2, 5, 4), zeros(2, 5, 4))
    with pytest.raises(ValueError, match="position"):
        attend(zeros(6, 2, 4), zeros(2, 5, 4), zeros(2, 5, 4))


def test_no_buffer_stays_borrowed_after_a_call_or_a_refusal():
    memory = bytearray(128)
    weight = memoryview(memory).cast("f", (1, 32))
    native.matmul(zeros(1, 32), (weight, None), zeros(1, 1))
    with pytest.raises(ValueError):
        native.matmul(zeros(1, 31), (weight, None), zeros(1, 1))
    weight.release()
    memory.clear()


def test_concurrent_callers_each_get_their_own_result(rng):
    weight, _ = make_weight(rng, "bf16", 300, 500)
    inputs = [normal(rng, n, 500) for n in (1, 2, 7, 20)]
    expected = [matmul(x, weight) for x in inputs]

    def repeat(x, result):
        for i in range(100):
            native.set_threads(1 + i % 4)
            assert_same_bits(matmul(x, weight), result)

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(repeat, inputs, expected))


PRELUDE = """
import os, signal, threading, time
import numpy as np
from deltafin.client.kernels import _native as native
native.set_threads(3)
def compute():
    out = np.empty((8, 512), "f")
    native.matmul(np.ones((8, 512), "f"), (np.ones((512, 512), "f"), None), out)
    assert (out == 512).all()
"""


def run_script(script):
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + script]
    subprocess.run(command, check=True, timeout=60, env=environment)


def test_a_child_forked_in_the_middle_of_a_call_can_compute():
    run_script("""
stop = threading.Event()
def keep_busy():
    while not stop.is_set():
        compute()
threading.Thread(target=keep_busy).start()
try:
    for _ in range(10):
        if (child := os.fork()) == 0:
            signal.alarm(20)
            compute()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
finally:
    stop.set()
""")


def test_idle_workers_use_no_cpu_and_take_no_signals():
    run_script("""
compute()
time.sleep(0.05)
before = time.process_time()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(0.2)
assert time.process_time() - before < 0.05
assert signal.SIGTERM in signal.sigpending()
""")
