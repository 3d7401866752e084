import os
import random
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from deltafin.client import DeltafinError, ExpertStore
from deltafin.client.control.launch import ask_daemon, stop_daemon
from deltafin.daemon.protocol import Urgency
from support.checkpoints import make_k3
from support.running import slots, wait_until
from support.tensors import as_bytes, k3_expert, raw_tensors


@pytest.fixture(scope="module")
def tensors(tiny_k3):
    return raw_tensors(tiny_k3)


def test_experts_are_read_only_views_of_the_checkpoints_bytes(home, tiny_k3, tensors):
    with ExpertStore.connect(tiny_k3) as store:
        with store.experts(layer=2, ids=[7, 0, 7]) as experts:
            assert list(experts) == [7, 0]
            assert as_bytes(experts[7]) == k3_expert(tensors, 2, 7)
            with pytest.raises(ValueError, match="read-only"):
                experts[0]["w1.weight_packed"][0, 0] = 1
        assert not experts
        for layer, ids, sentence in [(0, [0], "Layer 0 has no"), (1, [-1], "no expert -1")]:
            with pytest.raises(DeltafinError, match=sentence):
                store.stream(layer, ids)
    with pytest.raises(DeltafinError, match="closed"):
        list(store.stream(1, [3]))


def test_the_store_needs_no_mlx(home, tiny_k3):
    code = (
        "import sys; from deltafin.client import ExpertStore\n"
        "with ExpertStore.connect(sys.argv[1]) as store, store.experts(1, [0]): pass\n"
        "print([name for name in sys.modules if name.startswith('mlx')])"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tiny_k3], text=True) == "[]\n"


def test_a_request_larger_than_the_cache_streams_through_it(home, tiny_k3, tensors):
    with ExpertStore.connect(tiny_k3, memory=slots(tiny_k3, 3)) as store:
        everyone = range(store.experts_per_layer)
        with store.experts(1, [0]) as outer:
            streamed = {number: as_bytes(views) for number, views in store.stream(2, everyone)}
            with pytest.raises(DeltafinError, match="use `stream`"), store.experts(2, everyone):
                pass
            assert as_bytes(outer[0]) == k3_expert(tensors, 1, 0)
        assert streamed == {number: k3_expert(tensors, 2, number) for number in everyone}
        assert ask_daemon(home).memory_used <= slots(tiny_k3, 3)


def test_a_stream_gives_what_has_arrived_while_its_first_expert_is_late(
    home, hub, tiny_k3, monkeypatch
):
    monkeypatch.setenv("DELTAFIN_PREFETCH", "off")
    hub.publish("maker/k3", tiny_k3)
    with ExpertStore.connect("maker/k3") as store:
        stream = store.stream(2, [0, 5])
        with hub.withholding(store._store.catalog.extents_of(store._units[2][0])[0].offset):
            assert next(stream)[0] == 5
        assert [number for number, _ in stream] == [0]


def test_beside_another_user_a_stream_passes_over_no_late_expert(home, hub, tiny_k3, monkeypatch):
    """It would hold a slot of the reserve, which the other user counts on."""
    monkeypatch.setenv("DELTAFIN_PREFETCH", "off")
    hub.publish("maker/k3", tiny_k3)
    with ExpertStore.connect("maker/k3") as store, store.experts(1, [0]):
        stream, (late, *_, other) = store.stream(2, [0, 7]), store._units[2]
        with ThreadPoolExecutor(1) as pool:
            with hub.withholding(store._store.catalog.extents_of(late)[0].offset):
                first = pool.submit(next, stream)
                wait_until(lambda: store._store.holds_all([other]))
            assert first.result()[0] == 0
        assert [number for number, _ in stream] == [7]


@pytest.mark.parametrize("count", [3, 8])
def test_streams_that_share_experts_can_take_turns(home, tiny_k3, tensors, count):
    rng = random.Random(count)
    with ExpertStore.connect(tiny_k3, memory=slots(tiny_k3, count)) as store:
        for layer in store.layers * 4:
            asked = [rng.sample(range(store.experts_per_layer), 5) for _ in range(2)]
            streams = [(store.stream(layer, ids), set(ids)) for ids in asked]
            while waiting := [each for each in streams if each[1]]:
                stream, left = rng.choice(waiting)
                number, views = next(stream)
                left.remove(number)
                assert as_bytes(views) == k3_expert(tensors, layer, number)
            assert not [extra for stream, _ in streams for extra in stream]


def test_an_inner_failure_or_an_abandoned_stream_spares_the_outer_lease(home, tiny_k3, tensors):
    store = ExpertStore.connect(tiny_k3, memory=slots(tiny_k3, 3))
    with store, store.experts(1, [0]) as outer:
        with pytest.raises(KeyboardInterrupt), store.experts(2, [1]):
            raise KeyboardInterrupt
        next(store.stream(3, range(8)))
        assert len(list(store.stream(2, range(8)))) == 8
        assert as_bytes(outer[0]) == k3_expert(tensors, 1, 0)


def test_a_lease_outlives_its_daemon_and_its_lock_files_name(home, tiny_k3, tensors):
    store = ExpertStore.connect(tiny_k3, memory=slots(tiny_k3, 3))
    with store, store.experts(1, [0]) as held:
        (lock,) = home.clients.iterdir()
        lock.unlink()
        assert ask_daemon(home).leases == 1
        stop_daemon(home)
        assert len(list(store.stream(2, range(8)))) == 8
        assert as_bytes(held[0]) == k3_expert(tensors, 1, 0)


def test_a_client_is_refused_when_the_reserves_fill_the_cache(home, tiny_k3):
    with ExpertStore.connect(tiny_k3, memory=slots(tiny_k3, 1)):
        with pytest.raises(DeltafinError, match=r"too small .* `deltafind stop`"):
            ExpertStore.connect(tiny_k3)
        assert ask_daemon(home).clients == 1


def test_an_idle_client_gives_memory_back_to_another_model(home, tiny_k3, tiny_granite):
    budget = slots(tiny_k3, 30)
    with ExpertStore.connect(tiny_k3, memory=budget) as idle:
        for layer in idle.layers:
            list(idle.stream(layer, range(8)))
        assert ask_daemon(home).memory_used == budget
        with ExpertStore.connect(tiny_granite) as other, other.experts(0, range(6)) as experts:
            assert len(experts) == 6
            assert ask_daemon(home).memory_used <= budget
    assert "not given back" not in home.log.read_text()
    wait_until(lambda: ask_daemon(home).leases == 0)


def test_a_folder_that_changes_is_another_model(home, tiny_k3, tensors, tmp_path):
    folder = shutil.copytree(tiny_k3, tmp_path / "k3")
    for seed in (0, 1):
        expected = k3_expert(raw_tensors(make_k3(folder, seed=seed)), 1, 0)
        with ExpertStore.connect(folder) as store, store.experts(1, [0]) as experts:
            assert as_bytes(experts[0]) == expected
    assert expected != k3_expert(tensors, 1, 0)
    assert len(list(home.models.iterdir())) == 1


def test_an_installed_model_keeps_its_revision(hub, home, tiny_k3, tensors, tmp_path):
    hub.publish("test/k3", tiny_k3)
    ExpertStore.connect("test/k3").close()
    hub.publish("test/k3", make_k3(tmp_path / "later", seed=1))
    stop_daemon(home)
    # A damaged catalog is rebuilt, at the same revision.
    next(home.models.glob("*/catalog.npz")).write_bytes(b"rot")
    with ExpertStore.connect("test/k3") as store, store.experts(1, [0]) as experts:
        assert as_bytes(experts[0]) == k3_expert(tensors, 1, 0)


@pytest.mark.parametrize("count", [2, 4, 16])
def test_the_store_can_be_used_inside_its_own_stream(home, tiny_k3, tensors, count):
    with ExpertStore.connect(tiny_k3, memory=slots(tiny_k3, count)) as store:
        for number, views in store.stream(1, range(8)):
            with store.experts(2, [number]) as inner:
                assert as_bytes(inner[number]) == k3_expert(tensors, 2, number)
            assert as_bytes(views) == k3_expert(tensors, 1, number)
        pairs = zip(store.stream(1, range(8)), store.stream(3, range(8)), strict=True)
        assert len(list(pairs)) == 8


def test_a_large_reserve_is_given_up_after_its_block(home, tiny_k3):
    with ExpertStore.connect(tiny_k3, memory=slots(tiny_k3, 8)) as store:
        with store.experts(1, range(8)):
            pass
        with ExpertStore.connect(tiny_k3) as other, other.experts(1, range(7)) as experts:
            assert len(experts) == 7


def test_a_lease_in_use_survives_a_daemon_that_only_seems_gone(home, tiny_k3, tensors):
    store = ExpertStore.connect(tiny_k3, memory=slots(tiny_k3, 2))
    with store, store.experts(1, [0]) as held:
        address = home.address.read_bytes()

        def is_given_up():
            home.address.unlink(missing_ok=True)  # The daemon may put it back before it is missed.
            return store._store._link is None

        try:
            wait_until(is_given_up)
        finally:
            home.address.write_bytes(address)
        with ExpertStore.connect(tiny_k3) as other:
            assert len(list(other.stream(2, range(8)))) == 8
        assert as_bytes(held[0]) == k3_expert(tensors, 1, 0)


@pytest.mark.slow
def test_a_dead_daemons_memory_is_unmapped_before_the_next_one_plans(home, tiny_k3, monkeypatch):
    with ExpertStore.connect(tiny_k3) as store:
        list(store.stream(1, range(8)))
        client, mapped_then = store._store, []
        mapped = weakref.ref(next(iter(client._leases._segments.values())).bytes)
        reconnect = client._reconnect
        monkeypatch.setattr(
            client, "_reconnect", lambda: (mapped_then.append(mapped()), reconnect())
        )
        with client._lock:
            stop_daemon(home)
            with store.experts(2, [0]):
                assert mapped_then == [None]


def test_each_client_downloads_from_its_own_mirror(home, hub, empty_hub, tiny_k3, monkeypatch):
    hub.publish("test/k3", tiny_k3)
    with ExpertStore.connect("test/k3") as first:
        monkeypatch.setenv("HF_ENDPOINT", empty_hub.url)
        with ExpertStore.connect("test/k3") as second:
            assert len(list(first.stream(1, [0]))) == 1
            with pytest.raises(DeltafinError, match=empty_hub.url):
                list(second.stream(1, [1]))


def test_a_model_whose_drive_hangs_does_not_hold_up_another(home, tiny_k3, tiny_granite, tmp_path):
    folder = shutil.copytree(tiny_granite, tmp_path / "hanging")
    with ExpertStore.connect(folder) as stuck:
        (folder / "model.safetensors").unlink()
        os.mkfifo(folder / "model.safetensors")
        stuck._store.announce(stuck._units[0], Urgency.SOON)
        stuck._store.flush()
        wait_until(lambda: ask_daemon(home).reads == 8)
        with ExpertStore.connect(tiny_k3) as other:
            assert len(list(other.stream(1, range(8)))) == 8


def test_invalid_text_in_a_refusal_does_not_kill_the_daemon(home, tiny_k3, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "x\\ud800"}')
    with ExpertStore.connect(tiny_k3):
        pid = ask_daemon(home).pid
        with pytest.raises(DeltafinError, match="a dense model"):
            ExpertStore.connect(tmp_path)
        assert ask_daemon(home).pid == pid
