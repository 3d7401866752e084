"""Packing changes no bit of the logits, wherever the weights come from, and saves memory."""

import itertools
import json
import os
import signal
import string
import subprocess

import numpy as np
import pytest

from deltafin.client import ExpertStore, load
from deltafin.client.control.launch import ask_daemon, start_daemon, stop_daemon
from deltafin.tiers.catalog.units import Kind
from support.checkpoints import make_family, make_granite, make_partly_packing
from support.family_plans import CONFIGS
from support.hosts import Host
from support.internals import engine_of
from support.running import (
    Notes,
    catalog_of,
    command,
    run_json,
    slots,
    started,
    stored_sizes,
    trace,
)
from support.store import REPO
from support.tensors import as_bytes, raw_tensors

PROMPT = [5, 80, 113, 7, 42, 200, 9]
PLAIN = ["L0-M1", "L1-E3", "L2-E0"]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return make_partly_packing(tmp_path_factory.mktemp("mixed"), PLAIN)


@pytest.fixture
def logits(home, monkeypatch):
    def logits(model, pack, prompt=PROMPT, **options):
        """Of many rows and then of single ones, with the keys of the units that came packed."""
        monkeypatch.setenv("DELTAFIN_PACK", pack)
        with load(model, observer=(notes := Notes()), **options) as loaded:
            store, packed = engine_of(loaded).store, set()
            finish = store.finish

            def noting(leases):
                packed.update(store.catalog.key(each.unit) for each in leases if each.is_packed)
                finish(leases)

            store.finish = noting
            found = trace(loaded, prompt, 3).logits.view(np.uint32)
        assert not notes.warned and bool(packed) == (pack == "on")
        return found, packed

    return logits


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["native", "mlx"])
@pytest.mark.parametrize("fixture", ["tiny_granite", "tiny_k3"])
def test_the_logits_have_the_same_bits(request, hub, logits, fixture, backend):
    hub.publish(REPO, folder := request.getfixturevalue(fixture))
    expected, _ = logits(folder, "off", backend=backend)
    # It is packed in memory, as it is downloaded, and from the drive; and then unpacked.
    for model, pack in (folder, "on"), (REPO, "on"), (REPO, "off"):
        np.testing.assert_array_equal(logits(model, pack, backend=backend)[0], expected)


@pytest.mark.slow
@pytest.mark.parametrize("family", CONFIGS)
def test_every_family_packs_its_spine_and_keeps_its_bits(hub, logits, tmp_path, family):
    hub.publish(REPO, folder := make_family(tmp_path / "model", family))
    np.testing.assert_array_equal(logits(REPO, "on")[0], logits(folder, "off")[0])


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 14, 200])
def test_units_that_do_not_pack_are_found_out_in_a_cache_of_any_size(hub, logits, mixed, count):
    hub.publish(REPO, mixed)
    memory, prompt = slots(mixed, count), list(range(40, 90))
    expected, _ = logits(mixed, "off", prompt, memory=memory)
    for model in (REPO, REPO, mixed)[: 3 if count > 2 else 2]:
        found, packed = logits(model, "on", prompt, memory=memory)
        np.testing.assert_array_equal(found, expected)
        assert packed.isdisjoint(PLAIN) and ("L1-E4" in packed) == (model == REPO)


@pytest.mark.slow
def test_the_same_memory_holds_a_model_packed_that_it_cannot_hold_plain(home, hub, mixed):
    hub.publish(REPO, mixed)
    run_json("deltafin", "setup", REPO)
    catalog = catalog_of(mixed)
    experts, tensors = catalog.of_kind(Kind.EXPERT), raw_tensors(mixed)
    with ExpertStore.connect(REPO, memory=int(0.97 * catalog.bytes_of(Kind.EXPERT))) as store:
        for _ in range(2):
            for layer in store.layers:
                for number, views in store.stream(layer, range(12)):
                    for name, data in as_bytes(views).items():
                        whole = tensors[f"model.layers.{layer}.block_sparse_moe.{name}"]
                        assert data == whole[number * len(data) :][: len(data)]
                        assert not views[name].flags.writeable
        report = ask_daemon(home)
    assert report.units_read["drive"] == len(experts)
    assert report.memory_used <= 0.97 * catalog.bytes_of(Kind.EXPERT)


@pytest.mark.slow
def test_a_running_client_reads_packed_once_its_model_is_converted(home, hub, mixed):
    hub.publish(REPO, mixed)
    run_json("deltafin", "setup", REPO, env=os.environ | {"DELTAFIN_PACK": "off"})
    with load(REPO) as model:
        before = trace(model, PROMPT, 2).logits, ask_daemon(home).models[0].expert_bytes
        run_json("deltafin", "setup", REPO, "--pack")
        np.testing.assert_array_equal(trace(model, PROMPT, 2).logits, before[0])
        assert ask_daemon(home).models[0].expert_bytes < 0.9 * before[1]


@pytest.mark.slow
def test_a_plain_spine_takes_only_its_reserve_beyond_what_a_stopped_client_holds(
    home, hub, tmp_path, monkeypatch
):
    shape = {"hidden_size": 512, "intermediate_size": 128, "num_hidden_layers": 4}
    other = make_granite(tmp_path / "other", num_local_experts=48, **shape)
    hub.publish(REPO, folder := make_granite(tmp_path / "own", num_local_experts=24, **shape))
    plain = os.environ | {"DELTAFIN_PACK": "off"}
    run_json("deltafin", "setup", REPO, "--stream", env=plain)
    stop_daemon(home)
    start_daemon(home, memory := 60_000_000, on_demand=False)
    line = command("deltafin", "complete", string.printable * 2, "--model", other)
    with started([*line, "--max-new", "200"], stdout=subprocess.PIPE) as client:
        client.stdout.read(1)
        client.send_signal(signal.SIGSTOP)
        with load(REPO) as model:
            trace(model, PROMPT, 2)
            assert memory - slots(folder, 2) < ask_daemon(home).memory_used
            assert ask_daemon(home).memory_used <= memory + slots(folder, 2)


@pytest.mark.slow
def test_a_host_sets_nothing_aside_for_a_spine_that_its_peer_never_reads(home, mixed, tmp_path):
    with Host(tmp_path / "other", memory=slots(mixed, 24)) as host:
        name = f"{host.address}/{host.install(mixed)}"
        host.admit(home)
        with ExpertStore.connect(name, memory=slots(mixed, 1)) as store:
            for layer, number in itertools.product(store.layers, range(7)):
                assert len(list(store.stream(layer, [number]))) == 1
            assert len(ask_daemon(host.home).models[0].experts_in_memory) == 21


@pytest.mark.slow
@pytest.mark.parametrize("stored", ["on", "off"])
def test_another_host_gives_the_same_bits_however_it_stores_them(
    home, hub, logits, mixed, tmp_path, monkeypatch, stored
):
    hub.publish(REPO, mixed)
    with Host(tmp_path / "other") as host:
        with monkeypatch.context() as there:
            there.setenv("DELTAFIN_PACK", stored)
            there.setenv("DELTAFIN_HOME", str(host.home.root))
            run_json("deltafin", "setup", REPO)
        host.admit(home)
        prompt = list(range(40, 90))
        expected, _ = logits(mixed, "off", prompt)
        for pack in ("on", "off"):
            found, _ = logits(f"{host.address}/{REPO}", pack, prompt)
            np.testing.assert_array_equal(found, expected)


@pytest.mark.slow
@pytest.mark.shared
@pytest.mark.granite
def test_granite_takes_at_most_77_percent_and_keeps_its_bits(
    home, hub, logits, granite_files, shared
):
    hub.publish(REPO, granite_files)
    run_json("deltafin", "setup", REPO)
    catalog = catalog_of(granite_files)
    on_disk = sum(path.stat().st_blocks * 512 for path in home.drive.rglob("*.unit"))
    assert stored_sizes(catalog).sum() < on_disk < 0.77 * catalog.total_bytes
    prompt = json.loads((shared / "granite/golden.json").read_text())["cases"][0]["prompt_ids"]
    options = {"backend": "native", "memory": "1GB"}
    expected, _ = logits(granite_files, "off", prompt, **options)
    np.testing.assert_array_equal(logits(REPO, "on", prompt, **options)[0], expected)
