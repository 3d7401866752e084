"""The files of dead clients go, and that of a client which is starting never does."""

from deltafin.client.control.launch import ask_daemon, start_daemon
from deltafin.daemon.protocol import client_locks
from deltafin.daemon.protocol.client_locks import clear_strays, lock_new_file
from deltafin.tiers.system.locks import is_locked


def test_a_running_daemon_clears_the_file_of_a_client_that_died_before_it_spoke(home):
    start_daemon(home, 1_000_000, on_demand=True)
    (living, lock), (_, lost) = lock_new_file(home.clients), lock_new_file(home.clients)
    with lock:
        lost.close()
        ask_daemon(home, 30)
        assert [path.name for path in home.clients.iterdir()] == [living]


def test_a_client_whose_file_is_cleared_before_it_is_locked_makes_another(tmp_path, monkeypatch):
    def overtaken(path):
        monkeypatch.undo()
        file = path.open("a+b")
        clear_strays(tmp_path, ())
        assert not path.exists()
        return file

    tries = iter([lambda path: None, overtaken])
    monkeypatch.setattr(client_locks, "try_lock", lambda path: next(tries)(path))
    identity, lock = lock_new_file(tmp_path)
    with lock:
        assert [path.name for path in tmp_path.iterdir()] == [identity]
        assert is_locked(tmp_path / identity)
