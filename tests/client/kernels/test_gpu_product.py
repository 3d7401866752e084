"""The GPU's product: on a GPU where there is one, and else its Metal text compiled as C."""

import itertools

import mlx.core as mx
import numpy as np
import pytest

from deltafin.client.kernels import gpu_queue, gpu_text, mlx_formats
from deltafin.client.kernels.backend import Activation
from deltafin.client.kernels.formats import Weight
from deltafin.client.kernels.gpu_product import MOST_ROWS, GpuProduct
from deltafin.client.kernels.gpu_text import BUFFERS
from deltafin.client.kernels.mlx_backend import MlxBackend
from deltafin.client.kernels.mlx_products import MlxProducts, prepare
from support.gpus import metal_kernel_in_c
from support.native import (
    E4M3,
    assert_close,
    assert_same_bits,
    fit,
    in_slot,
    linear,
    make_weight,
    normal,
    packed,
    sigmoid,
    wide_bf16,
)

FORMATS = ["bf16", "packed", "f16", "int8", "mxfp4", "fp8/2/32/f32", "nvfp4", "int4/32/bf16"]


@pytest.fixture(autouse=True)
def device(monkeypatch):
    if mx.default_device() != mx.gpu:
        monkeypatch.setattr(mx.metal, "is_available", lambda: True)
        monkeypatch.setattr(mx.fast, "metal_kernel", metal_kernel_in_c)


@pytest.fixture
def launches(monkeypatch):
    """The count of tasks in each launch that is set up, apart from the kernels' own checks."""
    found, launch = [], GpuProduct.launch

    def noting(product, format, columns, width, buffers, tasks):
        found.extend([len(tasks)] * (width != 43))
        return launch(product, format, columns, width, buffers, tasks)

    monkeypatch.setattr(GpuProduct, "launch", noting)
    return found


def gpu(warn=pytest.fail):
    return MlxBackend(mx.default_device(), "", mx.array, GpuProduct(warn))


def operands(batch, rows, outs, columns, dtype=mx.bfloat16):
    random = np.random.default_rng(columns)
    x = random.standard_normal((*batch, rows, columns), np.float32)
    w = random.uniform(-127, 127, (*batch, outs, columns)).astype(np.float32)
    return mx.array(x), mx.array(w).astype(dtype)


def cut_matrix(random, kinds, columns):
    """Pieces of 1 to 7 rows, each in a slot of its own, and their exact values."""
    made = [make_weight(random, kind, 1 + 3 * n % 7, columns) for n, kind in enumerate(kinds)]
    firsts = itertools.accumulate((len(exact) for _, exact in made), initial=0)
    placed = (in_slot([weight], [columns]) for weight, _ in made)
    pieces = [
        (prepare(stored), first, *unit)
        for (stored, *unit), first in zip(placed, firsts, strict=False)
    ]
    return pieces, np.concatenate([exact for _, exact in made])


@pytest.mark.slow
def test_it_matches_float64_on_odd_shapes(launches):
    backend, random = gpu(), np.random.default_rng(0)  # One, whose kernels must not be mixed up.
    shapes = [(1, 1, 1), (1, 19, 7168), (2, 3, 4), (5, 17, 45), (MOST_ROWS, 33, 132)]
    for kind, (rows, outs, columns) in itertools.product(FORMATS, shapes):
        x = normal(random, rows, fit(kind, columns))
        weight, exact = make_weight(random, kind, outs, x.shape[1])
        assert_close(np.array(linear(backend, mx.array(x), weight)), x @ exact.T, 1e-6)
    assert len(launches) == len(FORMATS) * len(shapes)


@pytest.mark.parametrize("shape", [((3,), 1, 5, 130), ((3,), 6, 16, 128), ((), 2, 9, 7)])
def test_each_head_is_multiplied_by_its_own_resident_matrix(launches, shape):
    x, w = operands(*shape)
    expected = np.array(x).astype(float) @ np.array(w.astype(mx.float32)).swapaxes(-1, -2)
    assert_close(
        np.array(MlxProducts(None, GpuProduct(pytest.fail)).resident(w)(x)), expected, 1e-6
    )
    assert len(launches) == 1


@pytest.mark.parametrize("kind", FORMATS)
def test_a_launch_takes_as_many_slots_as_metal_binds_and_grouping_changes_no_bit(launches, kind):
    backend, random = gpu(), np.random.default_rng(0)
    (pieces, exact), x = cut_matrix(random, [kind] * 31, 64), normal(random, 7, 64)
    whole = np.array(backend.linear(mx.array(x), [backend.table(pieces)], len(exact)))
    assert_close(whole, x @ exact.T, 1e-6)
    assert launches == [2 * BUFFERS, 2 * (31 - BUFFERS)]
    batches = np.array_split(random.permutation(31), 4)
    tables = [backend.table([pieces[n] for n in batch]) for batch in batches]
    for row, expected in zip(x, whole, strict=True):
        got = backend.linear(mx.array(row[None]), tables, len(exact))
        np.testing.assert_array_equal(got[0], expected)


@pytest.mark.parametrize("columns", [36, 45, 1056])
def test_packed_weights_give_the_bits_of_bf16_for_any_number_of_rows(monkeypatch, columns):
    monkeypatch.setattr(mlx_formats, "unpack_rows", None)  # The host must not be needed.
    backend, random = gpu(), np.random.default_rng(0)
    bits, _ = wide_bf16(random, 19, columns)
    for rows in (1, 3, MOST_ROWS, MOST_ROWS + 1):
        x = mx.array(normal(random, rows, columns))
        plain, ours = (
            np.array(linear(backend, x, w)) for w in (Weight("bf16", bits), packed(bits))
        )
        assert_same_bits(ours, plain)


@pytest.mark.parametrize("columns", [1, 8])
@pytest.mark.parametrize("rows", [1, MOST_ROWS + 1])
def test_every_fp8_code_decodes_exactly_for_any_number_of_rows(launches, rows, columns):
    codes, x = np.zeros((256, columns), np.uint8), np.ones((rows, columns), "f")
    codes[range(256), np.arange(256) % columns] = range(256)
    for found in np.array(linear(gpu(), mx.array(x), Weight("fp8", codes, np.float32([[3]])))):
        np.testing.assert_array_equal(found, 3 * E4M3)
    assert len(launches) == 1


@pytest.mark.parametrize("has_kernel", [True, False])
@pytest.mark.parametrize("kind", [*FORMATS, "fp8/128/128/f32", "4/64/bf16"])
def test_a_prompts_experts_take_no_more_memory_than_the_back_end_declares(
    monkeypatch, kind, has_kernel
):
    """On a GPU they have DeepSeek-V3's size. Elsewhere, work runs as late as it may."""
    random, is_real, rows = np.random.default_rng(0), mx.default_device() == mx.gpu, MOST_ROWS + 1
    inner, width = (2048, 7168) if is_real else (256, 512)
    if not is_real:
        monkeypatch.setattr(gpu_queue, "start_work", lambda *arrays: None)
    up, down = (make_weight(random, kind, *shape)[0] for shape in ((inner, width), (width, inner)))
    *stored, slot, starts = in_slot([up, up, down], [width, width, inner])
    works = [(*map(prepare, stored), [*range(n, 6 * rows, 6)], slot, starts) for n in range(6)]
    pending, own = gpu_queue.GpuQueue(1), GpuProduct(pytest.fail) if has_kernel else None
    backend = MlxBackend(mx.default_device(), "", mx.array, own, pending)
    x, shares = mx.array(normal(random, rows, width)), normal(random, rows, 6)
    for _ in range(2):  # The first wraps the slot, and checks the kernels.
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        pending.settle(backend.experts(x, [works], shares, Activation()))
    unit = 6 * inner * width if kind == "packed" else len(slot.bytes)
    taken, declared = mx.get_peak_memory() - before, backend.temporaries([up.format], unit)
    assert taken <= declared + 4 * 6 * x.nbytes


def test_a_faulty_packed_kernel_is_announced_and_the_host_unpacks(monkeypatch):
    right = gpu_text.DECODERS["packed"]
    wrong = right._replace(step=right.step.replace("& 24", "& 16"))
    monkeypatch.setitem(gpu_text.DECODERS, "packed", wrong)
    warned, random = [], np.random.default_rng(0)
    (weight, exact), backend = make_weight(random, "packed", 9, 128), gpu(warned.append)
    for rows in (1, MOST_ROWS + 1):
        x = normal(random, rows, 128)
        assert_close(np.array(linear(backend, mx.array(x), weight)), x @ exact.T)
    assert len(warned) == 1 and "packed weights is not used" in warned[0]


def test_many_rows_and_other_formats_are_left_to_mlx(launches):
    backend, random = gpu(), np.random.default_rng(0)
    pieces, exact = cut_matrix(random, ["bf16", "bf16", "f32", "4/64/bf16", "bf16", "int8"], 64)
    table = backend.table(pieces)
    for rows in (1, MOST_ROWS + 1, 1):
        x = normal(random, rows, 64)
        assert_close(np.array(backend.linear(mx.array(x), [table], len(exact))), x @ exact.T)
    assert launches == [2, 1, 1]


@pytest.mark.parametrize("kind", ["mxfp4", "bf16", "packed", "fp8/16/32/f16"])
@pytest.mark.parametrize(("rows", "count", "expected"), [(1, 16, [32, 16]), (3, 30, None)])
def test_a_layers_experts_take_two_launches_in_any_order(launches, kind, rows, count, expected):
    backend, random, works = gpu(), np.random.default_rng(0), []
    x, weights = normal(random, rows, 64), normal(random, rows, 16)
    outputs = np.empty((rows * 16, 64))
    for positions in np.array_split(random.permutation(rows * 16), count):
        made = [make_weight(random, kind, *shape) for shape in ((32, 64), (32, 64), (64, 32))]
        *stored, slot, starts = in_slot([weight for weight, _ in made], [64, 64, 32])
        works.append((*map(prepare, stored), positions.tolist(), slot, starts))
        gate, up = (x[positions // 16] @ exact.T for _, exact in made[:2])
        outputs[positions] = (gate * sigmoid(gate) * up) @ made[2][1].T
    at_once = np.array(backend.experts(mx.array(x), [works], weights, Activation()))
    assert_close(at_once, np.einsum("rk,rkw->rw", weights, outputs.reshape(rows, 16, 64)))
    assert launches == expected if expected else len(launches) == 4
    singly = backend.experts(mx.array(x), [[work] for work in works[::-1]], weights, Activation())
    np.testing.assert_array_equal(singly, at_once)


@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [("LANES * STEP", "2 * LANES * STEP", "it is off by"), ("fma(", "fma((", "it failed with")],
    ids=["wrong", "does not compile"],
)
def test_a_faulty_kernel_is_announced_once_and_mlx_takes_over(monkeypatch, right, wrong, fault):
    monkeypatch.setattr(gpu_text, "BODY", gpu_text.BODY.replace(right, wrong))
    warned, (x, w) = [], operands((), 3, 8, 512, mx.float16)
    backend = gpu(warned.append)
    for rows in (x, x[:1]):
        got = linear(backend, rows, Weight("f16", np.array(w)))
        np.testing.assert_array_equal(got, rows @ w.T)
    assert len(warned) == 1 and fault in warned[0]


@pytest.mark.parametrize("columns", [32, 64, 128])
def test_a_row_of_one_group_is_split_and_keeps_its_value(monkeypatch, columns):
    """K3's `f_b_proj` is 128 wide."""
    (x, w), real, groups = operands((), 3, 8, columns, mx.float32), mx.quantized_matmul, []
    quantized, codes, ones = (
        mx.quantize(w, columns, 4),
        np.array(w).astype(np.int8),
        np.ones(8, np.float16),
    )

    def noting(*arrays, group_size, bits):
        groups.append(group_size)
        assert all(np.asarray(array).flags.c_contiguous for array in arrays)
        return real(*arrays, group_size=group_size, bits=bits)

    monkeypatch.setattr(mx, "quantized_matmul", noting)
    for weight, values in (
        (
            Weight("affine", *map(np.array, quantized)),
            np.array(mx.dequantize(*quantized, columns, 4)),
        ),
        (Weight("int8", codes, ones), codes),
    ):
        got = linear(MlxBackend(mx.default_device(), ""), x, weight)
        expected = np.array(x).astype(float) @ values.T
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
    assert groups == [max(32, columns // 2)] * 2


@pytest.mark.parametrize("kind", ["int8", "4/128/bf16"])
def test_cuda_gets_no_group_that_overflows_its_shared_memory(monkeypatch, kind):
    groups, product, random = [], mx.quantized_matmul, np.random.default_rng(0)

    def noting(*arrays, group_size, **options):
        groups.append(group_size)
        return product(*arrays, group_size=group_size, **options)

    (weight, exact), x = make_weight(random, kind, 9, 512), normal(random, 40, 512)
    monkeypatch.setattr(mx, "quantized_matmul", noting)
    monkeypatch.setattr(mx.cuda, "is_available", lambda: True)
    assert_close(np.array(linear(gpu(), mx.array(x), weight)), x @ exact.T)
    assert groups == [64]
