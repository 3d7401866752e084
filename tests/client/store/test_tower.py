"""A client gets the vision tower from a real daemon, wherever the model lies."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from deltafin.client.control.jobs import run_job
from deltafin.client.control.launch import ask_daemon, stop_daemon
from deltafin.client.store import connection
from deltafin.daemon.protocol import Open, find_daemon
from deltafin.daemon.protocol.jobs import FetchTower
from deltafin.daemon.settings import load_settings
from deltafin.tiers.errors import DaemonError, ModelError, StoreError
from deltafin.tiers.names.host_share import HostShare
from support.hosts import Host
from support.running import Notes, run, run_json, wait_until
from support.store import REPO, unit_files
from support.towers import loaded, published, tower_of, tower_shards
from support.vision import add_tower, make_seeing_k3

PREPROCESSOR = "preprocessor_config.json"


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return make_seeing_k3(tmp_path_factory.mktemp("seeing") / "k3")


def ok(*arguments, **options):
    result = run("deltafin", *arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


def tower_units(home):
    return {key: p for top in home.drive.glob("*-tower") for key, p in unit_files(top).items()}


@pytest.mark.slow
def test_a_repos_tower_is_fetched_once_when_it_is_first_needed(home, hub, seeing):
    hub.publish(REPO, seeing)
    names, notes = (PREPROCESSOR, *(shard.name for shard in tower_shards(seeing))), Notes()
    with tower_of(REPO, notes) as tower, tower_of(REPO) as other:
        assert not [each for each in hub.requests if each.path.endswith(names)]
        assert not list(home.root.rglob("*tower*"))
        assert tower.preprocessor_config() == json.loads((seeing / PREPROCESSOR).read_text())
        assert other.edition == tower.edition and not tower_units(home)
        hub.requests.clear()
        hub.delay = 0.05
        with ThreadPoolExecutor() as threads:
            assert list(threads.map(loaded, (tower, other))) == [published(seeing)] * 2
        ranges = [(each.path, each.range) for each in hub.requests if each.range]
        assert len(ranges) == len(set(ranges))
        assert notes.steps[-1] == ("Loading the vision tower", tower.size, tower.size)
        hub.requests.clear()
        for _ in tower.tensors():
            assert len(ask_daemon(home, 30).models) == 1
            break
        assert loaded(tower) == published(seeing)
        assert hub.requests == []


def test_a_folders_tower_may_appear_and_change_while_the_model_stays(home, seeing, tmp_path):
    folder = shutil.copytree(seeing, tmp_path / "k3")
    for path in (folder / PREPROCESSOR, *tower_shards(folder)):
        path.unlink()
    with tower_of(folder) as tower:
        (model,) = home.models.glob("*/")
        with pytest.raises(ModelError, match=f"lacks {PREPROCESSOR}.*send only text"):
            tower.preprocessor_config()
        shutil.copy(seeing / PREPROCESSOR, folder)
        with pytest.raises(ModelError, match=r"lacks the weights vision_tower"):
            tower.preprocessor_config()
        for shard in tower_shards(seeing):
            shutil.copy(shard, folder)
        assert loaded(tower) == published(seeing)
        other = add_tower(shutil.copytree(seeing, tmp_path / "other"), seed=1)
        for shard in tower_shards(other):
            shutil.copy(shard, folder)
        with pytest.raises(ModelError, match="changed while in use"):
            loaded(tower)
        with tower_of(folder) as later:
            assert loaded(later) == published(other) != published(seeing)
            assert later.edition != tower.edition
    assert model.exists() and len(list(home.models.glob("*/"))) == 2
    assert not unit_files(home.root)


@pytest.mark.slow
def test_setup_fetches_it_ahead_of_time_for_any_spine_and_share(home, hub, seeing, tiny_granite):
    hub.publish(REPO, seeing)
    hub.publish("test/blind", tiny_granite)
    assert "has no vision tower" in run("deltafin", "setup", "test/blind", "--images").stderr
    size = sum(len(data) for _, data in published(seeing).values())
    plans = [run_json("deltafin", "setup", REPO, "--dry-run", *f) for f in ([], ["--images"])]
    assert plans[1]["bytes_to_fetch"] - plans[0]["bytes_to_fetch"] == size
    assert not list(home.models.glob("*"))
    ok("setup", REPO, "--stream", "--spine", "int8")
    before = run_json("deltafin", "show")
    plan = run_json("deltafin", "setup", REPO, "--images")
    assert (plan["mode"], plan["bytes_to_fetch"]) == ("stream", size)
    after = run_json("deltafin", "show")
    grown = [sum(each.pop("bytes_on_drives").values()) for each in (before, after)]
    assert grown[1] - grown[0] == size and before == after
    assert "already here" in ok("setup", REPO, "--images")
    hub.stop()
    stop_daemon(home)
    with tower_of(REPO, share=HostShare.parse("1/2"), spine="int8") as tower:
        assert loaded(tower) == published(seeing)


@pytest.mark.slow
def test_a_download_that_is_killed_goes_on_where_it_was(home, hub, seeing):
    hub.publish(REPO, seeing)
    ok("setup", REPO, "--stream")
    with ThreadPoolExecutor() as threads:
        setup = threads.submit(run, "deltafin", "setup", REPO, "--images", "--rate-limit", "20KB")
        wait_until(lambda: tower_units(home))
        os.kill(find_daemon(home).pid, signal.SIGKILL)
        assert "run the command again" in setup.result().stderr
    kept = {path: path.stat().st_mtime_ns for path in tower_units(home).values()}
    with tower_of(REPO) as tower:
        assert loaded(tower) == published(seeing)
    assert len(kept) < len(tower_units(home))
    assert kept == {path: path.stat().st_mtime_ns for path in kept}


@pytest.mark.slow
def test_another_host_lends_its_tower_once_it_has_it(home, hub, seeing, tmp_path):
    hub.publish(REPO, seeing)
    with Host(tmp_path / "studio") as host:
        host.admit(home)
        there = os.environ | {"DELTAFIN_HOME": str(host.home.root)}
        ok("setup", REPO, "--full", env=there)
        hub.requests.clear()
        with tower_of(f"{host.address}/{REPO}") as tower:
            with pytest.raises(StoreError, match=r"`deltafin setup --images` for this model there"):
                tower.preprocessor_config()
            assert hub.requests == []
            ok("setup", REPO, "--images", env=there)
            assert loaded(tower) == published(seeing)
        with tower_of(f"{host.address}/{host.install(seeing)}") as tower:
            assert loaded(tower) == published(seeing)
    assert not unit_files(home.root)


@pytest.mark.slow
def test_a_daemon_that_knows_no_towers_is_named(home, seeing, monkeypatch):
    with tower_of(seeing) as tower:
        # Such a daemon passes over the field, and opens the model itself.
        send = connection.DaemonLink.send

        def without_the_field(link, request):
            is_open = hasattr(request, "is_tower")
            send(link, connection.replace(request, is_tower=False) if is_open else request)

        monkeypatch.setattr(connection.DaemonLink, "send", without_the_field)
        with pytest.raises(DaemonError, match=r"not know images: run `deltafind stop`"):
            tower.preprocessor_config()
        later = type("Later", (FetchTower,), {})(Open(REPO, ""))
        monkeypatch.setattr(connection.DaemonLink, "send", send)
        with pytest.raises(DaemonError, match=r"not know this command: run `deltafind stop`"):
            run_job(load_settings(), later, Notes())


@pytest.mark.slow
def test_without_the_network_an_absent_tower_has_a_remedy(home, hub, seeing):
    hub.publish(REPO, seeing)
    ok("setup", REPO, "--full")
    hub.stop()
    stop_daemon(home)
    remedy = rf"not on this machine yet.*`deltafin setup {REPO} --images`"
    with tower_of(REPO) as tower, pytest.raises(StoreError, match=remedy):
        tower.preprocessor_config()
