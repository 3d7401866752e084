"""Setup, verify and remove, with a real daemon and a hub on loopback."""

import os
import random
import shutil
import signal
import subprocess
import time

import pytest

from deltafin.client import DeltafinError, ExpertStore, Observer, load
from deltafin.client.control.jobs import open_request, run_job
from deltafin.client.control.launch import start_daemon, stop_daemon
from deltafin.daemon.jobs import setup as setup_job
from deltafin.daemon.jobs.context import JobContext
from deltafin.daemon.jobs.range_requests import batches
from deltafin.daemon.models.opener import Opener
from deltafin.daemon.protocol import Setup, SetupPlan, Verify, find_daemon
from deltafin.daemon.settings import load_settings
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.census import census
from deltafin.tiers.drives import volumes
from deltafin.tiers.names.origin import Origin
from support.running import (
    catalog_of,
    command,
    flip_bit,
    run,
    run_json,
    started,
    stored_sizes,
    wait_until,
)
from support.stock import stock_greedy
from support.tensors import as_bytes, k3_expert, raw_tensors

REPO = "test/k3"


@pytest.fixture
def catalog(hub, tiny_k3):
    hub.publish(REPO, tiny_k3)
    return catalog_of(tiny_k3)


def job(kind, *arguments, **options):
    settings = load_settings()
    request = kind(open_request(settings, Origin(REPO)), *arguments, **options)
    return run_job(settings, request, Observer())


def stored(home):
    return {path.name: path for path in home.drive.glob("*/*/*.unit")}


@pytest.mark.slow
def test_stream_becomes_full_fetching_each_byte_once_and_then_needs_no_network(
    home, hub, catalog, tiny_k3
):
    experts = catalog.bytes_of(Kind.EXPERT)
    spine = int(catalog.sizes.sum()) - experts
    plan = run_json("deltafin", "setup", REPO, "--dry-run")
    assert (plan["mode"], plan["bytes_to_fetch"], plan["bytes_to_free"]) == (
        "full",
        spine + experts,
        0,
    )
    assert plan["bytes_to_store"] == stored_sizes(catalog).sum() < 0.9 * (spine + experts)
    assert not home.models.exists() and not home.drive.exists()

    assert run_json("deltafin", "setup", REPO, "--stream")["bytes_to_fetch"] == spine
    assert census(home)[0].bytes_missing == experts
    assert run_json("deltafin", "setup", REPO, "--layers", "2-2")["bytes_to_fetch"] == sum(
        catalog.sizes[catalog.expert_ranges[2]]
    )
    missing = census(home)[0].bytes_missing
    hub.requests.clear()
    result = run("deltafin", "setup", REPO)
    assert "shards have the hub's SHA-256" in result.stderr
    payload = [r for r in hub.requests if r.range and not r.range.startswith("bytes=0-")]
    assert sum(request.bytes_sent for request in payload) == missing
    assert len(payload) == len(catalog.expert_ranges) - 1

    hub.stop()
    stop_daemon(home)
    assert run_json("deltafin", "setup", REPO)["bytes_to_fetch"] == 0
    with load() as model:
        ids = model.complete([1, 2, 3], max_new=5).finish().output_ids
    assert ids == stock_greedy(tiny_k3, [1, 2, 3], 5)[0]


def test_neighbours_share_a_request(tiny_granite):
    catalog = catalog_of(tiny_granite)
    (batch,) = batches(catalog, catalog.expert_ranges[0])
    assert len(batch.ranges) <= 2
    assert batch.size == catalog.sizes[catalog.expert_ranges[0]].sum()


@pytest.mark.parametrize(
    ("arguments", "sentence"),
    [
        (["--stream", "--full"], "goes with neither"),
        (["--layers", "a-b"], "not a range"),
        (["--layers", "3-99"], "experts are in 1-"),
    ],
)
def test_bad_options_get_a_sentence_and_install_nothing(home, catalog, arguments, sentence):
    result = run("deltafin", "setup", REPO, *arguments)
    assert (result.returncode, sentence in result.stderr) == (1, True)
    assert census(home) == []


def test_without_room_for_all_it_streams_and_says_how_much_to_free(home, catalog, monkeypatch):
    settings, told = load_settings(), []
    request = open_request(settings, Origin(REPO))
    home.prepare()
    work = JobContext(home, Opener(home), request.hub, told.append, lambda model: None)

    def set_up(room, mode=None):
        monkeypatch.setattr(volumes, "read_space", lambda _: volumes.Space(room + 500, 500, 4096))
        told.clear()
        setup_job.set_up(work, Setup(request, mode))
        return next(plan for plan in told if isinstance(plan, SetupPlan))

    whole = volumes.Space(0, 0, 4096).taken(stored_sizes(catalog)).sum()
    with pytest.raises(DeltafinError, match="no room for even the spine"):
        set_up(1000)
    with pytest.raises(DeltafinError, match=r"no room for the whole model: free 7 B"):
        set_up(whole - 7, "full")
    assert census(home) == []
    plan = set_up(whole - 7)
    assert (plan.mode, plan.bytes_to_free) == ("stream", 7)
    assert census(home)[0].experts_local == 0


@pytest.mark.parametrize("kills", [4, pytest.param(100, marks=pytest.mark.stress)])
@pytest.mark.timeout(1800)
@pytest.mark.slow
def test_setup_resumes_after_sigkill_at_any_moment(home, hub, catalog, kills):
    rng, hub.delay = random.Random(kills), 0.03
    for _ in range(kills):
        before = {name: path.stat().st_ino for name, path in stored(home).items()}
        address, _ = start_daemon(home, None, on_demand=False)
        seen = len(hub.requests)
        arguments = command("deltafin", "setup", REPO, "--rate-limit", "600KB")
        with started(arguments, stderr=subprocess.DEVNULL) as client:
            wait_until(lambda: len(hub.requests) > seen or client.poll() is not None)  # noqa: B023
            time.sleep(rng.uniform(0, 1.5))
            os.kill(address.pid, signal.SIGKILL)
        wait_until(lambda: not find_daemon(home))
        assert before.items() <= {n: path.stat().st_ino for n, path in stored(home).items()}.items()
        if rng.random() < 0.4:
            job(Setup)
            assert job(Verify).problems == []
            assert (len(stored(home)), list(home.root.rglob("*.partial"))) == (len(catalog), [])
            stop_daemon(home)
            shutil.rmtree(home.root)
    job(Setup)
    assert job(Verify).lines[0].endswith(", 0 damaged.")
    assert len(stored(home)) == len(catalog)


@pytest.mark.slow
def test_a_chat_goes_on_during_a_slow_setup_and_ctrl_c_ends_the_job(home, catalog, tiny_k3):
    arguments = command("deltafin", "setup", REPO, "--rate-limit", "10KB/s")
    with started(arguments, stderr=subprocess.PIPE, text=True) as client:
        wait_until(lambda: census(home))
        with pytest.raises(DeltafinError, match="Another command is at work"):
            job(Verify)
        with load(REPO) as model:
            ids = model.complete([1, 2, 3], max_new=3).finish().output_ids
        assert ids == stock_greedy(tiny_k3, [1, 2, 3], 3)[0]
        assert client.poll() is None
        client.send_signal(signal.SIGINT)
        assert client.wait(30) == 130
    wait_until(lambda: "Cancelled the setup" in home.log.read_text())


@pytest.mark.slow
def test_bytes_that_were_spoiled_on_the_way_are_found_by_the_hash(home, hub, catalog, tiny_k3):
    unit = catalog.expert_ranges[1][0]
    (file, offset, _), *_ = catalog.extents_of(unit)
    with ExpertStore.connect(REPO) as store:
        with hub.spoiling(catalog.files[file], offset), store.experts(1, [0]) as experts:
            spoiled = as_bytes(experts[0])
        assert any("was damaged: unit L1-E0 was fetched again" in line for line in job(Setup).lines)
        expected = k3_expert(raw_tensors(tiny_k3), 1, 0)
        assert spoiled != expected
        wait_until(lambda: [as_bytes(views) for _, views in store.stream(1, [0])] == [expected])
    assert job(Verify).problems == []


def test_a_mirror_that_always_spoils_a_shard_is_not_trusted(home, hub, catalog):
    (file, offset, _), *_ = catalog.extents_of(len(catalog) - 1)
    with hub.spoiling(catalog.files[file], offset):
        with pytest.raises(DeltafinError, match="even when fetched again"):
            job(Setup)
        assert job(Verify).problems == [f"{catalog.files[file]} differs from the hub's SHA-256."]
    assert job(Verify, repair=True).problems == job(Verify).problems == []


@pytest.mark.slow
def test_verify_names_damage_and_repairs_it_only_when_asked(home, hub, catalog):
    job(Setup)
    files = stored(home)
    flip_bit(files["L1-E0.unit"], 9)
    os.truncate(files["L2-E1.unit"], 100)
    result = run("deltafin", "verify")
    assert result.returncode == 1
    assert "2 damaged" in result.stdout and "L1-E0.unit is damaged" in result.stdout
    assert files["L2-E1.unit"].stat().st_size == 100
    assert run("deltafin", "verify", REPO, "--repair").returncode == 0
    hub.stop()
    offline = run("deltafin", "verify")
    assert (offline.returncode, "0 damaged" in offline.stdout) == (0, True)
    assert "not all compared" in offline.stdout


@pytest.mark.slow
def test_remove_asks_first_spares_a_model_in_use_and_never_deletes_a_folder(
    home, catalog, tiny_granite
):
    job(Setup)
    assert "pass --yes" in run("deltafin", "remove", REPO).stderr
    with ExpertStore.connect(REPO) as store, store.experts(1, [0]):
        assert "is in use" in run("deltafin", "remove", REPO, "--yes").stderr
    assert len(stored(home)) == len(catalog)
    assert run("deltafin", "remove", REPO, "--yes").returncode == 0
    assert (stored(home), census(home)) == ({}, [])
    assert load_settings().origin().name.endswith("granite-3.1-1b-a400m-instruct")
    job(Setup)
    assert len(stored(home)) == len(catalog)

    before = sorted(tiny_granite.iterdir())
    assert run("deltafin", "setup", tiny_granite).returncode == 0
    assert load_settings().origin().name == str(tiny_granite)
    assert run("deltafin", "remove", tiny_granite, "--yes").returncode == 0
    assert (sorted(tiny_granite.iterdir()), len(census(home))) == (before, 1)
