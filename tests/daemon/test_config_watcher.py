"""What the daemon notices by itself."""

import threading
from types import SimpleNamespace

import pytest

from deltafin.client import ExpertStore
from deltafin.client.control.launch import ask_daemon, start_daemon
from deltafin.daemon import config_watcher
from deltafin.daemon.config_watcher import ConfigWatcher
from deltafin.warmer.heat import Heat
from support.running import slots, wait_until


@pytest.mark.slow
def test_the_cache_follows_config_toml_and_outlives_a_bad_one(home, tiny_k3):
    home.prepare()
    large, small = slots(tiny_k3, 30), slots(tiny_k3, 8)
    home.config.write_text(f'memory = "{large}B"')
    with ExpertStore.connect(tiny_k3) as store:
        for layer in store.layers:
            list(store.stream(layer, range(8)))
        assert ask_daemon(home).memory_used > small
        home.config.write_text("memory = lots")
        wait_until(lambda: "goes on as it was" in home.log.read_text())
        assert ask_daemon(home).memory_setting == large
        (new := home.root / "new").write_text(f'memory = "{small}B"')
        new.replace(home.config)
        wait_until(lambda: ask_daemon(home).memory_used <= small)
        assert len(list(store.stream(store.layers[0], range(8)))) == 8


@pytest.mark.slow
def test_a_size_from_the_command_line_holds_and_traces_are_taken_in(home, tiny_k3):
    start_daemon(home, slots(tiny_k3, 8), on_demand=False)
    with ExpertStore.connect(tiny_k3) as store:
        home.config.write_text('memory = "1GB"')
        home.traces.mkdir(exist_ok=True)
        records = (f'{{"step": 0, "layer": {layer}, "ids": [3, 4]}}\n' for layer in store.layers)
        (home.traces / "old.jsonl").write_text("".join(records))
        wait_until(lambda: "--memory holds" in home.log.read_text())
        wait_until(lambda: Heat(store._store.catalog, store._store.folder).values[:, 3].all())
        assert ask_daemon(home).memory_setting == slots(tiny_k3, 8)


def test_a_new_volume_is_noticed(home, tmp_path):
    home.prepare()
    (volumes := tmp_path / "Volumes").mkdir()
    noticed, names = threading.Event(), iter(range(10**6))
    watcher = ConfigWatcher(home, print, noticed.set, [volumes, tmp_path / "absent"])
    wait_until(lambda: (volumes / f"T{next(names)}").mkdir() or noticed.is_set())
    watcher.stop()


def test_on_macos_nothing_is_watched_and_a_volume_is_still_noticed(home, tmp_path, monkeypatch):
    home.prepare()
    watched, noticed = [], threading.Event()
    monkeypatch.setattr(config_watcher, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(config_watcher.Observer, "schedule", lambda *given: watched.append(given))
    (tmp_path / "Volumes/Old").mkdir(parents=True)
    watcher = ConfigWatcher(home, print, noticed.set, [tmp_path / "Volumes"])
    (tmp_path / "Volumes/New").mkdir()
    assert noticed.wait(30) and not watched
    watcher.stop()
