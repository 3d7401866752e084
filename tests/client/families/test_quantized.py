"""Checkpoints that MLX quantized, against stock mlx-lm on the same files in float32."""

import itertools
import json
import shutil

import mlx.core as mx
import numpy as np
import pytest

from deltafin.client import DeltafinError, load
from deltafin.client.engine.memory_needs import resident_bytes
from deltafin.tiers.catalog.quantized import (
    BITS,
    GROUP_SIZES,
    affine_groupings,
    companions_of,
)
from deltafin.tiers.catalog.units import Kind
from support.checkpoints import make_family, make_granite, make_k3
from support.family_plans import CONFIGS
from support.quantizing import quantize
from support.running import assert_back_ends_give, catalog_of, run, slots, trace
from support.stock import stock_greedy
from support.tensors import edit_json, with_config, without_tensor

PROMPT = [(37 * place) % 251 + 1 for place in range(13)]
WIDE = {"hidden_size": 128, "intermediate_size": 128, "num_local_experts": 4}


def in_turn():
    """Gives each module the next format, and leaves some as floats."""
    formats = [{"bits": bits, "group_size": size} for size in GROUP_SIZES for bits in BITS]
    turns = itertools.cycle([*formats, False, {"bits": 4, "group_size": 32, "mode": "mxfp4"}])
    return lambda path, module: next(turns)


def agrees_with_stock(folder, reference=None):
    ids, logits = stock_greedy(reference or folder, PROMPT, 5)
    assert len(set(ids)) > 2
    assert_back_ends_give(folder, PROMPT, ids, logits, atol=1e-3)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """As `mlx_lm.convert -q` leaves Granite: 4 bits, but 8 for routers and `o_proj`."""
    root = tmp_path_factory.mktemp("quantized")
    return quantize(make_granite(root / "original", **WIDE), root / "tied")


def test_the_default_conversion_runs_with_its_tied_head(home, tied):
    assert affine_groupings(json.loads((tied / "config.json").read_text())) == [(64, 4), (64, 8)]
    agrees_with_stock(tied)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_every_format_runs_beside_the_others_in_one_model(home, tmp_path, dtype):
    options = WIDE | {"tie_word_embeddings": False, "attention_bias": True}
    original = make_granite(tmp_path / "original", **options)
    folder = quantize(original, tmp_path / "mixed", dtype=dtype, own=in_turn())
    assert len(affine_groupings(json.loads((folder / "config.json").read_text()))) == 18
    agrees_with_stock(folder)


@pytest.mark.parametrize(
    "settings",
    [
        (4, 32, "mxfp4"),
        pytest.param((8, 32, "mxfp8"), marks=pytest.mark.slow),
        pytest.param((4, 16, "nvfp4"), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_model_that_is_in_one_mode_of_floats_throughout_runs(home, tmp_path, settings):
    original = make_granite(tmp_path / "original")
    agrees_with_stock(quantize(original, tmp_path / "quantized", *settings, own=lambda *_: True))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["kimi_k3", *CONFIGS])
def test_every_family_runs_once_mlx_lm_has_renamed_and_quantized_it(home, tmp_path, family):
    root = tmp_path / "original"
    original = make_family(root, family) if family in CONFIGS else make_k3(root)
    agrees_with_stock(quantize(original, tmp_path / "quantized", group=32))


@pytest.mark.parametrize("family", ["mixtral", "kimi_linear"])
def test_older_conversions_in_the_publishers_names_are_not_quantized_again(home, tmp_path, family):
    """They have numbered experts, or `kv_b_proj` whole. The reference has their codes expanded."""
    expanded = make_family(tmp_path / "expanded", family)
    folder = shutil.copytree(expanded, tmp_path / "quantized")
    floats, packed = (mx.load(str(expanded / "model.safetensors")) for _ in range(2))
    for name in [name for name, array in floats.items() if array.ndim == 2]:
        codes, *levels = mx.quantize(floats[name], 32, 4)
        packed |= dict(zip([name, *companions_of(name)], [codes, *levels], strict=True))
        floats[name] = mx.dequantize(codes, *(each.astype(mx.float32) for each in levels), 32, 4)
    mx.eval(floats, packed)
    mx.save_safetensors(str(expanded / "model.safetensors"), floats)
    mx.save_safetensors(str(folder / "model.safetensors"), packed)
    edit_json(folder / "config.json", quantization={"group_size": 32, "bits": 4})
    agrees_with_stock(folder, expanded)


def test_a_unit_holds_the_scales_and_offsets_of_just_its_rows(tied):
    catalog = catalog_of(tied)
    units = catalog.of_kind(Kind.MATRIX).tolist()
    for unit in units:
        rows = {piece.tensor.name: (piece.row, piece.rows) for piece in catalog.pieces_of(unit)}
        modules = {name.rpartition(".")[0] for name in rows}
        for module, part in itertools.product(modules, ("scales", "biases")):
            assert rows[f"{module}.{part}"] == rows[f"{module}.weight"]
    assert catalog.sizes[units].max() <= catalog.sizes[catalog.of_kind(Kind.EXPERT)].max()
    assert any(piece.row for unit in units for piece in catalog.pieces_of(unit))
    routers = 3 * WIDE["num_local_experts"] * WIDE["hidden_size"]
    size = resident_bytes(catalog, json.loads((tied / "config.json").read_text()))
    assert size == catalog.bytes_of(Kind.RESIDENT) + (4 - 1) * routers  # They have 8 bits.


@pytest.mark.slow
def test_streamed_or_installed_it_gives_the_same_bits_and_refuses_an_int8_spine(home, hub, tied):
    with load(tied) as model:
        expected = trace(model, PROMPT, 3).logits
    hub.publish("test/quantized", tied)
    with load("test/quantized") as model:
        np.testing.assert_array_equal(trace(model, PROMPT, 3).logits, expected)
    with pytest.raises(DeltafinError, match="already quantized"):
        load(tied, spine="int8")
    assert "already quantized" in run("deltafin", "setup", tied, "--spine", "int8").stderr
    assert run("deltafin", "setup", "test/quantized").returncode == 0
    assert run("deltafind", "stop").returncode == 0
    with load("test/quantized", memory=slots(tied, 3)) as model:
        np.testing.assert_array_equal(trace(model, PROMPT, 3).logits, expected)
        assert not model.complete(PROMPT, max_new=3).finish().stats.bytes.get("remote")


LAYER = "model.layers.1"
FAULTS = [
    (with_config(quantization={"bits": 8, "group_size": 32, "mode": "mxfp6"}), "in the mode mxfp6"),
    (with_config(quantization={"bits": 4, "lm_head": {"mode": "nvfp8"}}), "in the mode nvfp8"),
    (with_config(quantization={"mode": "nvfp4", "up": {"global_scale": True}}), "global scales"),
    (with_config(quantization={"bits": 7, "group_size": 64}), "7 bits in groups of 64"),
    (with_config(quantization={"bits": 4, "group_size": 16}), "4 bits in groups of 16"),
    (with_config(quantization="yes"), "no usable quantization"),
    (without_tensor(f"{LAYER}.self_attn.q_proj.scales"), "q_proj.weight has the wrong shape"),
    (without_tensor(f"{LAYER}.self_attn.q_proj.biases"), "q_proj.weight has the wrong shape"),
    (
        without_tensor(f"{LAYER}.block_sparse_moe.router.layer.biases"),
        "its scales have the wrong shape",
    ),
    (without_tensor(f"{LAYER}.block_sparse_moe.switch_mlp.up_proj.biases"), "unsupported format"),
]


@pytest.mark.slow
def test_another_mode_or_a_missing_part_gets_a_sentence(home, tied, tmp_path):
    for number, (spoil, sentence) in enumerate(FAULTS):
        folder = shutil.copytree(tied, tmp_path / str(number))
        spoil(folder)
        with pytest.raises(DeltafinError, match=sentence):
            load(folder)
