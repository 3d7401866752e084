"""Checkpoints and mirrors as people have them: they run, or the message gives the way out."""

import itertools
import json
import shutil

import mlx.core as mx
import pytest
import tokenizers
from mlx_lm import load as stock_load
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model
from sentencepiece import SentencePieceTrainer

from deltafin.client import load
from deltafin.client.engine.description import ModelFiles
from deltafin.tiers.errors import DeltafinError
from deltafin.tiers.names.origin import find_origin
from support import family_plans
from support.checkpoints import make_family, make_granite
from support.internals import engine_of
from support.running import catalog_of, run, run_json
from support.store import unit_files

REPO = "test/tiny"
INDEX = "model.safetensors.index.json"


def edit(path, **changes):
    table = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps({k: v for k, v in (table | changes).items() if v is not ...}))


def without_an_index(folder):
    (folder / INDEX).unlink()


def with_the_index_of_other_shards(folder):
    (folder / INDEX).write_text((folder / INDEX).read_text().replace("of-00002", "of-00009"))


def with_an_empty_index(folder):
    (folder / INDEX).write_text("")


def with_a_malformed_generation_config(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": 5,}')


def with_no_stop_ids_in_the_generation_config(folder):
    edit(folder / "generation_config.json", eos_token_id=[])


def with_another_end_token_in_the_tokenizer(folder):
    edit(
        folder / "tokenizer_config.json",
        eos_token={"content": "<|tool_call|>", "__type": "AddedToken"},
    )


def with_the_end_token_in_a_map_of_its_own(folder):
    edit(folder / "tokenizer_config.json", eos_token=..., added_tokens_decoder=...)
    edit(folder / "special_tokens_map.json", eos_token="<|tool_call|>")


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return make_granite(tmp_path_factory.mktemp("sharded"), shards=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        without_an_index,
        with_the_index_of_other_shards,
        with_an_empty_index,
        with_a_malformed_generation_config,
        with_no_stop_ids_in_the_generation_config,
        with_another_end_token_in_the_tokenizer,
        with_the_end_token_in_a_map_of_its_own,
    ],
)
def test_a_folder_that_runs_in_mlx_lm_runs_with_the_same_stop_tokens(
    change, sharded, home, tmp_path
):
    change(folder := shutil.copytree(sharded, tmp_path / "folder"))
    _, theirs = stock_load(str(folder))
    with load(sharded) as original, load(folder) as model:
        assert engine_of(model).stop_ids == theirs.eos_token_ids
        reply = model.complete("The Nile, again", max_new=3).finish()
        assert reply.prompt_ids == theirs.encode("The Nile, again")
        assert (
            reply.output_ids == original.complete(reply.prompt_ids, max_new=3).finish().output_ids
        )


def runs_in_mlx_lm(folder):
    try:
        model, _ = load_model(folder, lazy=True)
        model(mx.array([[1] * 2]), cache=make_prompt_cache(model))
        model(mx.array([[1]]), cache=make_prompt_cache(model))
    except Exception:
        return False
    return True


@pytest.mark.slow
@pytest.mark.parametrize("family", ["granitemoe", *family_plans.CONFIGS])
def test_a_config_may_lack_every_key_that_mlx_lm_does_without(family, tmp_path):
    folder = make_granite(tmp_path) if family == "granitemoe" else make_family(tmp_path, family)
    path, refused = folder / "config.json", []
    whole = json.loads(path.read_text())
    for key, value in itertools.product(whole, [..., None]):
        path.write_text(json.dumps(whole))
        edit(path, **{key: value})
        try:
            catalog = catalog_of(folder)
            ModelFiles(folder).check(catalog)
        except DeltafinError as error:
            refused += [(key, value, str(error))] * runs_in_mlx_lm(folder)
    assert refused == []


def as_vocabulary_and_merges(folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.model.save(str(folder))
    added = tokenizer.get_added_tokens_decoder().items()
    listed = {token: {"content": each.content, "special": each.special} for token, each in added}
    return {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": listed}


def as_sentencepiece(folder):
    lines = iter([f"The Nile, again and again, {number} times." for number in range(99)])
    with (folder / "tokenizer.model").open("wb") as file:
        options = {"vocab_size": 300, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
        SentencePieceTrainer.train(sentence_iterator=lines, model_writer=file, **options)
    return {"tokenizer_class": "LlamaTokenizer", "added_tokens_decoder": ...}


@pytest.mark.parametrize(
    ("family", "save"), [("qwen3_moe", as_vocabulary_and_merges), ("mixtral", as_sentencepiece)]
)
def test_a_tokenizer_in_an_older_format_gives_the_ids_of_mlx_lm(family, save, home, tmp_path):
    folder = make_family(tmp_path / "folder", family)
    edit(folder / "tokenizer_config.json", **save(folder))
    (folder / "tokenizer.json").unlink()
    _, theirs = stock_load(str(folder))
    with load(folder) as model:
        assert engine_of(model).stop_ids >= theirs.eos_token_ids
        reply = model.complete("The Nile, again", max_new=1).finish()
    assert reply.prompt_ids == theirs.encode("The Nile, again")


@pytest.mark.shared
def test_a_fine_tune_stops_at_its_tokenizers_end_token_too(shared, tmp_path):
    case = json.loads((shared / "cases/stale-stop-id.json").read_text())
    folder, end = make_family(tmp_path, case["family"]), case["tokenizer_config eos_token"]
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([end])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit(folder / "tokenizer_config.json", eos_token=end)
    names = end, case["config eos_token_id names"]
    assert ModelFiles(folder).stop_ids == set(map(tokenizer.token_to_id, names))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_act": "gelu"}, "hidden_act gelu is not supported"),
        ({"logits_scaling": ...}, "incomplete or unsupported"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5 is not supported"),
        ({"max_position_embeddings": -1}, "max_position_embeddings"),
        ({"vocab_size": 7}, "has the wrong shape"),
        ({"attention_bias": True}, r"it lacks .*\.bias"),
        ({"intermediate_size": 8}, "The experts"),
    ],
)
def test_a_config_that_cannot_run_is_found_from_the_headers(changes, cause, sharded, tmp_path):
    folder = shutil.copytree(sharded, tmp_path / "folder")
    ModelFiles(folder).check(catalog_of(folder))
    edit(folder / "config.json", **changes)
    with pytest.raises(DeltafinError, match=cause):
        ModelFiles(folder).check(catalog_of(folder))


@pytest.mark.slow
def test_such_a_config_is_refused_before_the_download(sharded, hub, home, tmp_path):
    edit((folder := shutil.copytree(sharded, tmp_path / "folder")) / "config.json", vocab_size=7)
    hub.publish(REPO, folder)
    for line in (["setup", REPO], ["import", folder, "--model", REPO], ["import", folder]):
        result = run("deltafin", *line)
        assert (result.returncode, "is ready" in result.stderr) == (1, False)
        assert "cannot run, so nothing is fetched" in result.stderr
    assert run_json("deltafin", "status")["models"] == []
    with pytest.raises(DeltafinError, match="has the wrong shape"):
        load(REPO)
    assert unit_files(home.root) == {}


@pytest.mark.slow
def test_gguf_is_named_as_a_file_a_blob_a_folder_and_a_repo(sharded, hub, home, tmp_path):
    (folder := tmp_path / "folder").mkdir()
    for path in (folder / "tiny-Q4_K_M.gguf", tmp_path / "sha256-1f"):
        path.write_bytes(b"GGUF\3\0\0\0")
        with pytest.raises(DeltafinError, match="is a GGUF file"):
            find_origin(str(path))
    for _ in ("without a config.json", "with one"):
        hub.publish(REPO, folder)
        for model in (folder, REPO):
            with pytest.raises(DeltafinError, match=r"tiny-Q4_K_M\.gguf in .* is a GGUF file"):
                load(model)
        assert "is a GGUF file" in run("deltafin", "import", folder).stderr
        shutil.copy(sharded / "config.json", folder)


@pytest.mark.slow
def test_a_mirror_that_names_no_commit_works_through_its_api_or_gives_the_way_out(
    sharded, hub, home
):
    commit, hub.lacks = hub.publish(REPO, sharded), {"commit", "api"}
    with pytest.raises(DeltafinError, match=f"`hf download {REPO}`.*`deltafin import`"):
        load(REPO)
    assert run("deltafin", "import", sharded).returncode == 0
    hub.lacks = {"commit"}
    assert run("deltafin", "setup", REPO).returncode == 0
    assert commit in [model["revision"] for model in run_json("deltafin", "status")["models"]]


@pytest.mark.slow
def test_a_mirror_that_ignores_range_gives_a_way_out_that_works(sharded, hub, home, tmp_path):
    commit, hub.lacks = hub.publish(REPO, sharded), {"range"}
    refused = run("deltafin", "setup", REPO)
    assert refused.returncode == 1 and f"`hf download {REPO}`" in refused.stderr
    snapshot = shutil.copytree(sharded, tmp_path / "models--test--tiny/snapshots" / commit)
    assert run("deltafin", "import", snapshot).returncode == 0
    assert "2 of 2 shards are whole with the hub's SHA-256" in run("deltafin", "verify").stdout
    assert len(run_json("deltafin", "complete", "Hi", "--max-new", 2)["output_ids"]) == 2


@pytest.mark.slow
def test_import_claims_no_default_that_the_settings_override(sharded, hub, home):
    hub.publish(REPO, sharded)
    home.prepare()
    for named, words in (REPO, "is now the default"), ("granite", f"since model in {home.config}"):
        home.config.write_text(f'model = "{named}"')
        assert words in run("deltafin", "import", sharded, "--model", REPO).stderr
    assert run_json("deltafin", "status")["models"][0]["mode"] == "in place"
