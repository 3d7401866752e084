"""What the native kernels refuse, since C trusts every size that gets past them."""

import numpy as np
import pytest

from deltafin.client.kernels import _native as native
from support.native import attend, blank, expert_work, experts, in_slot


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def affine(words=4, groups=1, data=np.uint32, rows=4, offsets=np.float32):
    levels = zeros(4, groups), zeros(rows, groups, dtype=offsets)
    return "affine", zeros(4, words, dtype=data), *levels


def uint8(*shape):
    return zeros(*shape, dtype=np.uint8)


def int8(scales, columns=32):
    return "int8", zeros(4, columns, dtype=np.int8), scales


def valid_arguments():
    weight = "f32", zeros(32, 32)
    return {
        "matmul": [zeros(2, 32), weight, zeros(2, 32)],
        "matmul_heads": [zeros(2, 3, 4), ("f32", zeros(3, 5, 4)), zeros(2, 3, 5)],
        "glu": [zeros(2, 3), zeros(2, 3), zeros(2, 3), 0, 0],
        "experts": [
            zeros(2, 32),
            [expert_work(*[weight] * 3, range(4), 32)],
            zeros(2, 2, 32),
            0,
            0,
        ],
        "mix": [zeros(2, 3, 4), zeros(2, 3), zeros(2, 4)],
        "attend": [zeros(2, 4, 3), zeros(2, 5, 3), zeros(2, 5, 6), 1, zeros(2, 4, 6)],
        "normalize": [zeros(2, 3, 4), zeros(4), 1e-6, zeros(2, 3, 4)],
        "mix_residuals": [zeros(3, 2, 4), zeros(2, 4), zeros(4), 1e-6, zeros(2, 4)],
        "convolve": [zeros(2, 5), zeros(4, 5), zeros(3, 5), zeros(2, 5)],
        "delta_rule": [
            *(zeros(2, 3, 4, 5), zeros(2, 4, 5), zeros(2, 4), zeros(4), zeros(4, 5)),
            *(-5, zeros(4, 5, 5), zeros(4, 5, 5), zeros(2, 4, 5)),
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
            if (name, i, np.shape(wrong)) == ("mix_residuals", 0, (2, 2, 4)):
                continue  # Any number of blocks will do.
            with pytest.raises(error):
                kernel(*arguments[:i], wrong, *arguments[i + 1 :])
    arguments[arrays[-1]].flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        kernel(*arguments)


@pytest.mark.parametrize(
    ("weight", "error"),
    [
        (zeros(4, 32), TypeError),
        (("f32",), TypeError),
        ((zeros(4, 32), None), TypeError),
        (("f64", zeros(4, 32)), ValueError),
        (("f32", zeros(4, 40)[:, :32]), ValueError),
        (("f32", zeros(4, 32), uint8(4, 1)), TypeError),
        (("bf16", zeros(4, 32, dtype=np.int16)), TypeError),
        (("mxfp4", uint8(4, 16)), TypeError),
        (("mxfp4", uint8(4, 16), zeros(4, 1)), TypeError),
        (("mxfp4", uint8(4, 16), uint8(3, 1)), ValueError),
        (("mxfp4", uint8(4, 16), uint8(4, 2)[:, :1]), ValueError),
        (("mxfp4", uint8(4, 17), uint8(4, 1)), ValueError),
        (("mxfp4", uint8(4, 32), uint8(4, 2)), ValueError),
        (("nvfp4", uint8(4, 16), uint8(4, 1)), ValueError),
        (("fp8", uint8(4, 32)), TypeError),
        (("fp8", uint8(4, 32), zeros(1, 1, dtype=np.int32)), TypeError),
        (("fp8", uint8(4, 31), zeros(1, 1)), ValueError),
        *(
            (("fp8", uint8(4, 32), zeros(*shape)), ValueError)
            for shape in ((4,), (0, 1), (3, 1), (5, 1), (4, 0), (4, 2))
        ),
        (("int4", zeros(4, 4, dtype=np.int32), uint8(4, 1)), TypeError),
        (("int4", zeros(4, 3, dtype=np.int32), zeros(4, 1)), ValueError),
        *(
            (("int4", zeros(4, 4, dtype=np.int32), zeros(*shape)), ValueError)
            for shape in ((3, 1), (4, 0), (4, 2))
        ),
        (int8(None), TypeError),
        (int8(zeros(4)), TypeError),
        (int8(zeros(3, dtype=np.float16)), ValueError),
        (int8(zeros(4, 1, dtype=np.float16)), ValueError),
        (int8(zeros(8, dtype=np.float16)[::2]), ValueError),
        (int8(zeros(4, dtype=np.float16), columns=31), ValueError),
        (affine()[:3], TypeError),
        ((*affine()[:2], None, affine()[3]), TypeError),
        (affine(data=np.int32), TypeError),
        (affine(offsets=np.float16), TypeError),
        (affine(rows=3), ValueError),
        (affine(words=7), ValueError),
        (affine(words=16), ValueError),
        (affine(groups=2), ValueError),
        (affine(groups=0), ValueError),
        ((*affine()[:3], zeros(4, 2)[:, :1]), ValueError),
        ((*affine(), zeros(3)), ValueError),
        ((*affine(), zeros(8)[::2]), ValueError),
        ((*affine(), zeros(4, dtype=np.float64)), TypeError),
        ((*affine(), None, None), TypeError),
    ],
)
def test_a_malformed_weight_is_refused(weight, error):
    native.matmul(zeros(1, 32), (*affine(), zeros(4)), zeros(1, 4))
    with pytest.raises(error):
        native.matmul(zeros(1, 32), weight, zeros(1, 4))


def test_a_malformed_matrix_for_each_head_is_refused():
    x, (_, data), out = valid_arguments()["matmul_heads"]
    for wrong, error in spoiled(data):
        with pytest.raises(error):
            native.matmul_heads(x, ("f32", wrong), out)
    for weight in (("f32", data, None, None, zeros(5)), ("int8", data.astype("b"), zeros(5))):
        with pytest.raises(TypeError, match="floats without a bias"):
            native.matmul_heads(x, weight, out)


def test_mxfp4_with_a_part_of_a_group_is_refused():
    with pytest.raises(ValueError, match="multiple of 32"):
        native.matmul(zeros(1, 34), ("mxfp4", uint8(4, 17), uint8(4, 1)), zeros(1, 4))


@pytest.mark.parametrize(
    ("positions", "error"),
    [
        ([4], ValueError),
        ([-1], ValueError),
        ([1, 1], ValueError),
        ([0], ValueError),
        ([1.0], TypeError),
        (np.array([1]), TypeError),
    ],
)
def test_bad_positions_are_refused_before_anything_is_written(positions, error):
    work, out = expert_work(*[("f32", zeros(8, 8))] * 3, [0], 8), blank(2, 2, 8)
    with pytest.raises(error):
        native.experts(zeros(2, 8), [work, (*work[:3], positions, *work[4:])], out, 0, 0)
    assert np.isnan(out).all()


def test_a_weight_that_its_slot_cannot_hold_is_refused():
    stored, slot, starts = in_slot([("f32", zeros(4, 8))], [8])
    weight, room = native.Stored(*stored), len(slot.bytes) - 128
    native.Table([(weight, 0, slot, [room])])
    for first, wrong in [
        (0, [room + 4]),
        (0, [-4]),
        (0, [1 << 62]),
        (0, [2]),
        (0, []),
        (-1, starts),
    ]:
        with pytest.raises(ValueError):
            native.Table([(weight, first, slot, wrong)])
    for piece in [(stored, 0, slot, starts), (weight, 0, slot, (8,)), (weight, 0, slot)]:
        with pytest.raises(TypeError):
            native.Table([piece])
    for places, error in [([None] * 4, TypeError), ([(0, -4), None, None, None], ValueError)]:
        with pytest.raises(error):
            native.Stored(stored.form, 8, places)


def test_a_table_that_does_not_match_its_product_is_refused():
    *stored, slot, starts = in_slot([("f32", zeros(4, 8)), ("f32", zeros(4, 9))], [8, 9])
    narrow, wide = (native.Stored(*each) for each in stored)
    with pytest.raises(ValueError, match="8 columns"):
        native.Table([(narrow, 0, slot, starts), (wide, 4, slot, starts)])
    table = native.Table([(narrow, 3, slot, starts)])
    native.matmul(zeros(1, 8), table, zeros(1, 7))
    for x, out in [(zeros(1, 9), zeros(1, 7)), (zeros(1, 8), zeros(1, 6))]:
        with pytest.raises(ValueError):
            native.matmul(x, table, out)


def test_impossible_settings_are_refused():
    with pytest.raises(ValueError, match="no variant"):
        native.select("abacus")
    with pytest.raises(ValueError, match="at least 1"):
        native.set_threads(0)
    with pytest.raises(ValueError, match="multiple"):
        attend(zeros(1, 3, 4), zeros(2, 5, 4), zeros(2, 5, 4))
    with pytest.raises(ValueError, match="position"):
        attend(zeros(6, 2, 4), zeros(2, 5, 4), zeros(2, 5, 4))
    with pytest.raises(ValueError, match="sinks"):
        native.attend(*valid_arguments()["attend"], zeros(3))
    with pytest.raises(ValueError, match="negative"):
        native.attend(*valid_arguments()["attend"], None, -1)
    with pytest.raises(ValueError, match="sin"):
        native.rotate(zeros(2, 3, 4), zeros(2, 2), zeros(1, 2))
    work = ("f32", zeros(7, 8)), None, ("f32", zeros(8, 3)), np.arange(1)
    with pytest.raises(ValueError, match="pairs of rows"):
        experts(zeros(1, 8), [work], zeros(1, 1, 8), 0, 0)


def test_no_buffer_stays_borrowed_after_a_call_or_a_refusal():
    memory = bytearray(128)
    weight = memoryview(memory).cast("f", (1, 32))
    native.matmul(zeros(1, 32), ("f32", weight), zeros(1, 1))
    with pytest.raises(ValueError):
        native.matmul(zeros(1, 31), ("f32", weight), zeros(1, 1))
    weight.release()
    memory.clear()
