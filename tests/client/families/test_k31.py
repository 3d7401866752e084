"""K3.1 in other dimensions and forms, and the configs that it refuses."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest

from deltafin.client import DeltafinError, load
from deltafin.client.engine.description import ModelFiles
from deltafin.client.families import FAMILIES
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.installed.recognition import recognise
from deltafin.tiers.names.origin import ALIASES
from support import k3_plan
from support.internals import engine_of, forward
from support.k31 import by_position, make_k31, selections
from support.k31_reference import reference_pass
from support.prompts import random_ids
from support.running import catalog_of, run, slots, trace
from support.store import REPO, unit_files

PROMPT = random_ids(37)
OFF = {"draft": "off", "saved_state": "off"}


@pytest.fixture(scope="module")
def tiny_k31(tmp_path_factory):
    return make_k31(tmp_path_factory.mktemp("k31"))


def edited(folder, target, **changes):
    """A copy with those keys of `dsa_config` changed."""
    path = shutil.copytree(folder, target) / "config.json"
    config = json.loads(path.read_text())
    config["text_config"]["dsa_config"] |= changes
    config["text_config"] |= changes.get("text", {})
    path.write_text(json.dumps(config))
    return target


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dsa", "others"),
    [
        ({"index_num_heads": 37, "index_head_dim": 13, "index_topk": 23}, {}),
        ({"index_num_heads": 1, "index_topk": 1}, {"mla_use_output_gate": False}),
        ({"dsa_layers": [5]}, {"num_attention_heads": 5, "kv_lora_rank": 27, "q_lora_rank": 19}),
    ],
)
def test_other_dimensions_give_what_float64_gives(home, tmp_path, dsa, others):
    folder, reference = make_k31(tmp_path / "model", dsa_config=dsa, **others), None
    top_k = (k3_plan.TINY_INDEXER | dsa)["index_topk"]
    for backend in ("native", "mlx"):
        with load(folder, backend=backend, **OFF) as model, selections() as made:
            got = trace(model, PROMPT, 5, chunk=17)
        logits, chosen = reference = reference or reference_pass(folder, PROMPT + got.ids[:-1])
        assert by_position(made) == {
            n: [layer[n] for layer in chosen] for n in range(top_k, len(logits))
        }
        np.testing.assert_allclose(got.logits, logits[len(PROMPT) - 1 :], rtol=0, atol=1e-3)


def test_natively_a_row_has_the_same_bits_alone_or_among_others(plain):
    model = plain("tiny_k31")
    whole, *cut = (trace(model, PROMPT, 2, chunk).logits for chunk in (None, 1, 10))
    np.testing.assert_array_equal(cut, [whole, whole])


def test_up_to_top_k_tokens_it_has_k3s_bits(plain, tiny_k31, common_home, tmp_path):
    k3, top_k = shutil.copytree(tiny_k31, tmp_path / "k3"), k3_plan.TINY_INDEXER["index_topk"]
    for path in k3.glob("*.safetensors"):
        kept = {name: each for name, each in mx.load(path).items() if ".indexer." not in name}
        mx.eval(kept)
        mx.save_safetensors(path, kept)
    text = k3_plan.plan_config(k3_plan.TINY)
    k3_plan.write_small_files(k3, text, k3_plan.plan_shards(text))
    with load(k3, home=common_home.root, **OFF) as dense:
        ours, theirs = (trace(m, PROMPT[: top_k - 1], 3).logits for m in (plain("tiny_k31"), dense))
    assert [np.array_equal(*pair) for pair in zip(ours, theirs, strict=True)] == [True, True, False]


def test_its_matrices_are_in_the_store_and_its_keys_in_the_plan(plain, tiny_k31):
    catalog, engine = catalog_of(tiny_k31), engine_of(plain("tiny_k31"))
    resident = {p.tensor.name for u in catalog.of_kind(Kind.RESIDENT) for p in catalog.pieces_of(u)}
    indexed = {name.partition(".indexer.")[2] for name in resident if ".indexer." in name}
    assert indexed == {"k_norm.weight", "k_norm.bias"}
    state = engine.network.make_cache()
    forward(engine, PROMPT[:2], state)
    engine.rest()
    held = sum(array.nbytes for cache in state[3:] for array in cache.export(0, 1))
    assert held == engine.memory_plan.footprint.per_position == 2 * 4 * (32 + 8 + 20)


def test_the_real_sizes_add_up_to_what_is_published():
    def total(**more):
        shards = k3_plan.plan_shards(k3_plan.plan_config(k3_plan.REAL, num_experts=1, **more))
        tensors = [tensor for shard in shards for tensor in shard.tensors]
        return np.array([len(tensors), sum(tensor.nbytes for tensor in tensors)])

    added = total(dsa_config=k3_plan.REAL_INDEXER) - total()
    assert added.tolist() == [497_340 - 497_220, 357_052_416]


@pytest.mark.slow
def test_packed_or_streamed_it_has_the_same_bits_and_an_int8_spine_runs(home, hub, tmp_path):
    dsa = {"index_num_heads": 16, "index_head_dim": 64}
    folder = make_k31(tmp_path / "model", dsa_config=dsa, hidden_size=256, q_lora_rank=64)
    with load(folder, **OFF) as model:
        expected = trace(model, PROMPT, 3).logits
    hub.publish(REPO, folder)
    assert run("deltafin", "setup", REPO, "--full", "--spine", "int8").returncode == 0
    assert run("deltafind", "stop").returncode == 0
    with load(REPO, memory=slots(folder, 3), spine="original", **OFF) as model:
        assert engine_of(model).store.packs
        np.testing.assert_array_equal(trace(model, PROMPT, 3).logits, expected)
    found = []
    for backend in ("native", "mlx"):
        with load(REPO, spine="int8", backend=backend, **OFF) as model:
            matrices = engine_of(model).weights.matrices
            assert {m.form.format for name, m in matrices.items() if ".wq_b" in name} == {"int8"}
            found.append(trace(model, PROMPT, 1).logits)
    np.testing.assert_allclose(*found, rtol=0, atol=1e-3)


REFUSED = [
    ({"index_rope_dim": 64}, "index_rope_dim 64 is not supported"),
    ({"index_k_norm_type": "rmsnorm"}, "index_k_norm_type rmsnorm is not supported"),
    ({"index_topk_freq": 4}, "index_topk_freq 4 is not supported"),
    *(({"index_topk": value}, "no usable index_topk") for value in (0, -1, 1.5, "8", True, None)),
    ({"index_num_heads": 0}, "no usable index_num_heads"),
    ({"index_head_dim": 1 << 40}, "no usable index_head_dim"),
    ({"index_head_dim": 21}, "indexer.* has the wrong shape"),
    *(({"dsa_layers": value}, "dsa_layers is no list") for value in (None, "all", 4, [4.0])),
    *(({"dsa_layers": [4, n]}, f"dsa_layers has {n}, which is no MLA") for n in (0, 3, 6, -1)),
    ({"dsa_layers": [4]}, "no use for .*layers.4.self_attn.indexer"),
    *(({"text": {"dsa_config": value}}, "dsa_config is missing") for value in (None, [])),
    ({"text": {"q_lora_rank": None}}, "needs a q_lora_rank"),
]


def test_other_mathematics_and_malformed_settings_are_refused_by_name(tiny_k31, tmp_path):
    catalog = catalog_of(tiny_k31)
    for number, (changes, cause) in enumerate(REFUSED):
        with pytest.raises(DeltafinError, match=cause):
            ModelFiles(edited(tiny_k31, tmp_path / str(number), **changes)).check(catalog)
    ModelFiles(edited(tiny_k31, tmp_path / "ignored", index_skip_topk_offset=3)).check(catalog)


@pytest.mark.slow
def test_they_are_refused_before_the_download(home, hub, tiny_k31, tmp_path):
    hub.publish(REPO, edited(tiny_k31, tmp_path / "model", index_rope_dim=64))
    result = run("deltafin", "setup", REPO)
    assert (result.returncode, "index_rope_dim 64" in result.stderr) == (1, True)
    with pytest.raises(DeltafinError, match="index_rope_dim 64"):
        load(REPO)
    assert unit_files(home.root) == {}


def test_a_model_that_was_cut_short_may_list_the_layers_that_it_lost(tiny_k31):
    config = json.loads((tiny_k31 / "config.json").read_text())
    config["text_config"]["num_hidden_layers"] = 4
    layers = FAMILIES["kimi_k31"].stock(config).layers
    assert ["indexer" in layer.self_attn for layer in layers] == [False, False, False, True]


def test_its_folder_is_taken_for_the_alias_and_the_alias_is_no_drafter(home, tiny_k31):
    assert recognise(str(tiny_k31), None).repo == ALIASES["kimi-k3.1"]
    with pytest.raises(DeltafinError, match=r"kimi-k3\.1 is far too large to draft"):
        load(tiny_k31, draft="kimi-k3.1")
