import shutil

import pytest
from huggingface_hub import constants

from deltafin.client import DeltafinError, load
from deltafin.client.drafts import choice, download
from deltafin.client.drafts.ngram import NgramDrafter
from deltafin.client.engine.engine import Engine
from deltafin.client.engine.memory_plan import MemoryPlan
from deltafin.client.saved import states
from deltafin.tiers.catalog.units import CATALOG
from deltafin.tiers.names.origin import ALIASES, REVISIONS
from support.draft_models import eager, make_dense, make_dspark
from support.generic_models import make_published
from support.internals import engine_of, shared_of
from support.running import Notes, flip_bit, run
from support.tensors import edit_header, edit_json
from support.upstream import write_upstream

REPO = "someone/small"
PROMPT = "one two one two one"


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def answer(main, **options):
    """The reply, and what was said."""
    notes = Notes()
    with load(main, observer=notes, saved_state=0, **options) as model:
        return eager(model).complete(PROMPT, max_new=8).finish(), notes


@pytest.fixture(scope="module")
def plain(common_home, tiny_granite):
    return answer(tiny_granite, draft="off", home=common_home)[0].output_ids


@pytest.mark.slow
def test_a_repo_is_announced_resumed_checked_and_then_used_offline(
    hub, home, tiny_granite, dense, plain, monkeypatch
):
    hub.publish(REPO, dense)
    hub.token = "secret"
    monkeypatch.setenv("HF_TOKEN", "secret")
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 20_000)

    class Impatient(Notes):
        def progress(self, label, done, total):
            if label.startswith("Downloading the draft") and done == 40_000:
                raise KeyboardInterrupt

    def interrupted():
        with pytest.raises(KeyboardInterrupt):
            load(tiny_granite, draft=REPO, observer=Impatient())
        hub.requests.clear()
        return next(home.models.glob("drafts.noindex/*.partial/model.safetensors"))

    flip_bit(interrupted(), 30_000)
    reply, notes = answer(tiny_granite, draft=REPO)
    assert reply.output_ids == plain
    assert "arrived damaged" in notes.warned[0]

    interrupted()
    reply, notes = answer(tiny_granite, draft=REPO)
    assert (reply.output_ids, notes.warned) == (plain, [])
    assert notes.said("Drafts").startswith("downloading ")
    assert next(r.range for r in hub.requests if r.range) == "bytes=40000-"
    assert [r.authorization for r in hub.requests if r.path.startswith("/signed")] == [None]

    hub.stop()
    reply, notes = answer(tiny_granite, draft=REPO)
    assert (reply.output_ids, notes.warned) == (plain, [])
    assert notes.said("Drafts").startswith(REPO)
    reply, notes = answer(tiny_granite, draft="someone/else")
    assert reply.output_ids == plain
    assert "check the network" in notes.warned[0]


@pytest.mark.slow
def test_a_whole_copy_in_the_hubs_cache_is_read_in_place(hub, home, tiny_granite, dense, hub_cache):
    revision, cached = hub.publish(REPO, dense), hub_cache / "models--someone--small"
    snapshot = shutil.copytree(dense, cached / "snapshots" / revision)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(revision)
    assert answer(tiny_granite, draft=REPO)[1].said("Drafts").startswith(REPO)
    assert not hub.requests
    (snapshot / "model.safetensors").unlink()
    assert answer(tiny_granite, draft=REPO)[1].said("Drafts").startswith("downloading")


@pytest.mark.slow
def test_a_mixture_on_the_hub_goes_through_the_store(hub, home, tiny_granite, plain):
    hub.publish(REPO, tiny_granite)
    reply, notes = answer(tiny_granite, draft=REPO)
    assert notes.said("Drafts").startswith("downloading up to")
    assert (reply.output_ids, reply.stats.passes) == (plain, 2)
    hub.stop()
    reply, notes = answer(tiny_granite, draft=REPO)
    assert (reply.stats.passes, notes.warned) == (2, [])


@pytest.mark.slow
def test_an_installed_repo_whose_catalog_is_lost_is_mended_and_drafts(hub, home, tiny_granite):
    hub.publish(REPO, tiny_granite)
    load(REPO).close()
    (catalog,) = home.models.rglob(CATALOG)
    catalog.unlink()
    reply, _ = answer(tiny_granite, draft=REPO)
    assert catalog.exists() and reply.stats.passes == 2


@pytest.mark.slow
def test_an_installed_repo_that_is_too_large_is_refused_too(hub, home, tiny_granite, monkeypatch):
    hub.publish(REPO, tiny_granite)
    load(REPO).close()
    hub.stop()
    monkeypatch.setattr(choice, "LARGEST", 1000)
    with pytest.raises(DeltafinError, match=f"^--draft: {REPO} has .* at most 1"):
        load(tiny_granite, draft=REPO)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["deepseek_v3", "qwen3_next"])
def test_a_folder_of_the_generic_family_drafts(home, tmp_path, kind):
    folder = make_published(tmp_path / kind, kind)
    main = shutil.copytree(folder, tmp_path / "main")
    reply, notes = answer(main, draft=folder)
    assert (reply.output_ids, notes.warned) == (answer(main, draft="off")[0].output_ids, [])
    assert notes.said("Drafts").startswith(str(folder)) and reply.stats.accepted > 0


@pytest.mark.slow
def test_what_can_never_draft_is_refused_before_any_download(
    hub, home, tiny_granite, tmp_path, monkeypatch
):
    def published(name, **changes):
        edit_json(make_dense(tmp_path / name) / "config.json", **changes)
        hub.publish(f"someone/{name}", tmp_path / name)
        return f"someone/{name}"

    pickled = make_dense(tmp_path / "pickled")
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    hub.publish("someone/large", make_dense(tmp_path / "large", vocab_size=9000))
    monkeypatch.setattr(choice, "LARGEST", 500_000)
    for draft, sentence in [
        ("nonsense", "was not found"),
        ("someone/absent", "was not found"),
        ("kimi-k3", "far too large"),
        ("someone/large", "at most 500 KB"),
        (tmp_path, "has no config.json"),
        (pickled, "safetensors weights"),
        (published("custom", model_type="own", auto_map={"AutoModel": "own.Own"}), "type own"),
        (published("packed", quantization={"bits": 4}), "quantized"),
        (published("headless", num_attention_heads=0), "headless is incomplete or unsupported"),
    ]:
        with pytest.raises(DeltafinError, match=f"^--draft: .*{sentence}"):
            load(tiny_granite, draft=draft)
    assert not any(request.path.startswith("/signed") for request in hub.requests)


@pytest.mark.slow
def test_a_load_that_is_interrupted_anywhere_leaves_no_client_behind(
    home, tiny_granite, tiny_k3, monkeypatch
):
    class Interrupting(Notes):
        def __init__(self, steps):
            super().__init__()
            self.left = steps

        def step(self, *_):
            self.left -= 1
            if self.left == -1:
                raise KeyboardInterrupt

        inform = warn = step

    def after_a_step(function):
        return lambda *given: observer.step() or function(*given)

    monkeypatch.setenv("DELTAFIN_EFFORT", "high")  # Its warning is the last step of all.
    monkeypatch.setattr(states, "open_saved", after_a_step(states.open_saved))
    monkeypatch.setattr(Engine, "_resident", after_a_step(Engine._resident))
    monkeypatch.setattr(MemoryPlan, "chunk_rows", after_a_step(MemoryPlan.chunk_rows))
    for _ in range(2):  # Only the first says what packing would gain.
        load(tiny_granite, draft=tiny_k3, observer=(observer := Interrupting(100))).close()
    count = 100 - observer.left
    assert count >= 8
    for steps in range(count):
        with pytest.raises(KeyboardInterrupt):
            load(tiny_granite, draft=tiny_k3, observer=(observer := Interrupting(steps)))
        assert not any(home.clients.iterdir()), steps


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])


def poison(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-2] + b"\xff\xff")


def rename(folder):
    def edit(header):
        header["other"] = header.pop("model.norm.weight")

    edit_header(folder / "model.safetensors", edit)


@pytest.mark.parametrize(
    ("spoil", "sentence"),
    [
        (truncate, "is truncated"),
        (rename, "lacks model.norm.weight"),
        (poison, "computed NaN"),
        (lambda folder: edit_json(folder / "config.json", intermediate_size=8), "wrong shape"),
        (lambda folder: (folder / "tokenizer.json").write_text("{"), "is malformed"),
    ],
)
def test_a_damaged_draft_model_costs_one_warning(
    common_home, tiny_granite, plain, tmp_path, spoil, sentence
):
    spoil(make_dense(tmp_path))
    reply, notes = answer(tiny_granite, draft=tmp_path, home=common_home)
    assert reply.output_ids == plain
    assert [sentence in warning for warning in notes.warned] == [True]


def test_a_draft_models_weights_are_planned_for(common_home, tiny_granite, dense, monkeypatch):
    def held(draft):
        with load(tiny_granite, draft=draft, home=common_home, observer=notes) as model:
            return engine_of(model).store._reserve.state, shared_of(model).drafter

    notes, size = Notes(), (dense / "model.safetensors").stat().st_size
    without = held("ngram")[0]
    assert held(dense)[0] == without + size
    monkeypatch.setattr(choice, "LARGEST", 10**16)
    monkeypatch.setattr(download.DraftFiles, "shards", lambda _: {"model.safetensors": 10**15})
    state, drafter = held(dense)
    assert (state, type(drafter), len(notes.warned)) == (without, NgramDrafter, 1)


@pytest.mark.slow
def test_auto_takes_an_imported_dspark_and_keeps_the_ngrams(hub, home, tiny_k3, tmp_path):
    hub.publish(ALIASES["kimi-k3"], tiny_k3, REVISIONS[ALIASES["kimi-k3"]])
    root = write_upstream(tiny_k3, tmp_path / "upstream")
    dspark = make_dspark(root / "k3-draft-dspark", tiny_k3)
    assert run("deltafin", "import", root).returncode == 0
    reply, notes = answer("kimi-k3", draft="ngram")
    plain = reply.output_ids
    assert not any("DSpark" in text for text in notes.informed)
    assert str(dspark) in answer("kimi-k3", draft="dspark")[1].said("Drafts")

    notes = Notes()
    with load("kimi-k3", observer=notes) as model:
        reply = eager(model, 7).complete(PROMPT, max_new=8).finish()
        repeated = shared_of(model).drafter.start().draft_tokens([*range(9), *range(7)])
        assert next(repeated).token == 7
    assert notes.said("Drafts").startswith(f"DSpark from {dspark}")
    assert (reply.output_ids, ["unverified" in text for text in notes.warned]) == (plain, [True])
    assert reply.stats.drafted >= 6 + 5 + 4

    (dspark / "config.json").write_text("{}")
    reply, notes = answer("kimi-k3")
    assert (reply.output_ids, len(notes.warned)) == (plain, 2)
