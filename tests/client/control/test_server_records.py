"""What a home knows of its servers, and the log of a command in the background."""

import shutil

import pytest

from deltafin.client import status
from deltafin.client.control import background, server_launch, server_records
from deltafin.client.control.server_records import (
    Serving,
    background_server,
    find_servers,
    registered,
)
from deltafin.daemon.settings import load_settings
from deltafin.tiers.errors import DaemonError, StoreError
from deltafin.tiers.system.locks import try_lock
from support.running import flip_bit, wait_until

SERVING = Serving("granite", "::1", 8000, False, "the-token")


def test_status_names_the_background_server_before_others_and_never_its_token(home):
    assert status()["server"] is None
    with registered(home, "foreground") as first, registered(home, "detached") as second:
        first(SERVING)
        assert [each.mode for each in find_servers(home)] == ["detached", "foreground"]
        assert status()["server"]["url"] is None
        second(SERVING)
        told = status()
        assert (told["server"]["mode"], told["server"]["url"]) == ("detached", "http://[::1]:8000")
        assert "the-token" not in str(told)
        assert not any(path.stat().st_mode & 0o077 for path in home.servers.iterdir())
    assert list(home.servers.iterdir()) == []


def test_a_record_counts_only_while_it_is_locked_and_sound(home, tmp_path, monkeypatch):
    monkeypatch.setattr(server_records, "KEEP_EVERY_S", 3600)
    with registered(home, "detached"):
        shutil.copytree(home.servers, tmp_path / "killed")
        (record,) = home.servers.glob("*.json")
        flip_bit(record, record.read_bytes().index(b'"pid": ') + 7)
        assert find_servers(home) == []
    shutil.copytree(tmp_path / "killed", home.servers, dirs_exist_ok=True)
    assert background_server(home) is None
    with registered(home, "foreground"):
        assert not record.exists()


def test_a_server_makes_its_lost_files_again_but_not_a_removed_home(home, monkeypatch):
    monkeypatch.setattr(server_records, "KEEP_EVERY_S", 0.01)
    with registered(home, "detached") as publish:
        publish(SERVING)
        home.servers.rename(home.run / "lost")
        assert wait_until(lambda: background_server(home)).serving == SERVING
    with registered(home, "foreground") as publish:
        home.root.rename(home.root.with_name(f"{home.root.name}-removed"))
        publish(SERVING)
        assert not home.root.exists()


def test_a_stop_does_not_deny_a_server_that_has_no_record(home, monkeypatch):
    monkeypatch.setattr(server_launch, "RECORD_WAIT_S", 0)
    home.prepare()
    with try_lock(home.server_lock), pytest.raises(DaemonError, match="has no record"):
        server_launch.stop_server(home)
    assert server_launch.stop_server(home) is None


def test_only_a_foreground_server_runs_without_a_record(home):
    home.prepare()
    home.servers.touch()
    with registered(home, "foreground") as publish:
        publish(SERVING)
        assert find_servers(home) == []
    with pytest.raises(StoreError, match="Cannot use the folder"), registered(home, "detached"):
        pass


def test_a_full_log_is_rotated_under_its_writer(tmp_path, monkeypatch):
    monkeypatch.setattr(background, "LOG_BYTES", 10)
    log, older = tmp_path / "log", tmp_path / "log.1"
    with log.open("ab", buffering=0) as writer:
        for text in (b"short", b" and longer", b"next"):
            writer.write(text)
            background.rotate(log)
    assert (older.read_bytes(), log.read_bytes()) == (b"short and longer", b"next")
    assert older.stat().st_mode & 0o077 == 0


def test_flags_mean_the_same_as_a_childs_variables(home, monkeypatch):
    flags = {"port": 0, "api_key": "secret", "trace_path": "t.jsonl", "model": None}
    expected = load_settings(**flags)
    for name, value in background.flags_as_environment(home, flags).items():
        monkeypatch.setenv(name, value)
    assert load_settings() == expected
