"""Tiny checkpoints of many shapes, against stock mlx-lm with all weights in memory."""

import json
import shutil

import numpy as np
import pytest

from deltafin.client import DeltafinError, load
from deltafin.client.control.launch import stop_daemon
from support.checkpoints import make_granite, make_k3
from support.internals import engine_of
from support.running import Notes, catalog_of, slots, trace
from support.stock import stock_greedy
from support.tensors import with_config, without_tensor

PROMPT = [(37 * place) % 251 + 1 for place in range(21)]
ATOL = 1e-3

ODD_GRANITE = {"hidden_size": 90, "num_attention_heads": 5, "num_key_value_heads": 1}
ODD_GRANITE |= {"intermediate_size": 37, "num_local_experts": 11, "num_experts_per_tok": 3}
SHAPES = {
    "granite": (make_granite, {}),
    "granite, odd sizes and offsets": (make_granite, ODD_GRANITE | {"odd_offsets": True}),
    "granite, f16, biased, untied": (
        make_granite,
        {"dtype": "F16", "shards": 3, "attention_bias": True, "tie_word_embeddings": False},
    ),
    "granite, f32, scaled rope": (
        make_granite,
        {"dtype": "F32", "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    ),
    "k3": (make_k3, {}),
    "k3, bf16 experts in groups": (
        make_k3,
        {"mxfp4": False, "num_expert_group": 2, "topk_group": 1, "routed_scaling_factor": 1.5},
    ),
    "k3, other options": (
        make_k3,
        {
            "q_lora_rank": None,
            "mla_use_output_gate": False,
            "linear_attn_config": {"num_heads": 3, "head_dim": 24, "use_full_rank_gate": False},
        },
    ),
}


@pytest.mark.parametrize(("make", "options"), SHAPES.values(), ids=SHAPES)
def test_both_back_ends_give_stock_mlx_lms_ids_and_logits(home, tmp_path, make, options):
    folder = make(tmp_path / "model", **options)
    ids, logits = stock_greedy(folder, PROMPT, 8)
    assert len(set(ids)) > 2
    for backend in ("native", "mlx"):
        notes = Notes()
        with load(folder, backend=backend, observer=notes) as model:
            assert model.complete(PROMPT, max_new=8).finish().output_ids == ids
            for chunk in (None, 5):
                np.testing.assert_allclose(trace(model, PROMPT, 8, chunk).logits, logits, atol=ATOL)
        assert notes.said("Back end").startswith(backend)
        assert notes.warned == []


@pytest.mark.parametrize("backend", ["native", "mlx"])
@pytest.mark.parametrize("fixture", ["tiny_granite", "tiny_k3"])
@pytest.mark.slow
def test_tier_and_cache_size_do_not_change_one_bit(home, hub, request, fixture, backend):
    folder = request.getfixturevalue(fixture)
    hub.publish("test/tiny", folder)
    with load(folder, backend=backend) as model:
        expected = trace(model, PROMPT, 4).logits
    for count in (2, 5, 24, len(catalog_of(folder)) // 2 + 30):
        stop_daemon(home)
        with load("test/tiny", backend=backend, memory=slots(folder, count)) as model:
            np.testing.assert_array_equal(trace(model, PROMPT, 4).logits, expected)


def test_a_config_as_transformers_5_saves_it_runs_the_same(home, tiny_granite, tmp_path):
    folder = shutil.copytree(tiny_granite, tmp_path / "saved")
    config = json.loads((folder / "config.json").read_text())
    config.pop("rope_scaling", None)
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}
    (folder / "config.json").write_text(json.dumps(config))
    with load(folder, backend="native") as model:
        assert trace(model, PROMPT, 6).ids == stock_greedy(tiny_granite, PROMPT, 6)[0]
        assert engine_of(model).memory_plan.footprint.per_score == 0


MISMATCHES = [
    (
        without_tensor("model.layers.1.input_layernorm.weight"),
        "lacks model.layers.1.input_layernorm",
    ),
    (
        without_tensor("model.layers.0.self_attn.k_proj.weight"),
        "lacks model.layers.0.self_attn.k_proj",
    ),
    (with_config(attention_bias=True), r"lacks .*_proj.bias"),
    (with_config(vocab_size=99), "has the wrong shape"),
    (with_config(intermediate_size=8), "do not match config.json"),
    (with_config(hidden_act="gelu"), "gelu is not supported"),
    (with_config(num_experts_per_tok=0), "no usable num_experts_per_tok"),
    (with_config(max_position_embeddings=0), "no usable max_position_embeddings"),
    (with_config(num_attention_heads=0), "incomplete or unsupported"),
    (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer"),
]


def test_a_weight_is_never_left_at_its_random_initial_value(home, tiny_granite, tmp_path):
    for number, (spoil, sentence) in enumerate(MISMATCHES):
        folder = shutil.copytree(tiny_granite, tmp_path / str(number))
        spoil(folder)
        with pytest.raises(DeltafinError, match=sentence):
            load(folder)
