"""An answer goes on when connections are cut and daemons are killed, or ends with a clear error."""

import os
import random
import signal
import threading

import pytest

from deltafin.client import DeltafinError, load
from deltafin.daemon.protocol import find_daemon
from deltafin.daemon.protocol.remote import Look
from deltafin.daemon.remote import line
from deltafin.daemon.remote.line import Line
from support.hosts import Host, Relay
from support.running import Notes, slots


@pytest.mark.parametrize("rounds", [1, pytest.param(12, marks=pytest.mark.stress)])
def test_no_fault_changes_a_token(home, tiny_k3, tmp_path, rounds):
    rng, notes, faults = random.Random(rounds), Notes(), ["cut", "cut", "host", "own"]
    options = {"draft": "off", "saved_state": "off"}
    with Host(tmp_path / "host") as host, Relay(host.address) as relay:
        with load(tiny_k3, home=host.home.root, **options) as model:
            expected = model.complete([5, 6, 7], max_new=3).finish().output_ids
        host.admit(home, relay.address)
        memory = slots(tiny_k3, 30)  # So that every pass needs the network.
        with load(store=relay.address, memory=memory, observer=notes, **options) as model:
            for _ in range(rounds):
                due, restart = rng.sample(faults, len(faults)), None
                while due or relay.cut_after is not None:
                    reply = model.complete([5, 6, 7], max_new=3)
                    for _ in reply:
                        fault = due.pop() if due and relay.cut_after is None else None
                        if fault == "cut":
                            relay.cut_after = rng.randrange(200_000)
                        elif fault == "own":
                            os.kill(find_daemon(home).pid, signal.SIGKILL)
                        elif fault == "host":
                            host.kill()
                            (restart := threading.Thread(target=host.start)).start()
                    assert reply.output_ids == expected
                    assert reply.stats.bytes["remote"]
                restart.join()
    assert relay.cuts == 2 * rounds
    assert f"The connection to {relay.address} was lost, and is back." in notes.warned
    assert "Traceback" not in home.log.read_text() + host.home.log.read_text()


def test_a_stopped_host_gives_an_error_and_reads_behind_it_wait_no_longer(home, host, monkeypatch):
    for name in ("CONNECT_S", "SILENCE_S", "PATIENCE_S", "RETRY_S"):
        monkeypatch.setattr(line, name, 0.1)
    keys, tries = host.admit(home), []
    connect = line.Connection
    monkeypatch.setattr(line, "Connection", lambda *args: tries.append(None) or connect(*args))
    link = Line(host.address, keys)

    def look():
        return link.use(lambda connection: connection.ask(Look()))[0]

    host.process.send_signal(signal.SIGSTOP)
    try:
        for _ in range(2):
            tries.clear()
            with pytest.raises(DeltafinError, match="cannot be reached: check the network"):
                look()
    finally:
        host.process.send_signal(signal.SIGCONT)
    assert len(tries) == 1
    monkeypatch.undo()
    assert look().name == host.model
