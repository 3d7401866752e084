"""What the generic family makes of a config and headers, with no daemon."""

import inspect
import threading
from types import SimpleNamespace

import mlx.core as mx
import msgspec
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map

from deltafin.client.generic.caches import written
from deltafin.client.generic.frame import Frame
from deltafin.client.generic.graphs import graph_of, is_compiling, uncompiled
from deltafin.client.generic.measuring import footprint
from deltafin.client.generic.refusals import refusing
from deltafin.client.generic.routing import probe, stand_in
from deltafin.client.generic.runs import OWN, Run
from deltafin.client.generic.sanitizing import RowRun, follow
from deltafin.client.generic.survey import survey
from deltafin.tiers.catalog.layouts.surveyed import ExpertRows, parse_survey
from deltafin.tiers.catalog.units import Tensor
from deltafin.tiers.errors import ModelError
from deltafin.tiers.system.files import NewerFormatError
from support.generic_models import CHANGES, config_of, stock_of
from support.publishers import published


def _headers(name, **changes):
    model = stock_of(config := config_of(name, **changes))
    tensors = published(name, model, dict(tree_flatten(model.parameters())))
    return config, {key: Tensor(key, "BF16", array.shape) for key, array in tensors.items()}


def _surveyed(config, tensors):
    with refusing(config):
        return survey(config, tensors.values())


def test_matrices_are_in_the_order_of_their_use_and_routers_stay_resident():
    found = _surveyed(*_headers("deepseek_v3"))
    attention = [f"self_attn.{name}" for name in ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa")]
    glu = ["gate_proj", "up_proj", "down_proj"]
    blocks = [f"{block}.{name}" for block in ("mlp", "mlp.shared_experts") for name in glu]
    assert found.matrices == tuple(f"{n}.weight" for n in (*attention, "self_attn.o_proj", *blocks))
    assert (found.expert_layers, found.experts, found.top_k) == ((1, 2, 3), 8, 3)
    assert not any("router" in name for name in _surveyed(*_headers("longcat_flash")).matrices)


def test_fused_experts_are_split_as_sanitize_splits_them_and_a_vision_tower_is_skipped():
    config, tensors = _headers("qwen3_5_moe")
    tensors["tower"] = Tensor("model.visual.blocks.0.weight", "F64", (4, 4))
    found = _surveyed(config, tensors)
    halves = [ExpertRows("gate_up_proj", first, 64) for first in (0, 64)]
    assert found.expert_matrices == (*halves, ExpertRows("down_proj", 0, 64))
    assert found.skipped == ("model.visual.",)
    assert found == _surveyed(config, dict(reversed(tensors.items())))


def test_a_predicting_layer_with_more_tensors_than_the_model_has_is_skipped():
    """Qwen3.5 fuses the experts of its own layers, and not those of that one."""
    config, tensors = _headers("qwen3_5_moe")
    names = [f"mtp.layers.0.mlp.experts.{n}.up_proj.weight" for n in range(len(tensors))]
    found = _surveyed(config, tensors | {name: Tensor(name, "BF16", (8, 64)) for name in names})
    assert found == msgspec.structs.replace(_surveyed(config, tensors), skipped=("mtp.",))


def test_a_language_model_that_transformers_saved_alone_has_the_layout_of_the_whole():
    config, tensors = _headers("qwen3_5_moe")
    assert _surveyed(config["text_config"], tensors) == _surveyed(config, tensors)


@pytest.mark.parametrize("name", ["glm4_moe", "gemma4_text", "longcat_flash"])
def test_a_probe_gives_the_weights_by_which_the_block_sums_its_experts(name):
    frame, random = Frame(config_of(name)), np.random.default_rng(0)
    layer = frame.layers[-1]
    layer.block.module.update(
        tree_map(
            lambda a: mx.array(random.normal(0, 0.2, a.shape)), layer.block.module.parameters()
        )
    )
    args = [mx.array(random.normal(0, 1, (1, 5, 64)))]
    args += [mx.array([[[0, 1, 2]] * 5]), mx.array(random.random((1, 5, 3)))] * bool(layer.router)
    outputs = mx.array(random.normal(0, 1, (1, 5, 3, 64)))
    with uncompiled():
        weights = probe(layer.block, args)[1].reshape(1, 5, 3, 1)
        layer.experts.sums = False
        given, without = (
            Run(layer.block.own, *args).finish(
                lambda call, y=y: y if call.port is layer.experts else stand_in(call)
            )
            for y in (outputs, 0 * outputs)
        )
        np.testing.assert_allclose(given - without, (outputs * weights).sum(-2), atol=1e-5)


def test_rows_are_followed_through_any_moves_as_their_values_go():
    def sanitize(weights):
        first, second = mx.split(weights["a"].reshape(2, 6, 3), [2], axis=1)
        joined = mx.concatenate([second[:, 1:], mx.stack([weights["b"]] * 2), first], axis=1)
        return {"moved": mx.contiguous(joined), "turned": joined.swapaxes(0, 1), "sum": joined + 1}

    model = SimpleNamespace(sanitize=sanitize, named_modules=list)
    values = {"a": np.arange(36.0).reshape(12, 3), "b": -np.arange(15.0).reshape(5, 3)}
    rows = follow(model, {name: array.shape for name, array in values.items()}).rows
    moved = np.concatenate([values[name][at : at + count] for name, at, count in rows["moved"]])
    expected = sanitize(tree_map(mx.array, values))["moved"]
    np.testing.assert_array_equal(moved, np.array(expected).reshape(-1, 3))
    assert rows["moved"][0] == RowRun("a", 3, 3) and rows["turned"] is rows["sum"] is None


NORM, EXPERT = "model.norm.weight", "model.layers.2.mlp.experts.5.up_proj.weight"
FAULTS = {
    "a parameter would stay random": ({}, {NORM: None}, f"it lacks {NORM}"),
    "an expert is missing": ({}, {EXPERT: None}, f"it lacks {EXPERT}"),
    "a tensor would go unused": ({}, {"model.more.weight": (4,)}, "no use for model.more.weight"),
    "a tensor is misshapen": ({}, {NORM: (63,)}, r"wrong shape, \[63\] and not \[64\]"),
    "it has code": ({"model_file": "model.py"}, {}, "needs code of its own"),
    "its type is a path": ({"model_type": "../utils"}, {}, "mlx-lm does not have that type"),
    "its type is no model": ({"model_type": "cache"}, {}, "mlx-lm does not have that type"),
    "its config is wrong": ({"hidden_size": "wide"}, {}, "cannot make a glm4_moe model"),
    "it has no experts": ({"first_k_dense_replace": 9}, {}, "has no SwitchGLU"),
}


@pytest.mark.parametrize(("settings", "shapes", "sentence"), FAULTS.values(), ids=FAULTS)
def test_a_checkpoint_is_refused_if(settings, shapes, sentence):
    config, tensors = _headers("glm4_moe")
    tensors |= {name: Tensor(name, "BF16", shape) for name, shape in shapes.items()}
    with pytest.raises(ModelError, match=sentence):
        _surveyed(config | settings, {name: each for name, each in tensors.items() if each.shape})


def test_settings_under_which_a_model_cannot_be_taken_apart_are_refused():
    with pytest.raises(ModelError, match="changes the weights of its head"):
        _surveyed(*_headers("bailing_moe", norm_head=True))
    with pytest.raises(ModelError, match="hand each other more than the residual stream"):
        _surveyed(*_headers("hunyuan", use_cla=True))


def test_a_later_releases_layout_is_told_from_a_damaged_one():
    found = _surveyed(*_headers("glm4_moe"))
    assert parse_survey(msgspec.json.encode(found), "model") == found
    with pytest.raises(NewerFormatError, match="upgrade"):
        parse_survey(b'{"version": 2}', "model")
    with pytest.raises(ModelError, match="missing or damaged"):
        parse_survey(b'{"version": 1}', "model")


@pytest.mark.slow
def test_no_model_that_runs_compiles_a_module_which_would_capture_its_weights():
    files = {
        name: inspect.getmodule(stock_of(config_of(name))) for name in CHANGES if CHANGES[name]
    }
    pattern = r"mx.compile(self"
    assert not [name for name, file in files.items() if pattern in inspect.getsource(file)]


@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_next"])
def test_a_model_is_measured_while_mlx_compiles_as_it_does_on_a_gpu(name):
    backend = SimpleNamespace(device=mx.gpu)
    with uncompiled():
        expected = footprint(Frame(config_of(name)), backend)
        assert not is_compiling()
        mx.enable_compile()
        try:
            assert footprint(Frame(config_of(name)), backend) == expected
            assert is_compiling()
        finally:
            mx.disable_compile()


def test_two_threads_that_list_operations_leave_mlx_as_it_was():
    before, has_begun, may_end = mx.contiguous, threading.Event(), threading.Event()

    def second(x):
        has_begun.set()
        may_end.wait()
        return [x + 1]

    def first(x):
        thread.start()
        has_begun.wait(0.1)  # In vain, if they take turns.
        return [x + 1]

    thread = threading.Thread(target=lambda: graph_of(second, [mx.array(0.0)]))
    try:
        graph_of(first, [mx.array(0.0)])
    finally:
        may_end.set()
        thread.join()
    after, mx.contiguous = mx.contiguous, before
    assert after is before


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek_v32", "qwen3_next", "glm4_moe"])
def test_the_footprint_bounds_what_layers_take_and_is_not_far_above_it(name):
    frame, rows, positions = Frame(config_of(name)), 96, 1024
    with uncompiled(), mx.stream(mx.cpu):
        planned = footprint(frame, SimpleNamespace(device=mx.cpu)).working(positions + rows, rows)
        mx.synchronize()
        mx.reset_peak_memory()
        before, caches = mx.get_active_memory(), []
        for layer in frame.layers:
            x, inputs = mx.ones((1, rows, frame.width)), []

            def answer(call, inputs=inputs):
                inputs += call.args
                return y if (y := stand_in(call)) is OWN else y + 1

            caches.append(cache := layer.cache.opened(layer.cache.empty(), positions))
            mx.eval(frame.start(layer, x, cache, positions).finish(answer), inputs, written(cache))
        taken = mx.get_peak_memory() - before
    assert taken <= planned <= 8 * taken
