"""Mixtral, OLMoE, Qwen3-MoE, gpt-oss and Kimi Linear, against stock mlx-lm."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.base import create_causal_mask
from mlx_lm.models.rope_utils import initialize_rope

from deltafin.client import DeltafinError, load
from deltafin.client.engine.sweep import SequenceStep
from deltafin.client.families import FAMILIES
from deltafin.client.profile import Profile
from deltafin.tiers.catalog.layouts import layout_for
from deltafin.tiers.catalog.layouts.layout import GLU
from deltafin.tiers.catalog.units import Kind
from support.checkpoints import make_family
from support.drafting import Eager, knowing
from support.family_plans import CONFIGS
from support.homes import shared_home
from support.internals import engine_of, forward, shared_of
from support.running import Notes, catalog_of, trace
from support.saved_state import assert_goes_on_from_disk
from support.stock import load_stock, resave, stock_greedy, uncompiled
from support.tensors import edit_json

PROMPT = [(37 * place) % 251 + 1 for place in range(17)]
ATOL = 1e-3
BACKENDS = ("native", "mlx")


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    with shared_home(tmp_path_factory) as home:
        off = {"draft": "off", "saved_state": "off"}
        yield lambda folder, **options: load(folder, home=home.root, **off, **options)


@pytest.fixture(scope="module", params=CONFIGS)
def folder(request, tmp_path_factory):
    return make_family(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def expected(folder):
    ids, logits = stock_greedy(folder, PROMPT, 7)
    assert len(ids) == 7 and len(set(ids)) > 2
    return ids, logits


@pytest.fixture(scope="module", params=BACKENDS)
def model(request, folder, opened):
    notes = Notes()
    with opened(folder, backend=request.param, observer=notes) as model:
        assert notes.said("Back end").startswith(request.param) and notes.warned == []
        yield model


def test_a_prompt_in_any_chunks_gives_stock_logits(model, expected):
    for chunk in (None, 4):
        np.testing.assert_allclose(trace(model, PROMPT, 7, chunk).logits, expected[1], atol=ATOL)


def test_rejected_drafts_change_no_id(model, expected, monkeypatch):
    shared = shared_of(model)
    monkeypatch.setattr(shared, "drafter", knowing(PROMPT + expected[0], lambda at: at % 3 == 0))
    monkeypatch.setattr(shared, "lengths", Eager())
    reply = model.complete(PROMPT, max_new=7).finish()
    assert reply.output_ids == expected[0]
    assert 0 < reply.stats.accepted < reply.stats.drafted


def test_sequences_at_different_positions_share_a_pass(model, expected):
    engine, (ids, logits) = engine_of(model), expected
    state = engine.network.make_cache()
    forward(engine, PROMPT, state)
    steps = [
        SequenceStep(ids[:3], state, scored=3),
        SequenceStep(PROMPT, engine.network.make_cache()),
    ]
    engine.run(steps, Profile())
    np.testing.assert_allclose(steps[0].logits, logits[1:4], atol=ATOL)
    np.testing.assert_allclose(steps[1].logits, logits[:1], atol=ATOL)


def test_state_from_the_disk_continues_a_sequence(model, expected, tmp_path, monkeypatch):
    assert_goes_on_from_disk(model, PROMPT, expected[0], tmp_path, monkeypatch)


def test_a_chat_is_answered(model):
    reply = model.chat([{"role": "user", "content": "Hi"}], max_new=3).finish()
    assert len(reply.output_ids) == 3 and reply.text + reply.reasoning


def _resident_bytes(folder):
    return catalog_of(folder).bytes_of(Kind.RESIDENT)


def _runs_in_mlx_lms_names(opened, folder, saved, logits):
    resave(folder, saved)
    # A matrix under a name that the layout lacks would be resident, and still give these logits.
    assert _resident_bytes(saved) <= _resident_bytes(folder)
    with opened(saved) as model:
        np.testing.assert_allclose(trace(model, PROMPT, len(logits)).logits, logits, atol=ATOL)


def test_the_names_that_mlx_lm_saves_run_the_same(opened, folder, expected, tmp_path):
    _runs_in_mlx_lms_names(opened, folder, tmp_path, expected[1])


@pytest.mark.parametrize("fixture", ["tiny_granite", "tiny_k3"])
def test_so_do_those_of_granite_and_k3(opened, request, fixture, tmp_path):
    folder = request.getfixturevalue(fixture)
    _runs_in_mlx_lms_names(opened, folder, tmp_path, stock_greedy(folder, PROMPT, 2)[1])


@pytest.mark.parametrize("family", ["qwen3_moe", "olmoe", "mixtral"])
def test_so_do_experts_that_transformers_5_stacked_and_fused(opened, tmp_path, family):
    logits = stock_greedy(make_family(tmp_path, family), PROMPT, 2)[1]
    path = tmp_path / "model.safetensors"
    tensors = mx.load(str(path))
    gate, up, down = ("w1", "w3", "w2") if family == "mixtral" else GLU
    for block in {name.partition("experts.")[0] for name in tensors if "experts." in name}:
        stacks = [
            mx.stack([tensors.pop(f"{block}experts.{n}.{part}.weight") for n in range(6)])
            for part in (gate, up, down)
        ]
        tensors[f"{block}experts.gate_up_proj"] = mx.concatenate(stacks[:2], axis=1)
        tensors[f"{block}experts.down_proj"] = stacks[2]
    mx.eval(tensors)
    mx.save_safetensors(str(path), tensors)
    with opened(tmp_path) as model:
        np.testing.assert_allclose(trace(model, PROMPT, 2).logits, logits, atol=ATOL)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
OPTIONS = [
    ("qwen3_moe", {"mlp_only_layers": [0], "norm_topk_prob": False, "tie_word_embeddings": True}),
    ("qwen3_moe", {"rope_scaling": YARN}),
    ("olmoe", {"norm_topk_prob": True, "attention_bias": True, "num_key_value_heads": 2}),
    ("mixtral", {"sliding_window": 5}),
]


@pytest.mark.parametrize(("family", "options"), OPTIONS)
def test_a_configs_options_hold_also_where_mlx_lm_passes_over_them(
    opened, tmp_path, family, options
):
    stock = load_stock(make_family(tmp_path, family, **options))
    hidden = stock.model.embed_tokens(mx.array([PROMPT]))
    mask = create_causal_mask(len(PROMPT), window_size=options.get("sliding_window"))
    with uncompiled():
        for layer in stock.layers:
            if "rope_scaling" in options:
                layer.self_attn.rope = initialize_rope(32, 10000.0, False, YARN)
            hidden = layer(hidden, mask)
        head = stock.get("lm_head") or stock.model.embed_tokens.as_linear
        logits = np.array(head(stock.model.norm(hidden))[0, -1:])
    for backend in BACKENDS:
        with opened(tmp_path, backend=backend) as model:
            np.testing.assert_allclose(trace(model, PROMPT, 1, 8).logits, logits, atol=ATOL)


def _frame(family, **changes):
    return FAMILIES[family].stock(CONFIGS[family] | {"model_type": family} | changes)


def _both_back_ends_give(opened, folder, stock):
    with uncompiled():
        logits = np.array(stock(mx.array([PROMPT]))[0, -1:])
        as_it_was = np.array(load_stock(folder)(mx.array([PROMPT]))[0, -1:])
    assert np.abs(logits - as_it_was).max() > 10 * ATOL
    for backend in BACKENDS:
        with opened(folder, backend=backend) as model:
            np.testing.assert_allclose(trace(model, PROMPT, 1).logits, logits, atol=ATOL)


UNROUNDED = CONFIGS["gpt_oss"]["rope_scaling"] | {"truncate": False}


def test_the_published_gpt_oss_slows_its_pairs_along_a_ramp_from_8_09_to_17_40():
    scaling = UNROUNDED | {"original_max_position_embeddings": 4096}
    rope = _frame("gpt_oss", head_dim=64, rope_scaling=scaling).layers[1].self_attn.rope
    pairs = np.arange(32)
    ramp = np.clip((pairs - 8.09278) / (17.39802 - 8.09278), 0, 1)
    frequencies = 150000 ** (-pairs / 32) * (1 - ramp + ramp / 32)
    np.testing.assert_allclose(1 / np.array(rope._freqs), frequencies, rtol=1e-4)
    assert rope.mscale == pytest.approx(1.34657, abs=1e-5)


@pytest.mark.parametrize("change", [{"truncate": False}, {"attention_factor": 1.0}])
def test_what_mlx_lms_yarn_ignores_reaches_the_logits(opened, tmp_path, change):
    scaling = CONFIGS["gpt_oss"]["rope_scaling"] | change
    stock = load_stock(make_family(tmp_path, "gpt_oss", rope_scaling=scaling))
    for layer, own in zip(
        stock.layers, _frame("gpt_oss", rope_scaling=scaling).layers, strict=True
    ):
        layer.self_attn.rope = own.self_attn.rope
    _both_back_ends_give(opened, tmp_path, stock)


def test_kimi_linears_latent_has_the_publishers_epsilon_and_not_the_configs(opened, tmp_path):
    stock = load_stock(make_family(tmp_path, "kimi_linear", rms_norm_eps=0.3))
    stock.layers[2].self_attn.kv_a_layernorm.eps = 1e-6
    _both_back_ends_give(opened, tmp_path, stock)


def test_yarn_lengthens_the_context_by_itself_under_either_key():
    yarn = YARN | {"original_max_position_embeddings": 2048}
    for key in ("rope_scaling", "rope_parameters"):
        assert _frame("qwen3_moe", **{key: yarn}).args.max_position_embeddings == 8192
    assert _frame("qwen3_moe", rope_scaling=YARN).args.max_position_embeddings == 4096


def test_qwen3_takes_the_defaults_of_transformers():
    args = _frame("qwen3_moe", head_dim=None, mlp_only_layers=None).args
    assert (args.head_dim, args.mlp_only_layers) == (16, [])


def test_a_config_as_transformers_5_saves_it_runs_the_same(opened, folder, expected, tmp_path):
    path = shutil.copytree(folder, tmp_path / "saved") / "config.json"
    config = json.loads(path.read_text())
    rope = config.pop("rope_scaling", None) or {"rope_type": "default"}
    config["rope_parameters"] = rope | {"rope_theta": config.pop("rope_theta")}
    if config["model_type"] == "qwen3_moe":
        config["num_local_experts"] = config.pop("num_experts")
    path.write_text(json.dumps(config))
    with opened(path.parent) as model:
        np.testing.assert_allclose(trace(model, PROMPT, 1).logits, expected[1][:1], atol=ATOL)


@pytest.mark.parametrize("method", ["awq", "gptq", "modelopt", "mxfp4", "compressed-tensors"])
def test_another_tools_quantization_is_refused_by_name_before_any_download(method):
    config = CONFIGS["qwen3_moe"] | {"quantization_config": {"quant_method": method}}
    with pytest.raises(DeltafinError, match=f"quantized with {method}.*, which is not supported"):
        layout_for(config | {"model_type": "qwen3_moe"}, "model")


def test_so_is_a_k3_that_was_compressed_in_another_format(tiny_k3):
    config = json.loads((tiny_k3 / "config.json").read_text())
    config["text_config"]["quantization_config"]["format"] = "nvfp4-pack-quantized"
    with pytest.raises(DeltafinError, match="with compressed-tensors nvfp4-pack-quantized, which"):
        layout_for(config, "model")


UNSUPPORTED = {
    "mixtral": {"hidden_act": "gelu"},
    "olmoe": {"clip_qkv": 8.0},
    "qwen3_moe": {"use_sliding_window": True},
    "gpt_oss": {"swiglu_limit": 5.0},
    "kimi_linear": {"hidden_act": "situ"},
}


def test_an_option_that_would_be_ignored_is_refused_by_name(opened, folder, tmp_path):
    changes = next(each for name, each in UNSUPPORTED.items() if folder.name.startswith(name))
    edit_json(shutil.copytree(folder, tmp_path / "changed") / "config.json", **changes)
    with pytest.raises(DeltafinError, match=f"{next(iter(changes))} .* is not supported"):
        opened(tmp_path / "changed")


IGNORED = [
    ("mixtral", {"head_dim": 32}, "head_dim 32"),
    ("qwen3_moe", {"attention_bias": True}, "attention_bias True"),
    ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha 1.0"),
    ("kimi_linear", {"mla_use_nope": False}, "mla_use_nope False"),
    ("olmoe", {"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
    ("olmoe", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor 0.5"),
    ("mixtral", {"rope_scaling": {"type": "longrope"}}, "rope_scaling longrope"),
]


@pytest.mark.parametrize(("family", "changes", "named"), IGNORED)
def test_so_are_the_rarer_ones(family, changes, named):
    with pytest.raises(ValueError, match=f"{named} is not supported"):
        _frame(family, **changes)
