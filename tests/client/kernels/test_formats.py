"""Every row of the table of formats is found, checked and multiplied by every back end."""

import itertools

import mlx.core as mx
import numpy as np
import pytest

from deltafin.client import DeltafinError, load
from deltafin.client.kernels.formats import (
    FORMATS,
    Weight,
    fits,
    floats_of,
    formats_among,
    varieties,
    weight_in,
)
from deltafin.client.kernels.mlx_backend import MlxBackend
from deltafin.client.kernels.native_backend import NativeBackend
from deltafin.client.weights.matrices import formats_of
from support.checkpoints import make_family
from support.internals import engine_of
from support.native import FP8_FORMATS, assert_close, fit, linear, make_weight, normal
from support.running import run
from support.tensors import without_tensor

ROWS, COLUMNS = 6, 256
EVERY = varieties(FORMATS, {"quantization": {"bits": 3, "group_size": 64}})
every_variety = pytest.mark.parametrize("variety", EVERY, ids=str)


def sample(format, *parameters):
    random = np.random.default_rng(0)
    return Weight(format, *FORMATS[format].sample(random, ROWS, COLUMNS, *parameters))


def product(backend, x, weight):
    return np.array(linear(backend, mx.array(x), weight))


@every_variety
def test_a_matrix_is_found_in_its_format_under_each_of_its_namings(variety):
    weight, bias = sample(*variety), np.ones(ROWS, np.float32)
    for naming in FORMATS[weight.format].namings:
        if (
            naming.bytes_per_scale
            and weight.data.size != naming.bytes_per_scale * weight.scales.size
        ):
            continue  # MLX has only one of FP8's varieties.
        ends = naming.data, *naming.companions
        arrays = weight.data.view(naming.dtype), *weight[2:]
        tensors = {f"up{end}": array for end, array in zip(ends, arrays, strict=False)}
        found = weight_in(tensors | {f"up{naming.bias}": bias}, "up")
        assert formats_among(tensors) == {found.format} == {weight.format}
        assert found.bias is bias and fits(found, ROWS, COLUMNS)
        assert not fits(found, ROWS + 1, COLUMNS) and not fits(found, ROWS, COLUMNS + 32)
        np.testing.assert_array_equal(floats_of(found, COLUMNS), floats_of(weight, COLUMNS))


@every_variety
def test_both_back_ends_multiply_by_the_floats_that_the_table_gives(variety):
    weight, x = sample(*variety), np.random.default_rng(1).standard_normal((3, COLUMNS), "f")
    expected = x.astype(float) @ floats_of(weight, COLUMNS).T
    for backend in (NativeBackend(1), MlxBackend(mx.Device(mx.cpu), "")):
        got = product(backend, x, weight)
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("kind", [*FP8_FORMATS, "fp8/4/64/u8", "nvfp4", "int4/64/f32"])
def test_mlx_and_the_table_agree_with_floats_that_neither_made(kind):
    random = np.random.default_rng(0)
    for columns in (fit(kind, 200), 256):
        (weight, exact), x = make_weight(random, kind, 37, columns), normal(random, 3, columns)
        assert_close(product(MlxBackend(mx.Device(mx.cpu), ""), x, weight), x @ exact.T)
        rows = [36, 0, 17, 17]
        np.testing.assert_array_equal(floats_of(weight, columns, rows), exact[rows].astype("f"))


def test_arrays_under_another_formats_name_are_refused():
    for variety, name in itertools.product(EVERY, FORMATS):
        if name != variety[0]:
            weight = sample(*variety)._replace(format=name)
            assert not fits(weight, ROWS, COLUMNS)
            # These differ only in their shapes.
            is_alike = {name, variety[0]} <= {"fp8", "mxfp4", "nvfp4"}
            with pytest.raises((TypeError, ValueError) if is_alike else TypeError):
                product(NativeBackend(1), np.ones((1, COLUMNS), "f"), weight)


def test_codes_without_their_scales_fit_nothing():
    for codes in (sample("int8").data, sample("affine", 64, 4, "F16").data):
        assert not fits(weight_in({"up.weight": codes}, "up"), ROWS, COLUMNS)


def test_experts_whose_scales_are_missing_get_a_sentence(home, tmp_path):
    folder = make_family(tmp_path / "model", "gpt_oss")
    without_tensor("model.layers.0.mlp.experts.down_proj_scales")(folder)
    with pytest.raises(DeltafinError, match="unsupported format"):
        load(folder)


@pytest.mark.slow
def test_a_model_names_the_formats_of_its_spine_and_its_experts(home, tiny_k3):
    assert run("deltafin", "setup", tiny_k3, "--spine", "int8").returncode == 0
    for spine, expected in (("original", set()), ("int8", {"int8"})):
        with load(tiny_k3, spine=spine) as model:
            weights = engine_of(model).weights
            found = formats_of(weights.store.catalog, weights.matrices, is_packed=False)
            assert found == {"bf16", "mxfp4"} | expected
