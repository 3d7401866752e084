"""A model of the generic family in the store: set up, mended, imported, lent and traced."""

import json
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest

from deltafin.client import load
from deltafin.client.control.launch import stop_daemon
from deltafin.client.store.client import StoreClient
from deltafin.daemon.models.describing import describe_again
from deltafin.daemon.protocol import Open
from deltafin.tiers.catalog.layouts.surveyed import LAYOUT
from deltafin.tiers.errors import ModelError
from deltafin.tiers.installed.registry import Registry
from support.drafting import Eager, knowing
from support.generic_models import PROMPT, make_published, twin_of
from support.hosts import Host
from support.internals import engine_of, shared_of
from support.pools import TRACER, Hosts
from support.prompts import in_short_chunks
from support.running import Notes, flip_bit, run, run_json, slots, trace
from support.stock import stock_greedy

pytestmark = pytest.mark.slow

REPO = "maker/next"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_published(tmp_path_factory.mktemp("generic") / "next", "qwen3_next")


@pytest.fixture(scope="module")
def ids(folder):
    return stock_greedy(twin_of(folder), PROMPT, 6)[0]


def _answer(model, **options):
    with load(model, saved_state="off", **options) as loaded:
        return loaded.complete(PROMPT, max_new=6).finish().output_ids


def test_a_repo_is_planned_installed_warmed_and_has_its_layout_mended(home, hub, folder, ids):
    hub.publish(REPO, folder)
    plan = run("deltafin", "setup", REPO, "--dry-run").stdout
    assert "will run. Family: generic, on mlx-lm's model qwen3_next." in plan
    assert "To fetch for maker/next" in plan and "speed" in plan and not [*home.models.glob("*")]
    assert run_json("deltafin", "setup", REPO, "--stream")["path"] == "generic"
    assert _answer(REPO, trace=True) == ids
    with load(REPO) as model:
        assert engine_of(model).store.packing.sizes.any()
    for command in (("warm", "--model", REPO), ("verify", REPO), ("show", REPO)):
        assert (done := run("deltafin", *command)).returncode == 0, done.stderr
    assert [*home.root.rglob("*.jsonl*")]

    (manifest,) = (registry := Registry(home.models)).manifests()
    kept = (registry.folder(manifest) / LAYOUT).read_bytes()
    stop_daemon(home)
    for path in home.root.rglob(LAYOUT):
        flip_bit(path, 30)
    assert _answer(REPO) == ids
    assert (registry.folder(manifest) / LAYOUT).read_bytes() == kept

    manifest.files[LAYOUT] = "0" * 16
    with pytest.raises(ModelError, match="cut into units by another version"):
        describe_again(manifest, Open(REPO, hub.url), lambda *_: None)


def test_a_dry_run_refuses_what_would_not_run(home, hub, tmp_path):
    hub.publish(REPO, make_published(tmp_path / "llama", "llama4"))
    refusal = run("deltafin", "setup", REPO, "--dry-run")
    assert refusal.returncode and "use one that `mlx_lm.convert` wrote" in refusal.stderr


def test_an_import_is_read_in_place(home, hub, folder, ids):
    hub.publish(REPO, folder)
    assert (done := run("deltafin", "import", folder, "--model", REPO)).returncode == 0, done.stderr
    hub.stop()
    assert _answer(REPO) == ids


def test_another_host_lends_it_with_its_layout(home, tmp_path, folder, ids):
    with Host(tmp_path / "host") as host:
        name = host.install(folder)
        home.prepare()
        host.admit(home)
        assert _answer(f"{host.address}/{name}") == ids


def test_working_out_a_layout_imports_no_mlx_in_the_process_that_asks(folder):
    program = (
        "import sys, pathlib, deltafin.daemon.process;"
        "from deltafin.tiers.folders.folder import Folder;"
        "from deltafin.tiers.installed.registry import describe;"
        "found = describe(Folder(pathlib.Path(sys.argv[1])), lambda *_: None);"
        f"assert 'mlx' not in sys.modules; print(found.files[{LAYOUT!r}].decode())"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", program, folder]))["version"]


def test_requests_draft_go_whole_and_foretell_the_next_router(home, folder, ids, monkeypatch):
    notes, steps, step = Notes(), [], StoreClient.step
    monkeypatch.setattr(StoreClient, "step", lambda self, it: (steps.append(it), step(self, it)))
    with load(folder, memory=slots(folder, 12), saved_state="off", observer=notes) as model:
        routes = trace(model, PROMPT, 6).routes
        foretold = [(it, later) for it, later in pairwise(steps) if it.ahead]
        hits = [len({*it.ahead[-1]} & {*later.chosen[-1]}) for it, later in foretold]
        assert sum(hits) / len(hits) > 1.4 * routes.shape[2] ** 2 / 8  # Chance, and a margin.

        shared = shared_of(in_short_chunks(model, 8))
        monkeypatch.setattr(shared, "drafter", knowing(PROMPT + ids, lambda at: at % 3 == 0))
        monkeypatch.setattr(shared, "lengths", Eager())
        reply = model.complete(PROMPT, max_new=6).finish()
        assert reply.output_ids == ids and 0 < reply.stats.accepted < reply.stats.drafted
        assert "layer by layer" in notes.said("Prompt")
        assert model.chat([{"role": "user", "content": "Hi"}], max_new=2).finish().output_ids


def test_a_model_without_whole_prompt_passes_takes_a_long_prompt_in_chunks(home, tmp_path):
    folder, notes = make_published(tmp_path / "afmoe", "afmoe"), Notes()
    with load(folder, memory=slots(folder, 12), observer=notes) as model:
        reply = in_short_chunks(model, 8).complete(PROMPT, max_new=3).finish()
    assert reply.output_ids == stock_greedy(twin_of(folder), PROMPT, 3)[0]
    assert not any("layer by layer" in text for text in notes.informed)


def test_a_pool_has_the_bits_of_one_hosts_logits(home, tmp_path):
    folders = [make_published(tmp_path / name, name) for name in ("deepseek_v3", "nemotron_h")]
    runs = [{"load": {"model": str(each)}, "prompts": [(PROMPT, 3)]} for each in folders]
    with Hosts(tmp_path / "pool", 2) as pool:
        (pool.root / "runs.json").write_text(json.dumps(runs))
        out, _ = pool.run_directly(*TRACER, pool.root)
    assert all(all(result["bytes"]) for result in json.loads(out))
    for each, pooled in zip(folders, np.load(pool.root / "logits.npz").values(), strict=True):
        with load(each) as model:
            np.testing.assert_array_equal(pooled, trace(model, PROMPT, 3).logits)
