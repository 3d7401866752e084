"""The best-known models in their publishers' formats, on both back ends and on a stand-in GPU."""

import json

import mlx.core as mx
import numpy as np
import pytest

from deltafin.client import load
from deltafin.client.engine.sweep import SequenceStep
from deltafin.client.generic import fitting
from deltafin.client.kernels import choice
from deltafin.client.profile import Profile
from support.converting import LINEAR, Fp8, Int4, convert
from support.generic_models import PROMPT, close_to, make_published, twin_of
from support.gpus import lazy_product, read_late, switch_metal_on
from support.homes import shared_home
from support.internals import engine_of
from support.quantizing import quantize
from support.running import Notes, slots, trace
from support.stock import stock_greedy
from support.tensors import edit_json

pytestmark = pytest.mark.slow

BLOCKS = Fp8((32, 32))
BUT_INDEXERS_WEIGHTS = rf"(?!.*weights_proj){LINEAR}"
ROUTED = r".*\.experts\.\d+\..*"
# What is quantized, and the tensors beside the model's that its publisher ships.
PUBLISHED = {
    "deepseek_v3": (BLOCKS, LINEAR, "model.layers.4.eh_proj.weight"),
    "deepseek_v32": (BLOCKS, BUT_INDEXERS_WEIGHTS, "model.layers.4.shared_head.head.weight"),
    "glm4_moe": (Fp8((1, None), compressed=True), LINEAR, "model.layers.4.embed_tokens.weight"),
    "glm_moe_dsa": (BLOCKS, BUT_INDEXERS_WEIGHTS, "model.layers.4.eh_proj.weight"),
    "granitemoehybrid": (None, "", "lm_head.weight"),
    "kimi_k25": (Int4(), ROUTED, "vision_tower.encoder.blocks.0.wqkv.weight"),
    "minimax": (BLOCKS, LINEAR, None),
    "qwen3_5_moe": (None, "", "model.visual.blocks.0.attn.qkv.weight"),
    "qwen3_next": (BLOCKS, rf"(?!.*in_proj_ba){LINEAR}", "mtp.fc.weight"),
}


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    with shared_home(tmp_path_factory) as home:
        off = {"draft": "off", "saved_state": "off"}
        yield lambda folder, **options: load(folder, home=home.root, **off, **options)


def _edit_tensors(folder, change):
    tensors = mx.load(str(folder / "model.safetensors"))
    mx.eval(tensors)
    mx.save_safetensors(str(folder / "model.safetensors"), change(tensors))


def _both_back_ends_give(opened, folder, logits):
    for backend in ("native", "mlx"):
        notes = Notes()
        with opened(folder, backend=backend, observer=notes) as model:
            assert notes.said("Back end").startswith(backend) and not notes.warned
            close_to(trace(model, PROMPT, len(logits)).logits, logits)


def _converted(folder, format, only):
    """Also gives the logits of stock mlx-lm on the floats that the codes stand for."""
    converted, expanded = (folder.with_name(name) for name in ("converted", "expanded"))
    convert(twin_of(folder), converted, format, only, expanded)
    return converted, stock_greedy(expanded, PROMPT, 3)[1]


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_model_runs_in_its_publishers_names_and_format(opened, tmp_path, name):
    (format, only, extra), folder = PUBLISHED[name], make_published(tmp_path / name, name)
    if format:
        folder, logits = _converted(folder, format, only)
    else:
        logits = stock_greedy(twin_of(folder), PROMPT, 3)[1]
    if extra:
        mx.save_safetensors(str(folder / "model-more.safetensors"), {extra: mx.ones((64, 64))})
        (folder / "model.safetensors").rename(folder / "model-main.safetensors")
    _both_back_ends_give(opened, folder, logits)


def test_qwen3_5_runs_with_its_experts_apart_and_in_fp8_which_mlx_lm_cannot_load(opened, tmp_path):
    folder = make_published(tmp_path / "fused", "qwen3_5_moe")
    logits = _converted(folder, BLOCKS, r".*\.experts\..*")[1]

    def apart(tensors):
        for key in [key for key in tensors if key.endswith("experts.gate_up_proj")]:
            block, (gate, up) = key.rpartition(".")[0], mx.split(tensors.pop(key), 2, axis=1)
            stacks = {"gate": gate, "up": up, "down": tensors.pop(f"{block}.down_proj")}
            for name, stack in stacks.items():
                tensors |= {f"{block}.{n}.{name}_proj.weight": a for n, a in enumerate(stack)}
        return tensors

    _edit_tensors(folder, apart)
    _both_back_ends_give(opened, convert(folder, tmp_path / "apart", BLOCKS, ROUTED), logits)


@pytest.mark.parametrize(
    ("name", "mode", "bits", "group"),
    [
        ("deepseek_v3", "affine", 4, 32),
        ("qwen3_5_moe", "affine", 3, 32),
        ("nemotron_h", "mxfp8", 8, 32),
        ("gemma4_text", "nvfp4", 4, 16),
    ],
)
def test_what_mlx_lm_quantized_runs(opened, tmp_path, name, mode, bits, group):
    source = make_published(tmp_path / "source", name, is_converted=True)
    folder = quantize(source, tmp_path / "quantized", bits, group, mode)
    _both_back_ends_give(opened, folder, stock_greedy(folder, PROMPT, 2)[1])


@pytest.mark.parametrize("name", ["jamba", "deepseek_v3"])
def test_resident_tensors_as_large_as_real_ones_round_nothing(opened, tmp_path, monkeypatch, name):
    monkeypatch.setattr(fitting, "SMALL", 0)
    folder = make_published(tmp_path / name, name)
    with opened(folder) as model:
        close_to(trace(model, PROMPT, 2).logits, stock_greedy(twin_of(folder), PROMPT, 2)[1])


AS_TRANSFORMERS_SAVES = {
    "deepseek_v3": {"rope_theta": None, "rope_scaling": None},
    "glm4_moe": {"rope_theta": None, "rope_scaling": None, "head_dim": None},
    "granitemoehybrid": {
        "layer_types": ["linear_attention", "full_attention", *["linear_attention"] * 2],
        "time_step_limit": [0.001, {"__float__": "Infinity"}],
    },
    "qwen3_next": {
        "full_attention_interval": None,
        "layer_types": ["linear_attention", "full_attention"] * 2,
    },
}


@pytest.mark.parametrize("name", AS_TRANSFORMERS_SAVES)
def test_a_config_as_transformers_5_saves_it_runs_the_same(opened, tmp_path, name):
    folder = make_published(tmp_path / name, name, rope_theta=50.0)
    logits, changes = stock_greedy(twin_of(folder), PROMPT, 1)[1], AS_TRANSFORMERS_SAVES[name]
    config = json.loads((folder / "config.json").read_text())
    rope = (config["rope_scaling"] or {"rope_type": "default"}) | {"rope_theta": 50.0}
    config = {key: value for key, value in (config | changes).items() if value is not None}
    (folder / "config.json").write_text(json.dumps(config))
    edit_json(folder / "config.json", rope_parameters=rope)
    with opened(folder) as model:
        close_to(trace(model, PROMPT, 1).logits, logits)


@pytest.mark.parametrize("name", ["deepseek_v32", "nemotron_h"])
def test_on_metal_nothing_reads_a_slot_after_its_release(home, monkeypatch, tmp_path, name):
    folder = make_published(tmp_path / name, name)
    ids, logits = stock_greedy(twin_of(folder), PROMPT, 3)
    monkeypatch.setattr(choice, "GpuProduct", lazy_product)
    monkeypatch.setattr(mx, "enable_compile", lambda: None)  # On the CPU it takes a minute.
    read_late(monkeypatch)
    wrapped = switch_metal_on(monkeypatch.setattr)
    with load(folder, memory=slots(folder, 6), draft="off", saved_state="off") as model:
        close_to(trace(model, PROMPT, 3).logits, logits)
        engine = engine_of(model)
        step = SequenceStep([*PROMPT, 7, 9], engine.network.make_cache(), scored=3)
        engine.run([step], Profile())
        trace(model, PROMPT[::-1], 1)
        later = SequenceStep(ids[:1], step.state_after(len(PROMPT)))
        engine.run([later], Profile())
    close_to(np.array(later.logits), logits[1:2])
    assert wrapped
