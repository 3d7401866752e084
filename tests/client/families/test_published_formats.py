"""Checkpoints in FP8 and INT4, against stock mlx-lm on the floats that their codes stand for."""

import shutil

import mlx.core as mx
import numpy as np
import pytest

from deltafin.client import DeltafinError, load
from deltafin.client.engine.memory_needs import resident_bytes
from deltafin.tiers.catalog.packing import Packing
from deltafin.tiers.catalog.parameters import expert_parameters, spine_parameters
from deltafin.tiers.catalog.units import Kind
from support.checkpoints import make_family, make_granite
from support.converting import Fp8, Int4, convert
from support.running import assert_back_ends_give, catalog_of, run, slots, trace
from support.stock import stock_greedy
from support.tensors import edit_header, edit_json, without_tensor

PROMPT = [(37 * place) % 251 + 1 for place in range(19)]
EVERY = ".*"
# No side is a multiple of 128, or of 32 where the format allows that.
RAGGED = {"hidden_size": 168, "moe_intermediate_size": 136, "head_dim": 72, "num_experts": 3}
WIDE = {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts": 3}
slow = pytest.mark.slow


def converted(root, format, family="qwen3_moe", only=EVERY, **config):
    """The folder, and beside it one named `expanded`."""
    if family == "granite":
        original = make_granite(root / "original", **config)
    else:
        original = make_family(root / "original", family, **config)
    return convert(original, root / "converted", format, only, root / "expanded")


def agrees_with_stock(folder):
    ids, logits = stock_greedy(folder.with_name("expanded"), PROMPT, 4)
    assert len(set(ids)) > 1
    assert_back_ends_give(folder, PROMPT, ids, logits, rtol=0, atol=1e-5 * np.ptp(logits))


@pytest.fixture(scope="module")
def ragged(tmp_path_factory):
    """Even its embedding, head and routers are FP8."""
    return converted(tmp_path_factory.mktemp("fp8"), Fp8(), **RAGGED)


@slow
def test_block_fp8_runs_with_rows_and_columns_that_end_inside_a_block(home, ragged):
    agrees_with_stock(ragged)


CASES = {
    "stacked, one for each": (Fp8((None, None), compressed=True), "granite", {}),
    "scales in BF16": (Fp8((16, 32), "BF16"), "qwen3_moe", RAGGED),
    "exponents": (Fp8((32, 32), "F8_E8M0"), "qwen3_moe", RAGGED),
    "exponents for each row": (Fp8((1, 32), "U8"), "mixtral", {}),
    "a scale for each channel": (Fp8((1, None), "BF16", compressed=True), "qwen3_moe", RAGGED),
    "one for each tensor": (Fp8((None, None), "F16", compressed=True), "qwen3_moe", RAGGED),
    "stacked and fused": (Fp8((16, 32)), "granite", {}),
    "a resident kv_b_proj": (Fp8((32, 32)), "kimi_linear", {}),
    "INT4": (Int4(), "kimi_linear", {}),
    "INT4 in large groups": (Int4(128, "F16"), "qwen3_moe", WIDE),
    "INT4, stacked and tied": (Int4(32, "F32"), "granite", {}),
}


@slow
@pytest.mark.parametrize("case", CASES)
def test_every_kind_of_scale_and_of_expert_gives_the_logits_of_its_floats(home, tmp_path, case):
    format, family, config = CASES[case]
    agrees_with_stock(converted(tmp_path, format, family, **config))


@slow
def test_experts_that_transformers_fused_run_in_fp8(home, tmp_path):
    original = make_family(tmp_path / "original", "qwen3_moe")
    convert(original, tmp_path / "numbered", Fp8((32, 32)), ".*experts.*", tmp_path / "expanded")
    weights = mx.load(str(original / "model.safetensors"))
    for layer in range(2):
        block = f"model.layers.{layer}.mlp.experts"
        gate, up, down = (
            mx.stack([weights.pop(f"{block}.{n}.{part}_proj.weight") for n in range(6)])
            for part in ("gate", "up", "down")
        )
        weights[f"{block}.gate_up_proj"] = mx.concatenate([gate, up], 1)
        weights[f"{block}.down_proj"] = down
    mx.eval(weights)
    mx.save_safetensors(str(original / "model.safetensors"), weights)
    agrees_with_stock(convert(original, tmp_path / "fused", Fp8((32, 32)), ".*experts.*"))


def test_a_matrix_is_cut_only_between_blocks_and_each_part_has_its_own_scales(ragged):
    catalog, starts = catalog_of(ragged), set()
    for unit in catalog.of_kind(Kind.LOOKUP, Kind.MATRIX).tolist():
        pieces = catalog.pieces_of(unit)
        assert len({piece.tensor for piece in pieces}) == len(pieces)
        for codes, scales in zip(pieces[::2], pieces[1::2], strict=True):
            assert scales.tensor.name == f"{codes.tensor.name}_scale_inv"
            assert (scales.row * 128, scales.rows) == (codes.row, -(-codes.rows // 128))
            starts.add(codes.row)
    assert len(starts) > 1
    routers = 2 * RAGGED["num_experts"] * RAGGED["hidden_size"]
    assert resident_bytes(catalog, {}) == catalog.bytes_of(Kind.RESIDENT) + (4 - 1) * routers


@pytest.mark.parametrize(
    ("format", "name"), [(Fp8((1, 32), "BF16", compressed=True), "FP8"), (Int4(), "INT4")]
)
def test_scales_are_neither_counted_as_parameters_nor_packed(tmp_path, format, name):
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 32, "num_experts": 2, "head_dim": 8}
    folder = converted(tmp_path, format, num_hidden_layers=1, **sizes)
    ours, theirs = catalog_of(folder), catalog_of(tmp_path / "original")
    for count in (spine_parameters, expert_parameters):
        assert count(ours, {}).total() == count(theirs, {}).total()
        assert count(ours, {}).most_common(1)[0][0] == name
    packing = Packing(ours)
    units = ours.of_kind(Kind.MATRIX, Kind.EXPERT).tolist()
    assert not any(each.index_start for unit in units for each in packing.layout(unit).pieces)


@slow
def test_installed_beside_packed_bf16_and_streamed_it_gives_the_same_bits(home, hub, tmp_path):
    folder = converted(tmp_path, Fp8((16, 32), "BF16"), only=".*(k_proj|up_proj).*", **WIDE)
    catalog = catalog_of(folder)
    assert Packing(catalog).sizes[catalog.of_kind(Kind.EXPERT)].all()
    agrees_with_stock(folder)
    with load(folder) as model:
        expected = trace(model, PROMPT, 3).logits
    hub.publish("test/fp8", folder)
    assert run("deltafin", "setup", "test/fp8").returncode == 0
    assert "FP8" in run("deltafin", "show", "test/fp8").stdout
    assert "already quantized" in run("deltafin", "setup", "test/fp8", "--spine", "int8").stderr
    assert run("deltafind", "stop").returncode == 0
    with load("test/fp8", memory=slots(folder, 3)) as model:
        np.testing.assert_array_equal(trace(model, PROMPT, 3).logits, expected)


def with_header(name, **changes):
    return lambda folder: edit_header(
        folder / "model.safetensors", lambda h: h[name].update(changes)
    )


LAYER = "model.layers.1"
Q = f"{LAYER}.self_attn.q_proj.weight"
FAULTS = [
    (without_tensor(f"{Q}_scale_inv"), "scales of .*q_proj.weight are missing"),
    (with_header(f"{Q}_scale_inv", shape=[6, 1]), "misshapen"),
    (with_header(f"{Q}_scale_inv", dtype="I32"), "q_proj.weight has the wrong shape"),
    (with_header(f"{Q}_scale_inv", shape=[3, 8], dtype="F8_E4M3"), "as F8_E4M3 .* not supported"),
    (with_header(Q, dtype="F8_E5M2"), "as F8_E5M2 .* not supported"),
    (without_tensor(f"{LAYER}.mlp.gate.weight_scale_inv"), "its scales have the wrong shape"),
    (without_tensor(f"{LAYER}.mlp.experts.1.up_proj.weight_scale_inv"), "unlike the others"),
]


@slow
def test_a_missing_or_misshapen_scale_gets_a_sentence(home, ragged, tmp_path):
    for number, (spoil, sentence) in enumerate(FAULTS):
        spoil(folder := shutil.copytree(ragged, tmp_path / str(number)))
        with pytest.raises(DeltafinError, match=sentence):
            load(folder)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "glm4_moe"])
@pytest.mark.parametrize("scale", ["_scale_2", "_global_scale"])
def test_nvidias_nvfp4_is_refused_by_name_though_the_config_is_silent(tmp_path, model_type, scale):
    folder = make_family(tmp_path, "qwen3_moe")
    tensors = mx.load(str(shard := folder / "model.safetensors"))
    mx.eval(tensors)
    rows, columns = tensors[Q].shape
    tensors |= {Q: mx.zeros((rows, columns // 2), mx.uint8), Q + scale: mx.array(1.0)}
    mx.save_safetensors(str(shard), tensors)
    edit_json(folder / "config.json", model_type=model_type)
    with pytest.raises(DeltafinError, match="quantized with NVIDIA's NVFP4, which is not"):
        catalog_of(folder)


@slow
def test_a_fused_expert_whose_halves_share_one_of_several_blocks_is_refused(home, tmp_path):
    """Its scales could be of the whole, or of each half by itself."""
    with pytest.raises(DeltafinError, match="unsupported format"):
        load(converted(tmp_path, Fp8((64, 32)), "granite", intermediate_size=96))
