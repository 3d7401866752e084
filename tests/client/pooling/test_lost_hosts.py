"""Hosts that die, stop, fail, lag or differ."""

import json
import queue
import shutil
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from deltafin.client import Observer, load
from deltafin.client.pooling import handshake, watchdog
from deltafin.client.pooling.fingerprint import fingerprint, samples
from deltafin.client.pooling.rank import HostRank, find_place
from deltafin.client.pooling.watchdog import Ending, Note, Watchdog
from deltafin.client.store.client import StoreClient
from deltafin.daemon.settings import load_settings
from deltafin.tiers.errors import PoolError
from deltafin.tiers.names.host_share import HostShare
from deltafin.tiers.names.origin import Origin
from support.checkpoints import make_granite
from support.pools import host_with
from support.running import catalog_of, command, flip_bit, wait_until


def place(host, count):
    return HostRank(HostShare(host, count), [[f"127.0.0.1:{n}"] for n in range(count)])


def completing(model, tokens=8):
    return "complete", "Hello", "--model", model, "--max-new", tokens, "--json"


def ended(child):
    out, err = child.communicate(timeout=120)
    return child.returncode, out, err


@pytest.mark.parametrize("count", range(2, 10))
def test_orders_reach_every_host_once_and_only_between_neighbours(count):
    places = {host: place(host, count) for host in range(1, count + 1)}
    assert sorted(sum(places[1].branches, [])) == list(range(2, count + 1))  # noqa: RUF017
    for host, each in places.items():
        for child, *beyond in each.branches:
            assert (child - host) % count in (1, count - 1) and len(beyond) < count / 2
            assert (places[child].parent, places[child].branches) == (host, [beyond] * bool(beyond))


@pytest.mark.parametrize(
    ("rank", "text"), [("0", None), ("0", "{"), ("0", "[[],[]]"), ("2", '[["a:1"],["a:2"]]')]
)
def test_a_launch_that_is_no_ring_is_refused(monkeypatch, tmp_path, rank, text):
    monkeypatch.setenv("MLX_RANK", rank)
    if text:
        monkeypatch.setenv("MLX_HOSTFILE", str(tmp_path / "hosts"))
        (tmp_path / "hosts").write_text(text)
    with pytest.raises(PoolError, match=r"mlx\.launch"):
        find_place()


def test_a_launch_of_one_host_is_no_pool(monkeypatch, tmp_path):
    (tmp_path / "hosts").write_text("\n")
    monkeypatch.setenv("MLX_RANK", "0")
    monkeypatch.setenv("MLX_HOSTFILE", str(tmp_path / "hosts"))
    assert find_place() is None


def test_a_pool_does_not_start_on_a_thread_that_no_signal_can_wake(home, monkeypatch, tmp_path):
    (tmp_path / "hosts").write_text(json.dumps(place(1, 2).addresses))
    monkeypatch.setenv("MLX_RANK", "0")
    monkeypatch.setenv("MLX_HOSTFILE", str(tmp_path / "hosts"))
    with ThreadPoolExecutor() as thread, pytest.raises(PoolError, match="main thread"):
        thread.submit(load).result()


def test_strangers_are_not_let_in_and_do_not_prolong_the_wait_for_a_host(monkeypatch):
    monkeypatch.setattr(handshake, "PATIENCE_S", 0.3)
    met, secret = handshake.Handshake(None, {}, {}), b"s" * 16
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as thread:

        def call(shown, is_pulse):
            with socket.create_connection(listener.getsockname()) as caller:
                caller.sendall(handshake.GREETING.pack(shown, 2, is_pulse))

        call(secret, is_pulse=False)
        waiting = thread.submit(handshake.admit, listener, secret, {2}, met)
        wait_until(lambda: call(b"x" * 16, is_pulse=True) or waiting.done(), timeout=10)
    assert isinstance(waiting.exception(), TimeoutError) and not met.pulses
    met.wires[2].close()


@pytest.mark.slow
@pytest.mark.parametrize("is_closed", [True, False])
def test_the_leader_hears_through_a_neighbour_which_host_is_gone(monkeypatch, is_closed):
    monkeypatch.setattr(watchdog, "TICK_S", 0.02)
    monkeypatch.setattr(watchdog, "SILENT_TICKS", 3000 if is_closed else 100)
    monkeypatch.setattr(watchdog, "LAST_WORDS_S", 0.02)
    (one, two), (down, three), heard = socket.socketpair(), socket.socketpair(), queue.Queue()
    with one, two, down, three:
        leader, relay = Watchdog(place(1, 4), {2: one}), Watchdog(place(2, 4), {1: two, 3: down})
        leader.on_note = lambda note: (heard.put(note), 1 / 0)  # A user's observer may fail.
        three.sendall(b'{"type":"Note","text":"A drive is slow.","is_warning":true}\n')
        leader.start(heard.put)
        relay.start(lambda ending: None)
        assert heard.get(timeout=30) == Note("A drive is slow.", True)
        if is_closed:
            three.close()
        ending = heard.get(timeout=30)
        relay.wait()
    assert ending == Ending(relay.ending.problem)
    how = "is lost" if is_closed else "has not answered"
    with pytest.raises(PoolError, match=rf"Host 3 of 4 \(127.0.0.1\) {how}"):
        leader.check()


@pytest.mark.slow
def test_a_killed_host_ends_the_launch_with_its_name_and_the_tokens_so_far(hosts, tiny_granite):
    pool = hosts(2)
    script = 'faults=(none dies-within); exec "$0" -m support.pool_host ${faults[MLX_RANK]} "$@"'
    launch = pool.launch("bash", "-c", script, sys.executable, *completing(tiny_granite, 200))
    _, out, err = ended(launch)
    assert err.count("error: Host 2 of 2 (127.0.0.1) is lost") == 1 and "Traceback" not in err
    assert json.loads(out)["output_ids"]


@pytest.mark.slow
def test_a_script_that_has_caught_the_loss_can_still_be_stopped(hosts, tiny_granite):
    leader, _ = hosts(2).start_each(
        *(host_with(fault, "outlast", tiny_granite) for fault in ("none", "dies-within"))
    )
    assert leader.stdout.readline() == "caught\n"
    leader.terminate()
    assert ended(leader)[0] == 128 + signal.SIGTERM


@pytest.mark.stress
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("stops", "error: Host 2 of 2 (127.0.0.1) has not answered for 3 s"),
        ("stops-within", "error: Host 2 of 2 (127.0.0.1) has not answered for 3 s"),
        ("bug", "error: Host 2 of 2 (127.0.0.1) has failed (KeyError('a bug'))"),
        ("unreadable", "error: Host 2 of 2 (127.0.0.1): A drive fails."),
        ("newer", "error: Host 2 of 2 (127.0.0.1) has Deltafin 99.0"),
    ],
)
def test_the_leader_says_what_is_wrong_with_another_host(hosts, tiny_granite, fault, said):
    arguments = completing(tiny_granite, 200)
    leader, worker = hosts(2).start_each(
        host_with("none", *arguments), host_with(fault, *arguments)
    )
    code, _, err = ended(leader)
    assert code == 1 and err.splitlines()[-1].startswith(said)
    if not fault.startswith("stops"):
        assert ended(worker) == (0, "", "")


@pytest.mark.stress
def test_a_worker_leaves_a_stopped_leader_and_says_so(hosts, tiny_granite):
    arguments = completing(tiny_granite)
    _, worker = hosts(2).start_each(host_with("stops", *arguments), host_with("none", *arguments))
    code, out, err = ended(worker)
    assert (code, out) == (1, "")
    assert err.startswith("error: Host 1 of 2 (127.0.0.1) has not answered")


@pytest.mark.stress
def test_a_slow_host_with_another_back_end_is_waited_for(hosts, tiny_granite):
    arguments, started = completing(tiny_granite), time.monotonic()
    leader, worker = hosts(2).start_each(
        host_with("none", *arguments), host_with("slow", *arguments, "--backend", "mlx")
    )
    code, out, err = ended(leader)
    assert code == 0 and time.monotonic() - started > 6 and ended(worker) == (0, "", "")
    assert "Host 2 of 2 (127.0.0.1): Back end: mlx" in err
    with load(tiny_granite) as alone:
        expected = alone.complete("Hello", max_new=8).finish()
    assert json.loads(out)["output_ids"] == expected.output_ids


@pytest.mark.stress
def test_a_conversation_goes_on_after_a_host_could_not_read(hosts, tiny_granite):
    arguments = "chat", "--model", tiny_granite, "--max-new", 8, "--json"
    leader, _ = hosts(2).start_each(
        host_with("none", *arguments), host_with("unreadable", *arguments)
    )
    out, err = leader.communicate("Hello\n/clear\nHello\n/exit\n", timeout=120)
    assert leader.returncode == 0 and "error: Host 2 of 2 (127.0.0.1): A drive fails." in err
    with load(tiny_granite) as alone:
        expected = alone.chat([{"role": "user", "content": "Hello"}], max_new=8).finish()
    assert json.loads(out)["output_ids"] == expected.output_ids


@pytest.mark.stress
def test_a_host_with_another_revision_is_refused(hosts, hub, tiny_granite, tmp_path):
    pool = hosts(2)
    for home, folder in zip(
        pool.homes, (tiny_granite, make_granite(tmp_path / "b", seed=1)), strict=True
    ):
        hub.publish("test/granite", folder)
        load("test/granite", home=home.root).close()
    _, out, err = ended(pool.launch(*command("deltafin", *completing("test/granite"))))
    assert not out and "error: Host 2 of 2 (127.0.0.1): Its test/granite has other weights" in err


def test_copies_of_a_folder_match_and_a_fine_tune_does_not(home, tiny_granite, tmp_path):
    def of(folder):
        store = StoreClient(load_settings(), Origin(str(folder)), Observer())
        try:
            return fingerprint(store)
        finally:
            store.close()

    copy = shutil.copytree(tiny_granite, tmp_path / "copy", copy_function=shutil.copyfile)
    assert of(tiny_granite) == of(copy) != of(make_granite(tmp_path / "tuned", seed=1))


def test_a_change_to_any_one_tensor_shows_in_the_samples(tiny_granite, tmp_path):
    folder = shutil.copytree(tiny_granite, tmp_path / "copy", copy_function=shutil.copyfile)
    catalog, seen, count = catalog_of(folder), set(), 0
    for shard in folder.glob("*.safetensors"):
        data = shard.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        for tensor in json.loads(data[8:start]).values():
            if "data_offsets" in tensor:
                seen.add(samples(folder, catalog))
                flip_bit(shard, start + tensor["data_offsets"][0])
                count += 1
    assert len(seen | {samples(folder, catalog)}) == count + 1 > 10


@pytest.mark.stress
def test_a_host_that_never_starts_is_not_waited_for(hosts, tiny_granite):
    (leader,) = hosts(2).start_each(host_with("impatient", *completing(tiny_granite)))
    code, _, err = ended(leader)
    assert code == 1 and err.startswith("error: Host 1 of 2 (127.0.0.1) could not reach")
