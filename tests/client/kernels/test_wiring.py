"""Wiring, against a model of the residency set in MLX's source. It shows nothing about a Mac."""

import gc
import os
import random
import types
import weakref

import mlx.core as mx
import numpy as np
import pytest

from deltafin.client import load
from deltafin.client.control.launch import stop_daemon
from deltafin.client.kernels import choice, gpu_queue, wiring
from deltafin.client.kernels.gpu_product import GpuProduct
from deltafin.tiers.sizes import MIB, round_up
from support.checkpoints import make_k3
from support.gpus import counting_buffers, metal_kernel_in_c, switch_metal_on
from support.internals import engine_of, forward
from support.running import Notes, slots, trace, wait_until

SLOT = 17 * MIB


class Residency:
    """A new buffer joins if it fits. A new limit adds or drops buffers in no particular order."""

    def __init__(self):
        self.limit, self.changes = 0, 0
        self.sizes, self.members = {"heap": MIB}, set()

    def allocate(self, size):
        buffer = np.broadcast_to(np.uint8(0), size)
        self.sizes[id(buffer)] = round_up(size, 256)
        weakref.finalize(buffer, self._free, id(buffer))
        self._offer(id(buffer))
        return buffer

    def set_wired_limit(self, limit):
        self.limit = limit
        for key in random.Random(0).sample(list(self.sizes), len(self.sizes)):
            if self._wired() > limit:
                self.members.discard(key)
            else:
                self._offer(key)

    def as_mlx(self):
        return types.SimpleNamespace(
            **dict.fromkeys(("synchronize", "clear_cache", "eval"), lambda *_: None),
            uint8=None,
            zeros=lambda size, _: self.allocate(size),
            get_active_memory=lambda: sum(self.sizes.values()) - MIB,
            set_wired_limit=self.set_wired_limit,
        )

    def _wired(self):
        return sum(self.sizes[key] for key in self.members)

    def _offer(self, key):
        if key not in self.members and self._wired() + self.sizes[key] <= self.limit:
            self.members.add(key)
            self.changes += 1

    def _free(self, key):
        self.members.discard(key)
        del self.sizes[key]


class Bench:
    def __init__(self, folder):
        self.residency, self.now, self.slots, self.warned = Residency(), 0, [], []
        self.wiring = wiring.Wiring(lambda: self.now)
        self.permit = wiring.Permit(folder, 10**11, self.warned.append)

    def make_pass(self, new_slots=0, after=1):
        self.now += after
        with self.wiring.passing(self.permit):
            for _ in range(new_slots):
                slot = np.broadcast_to(np.uint8(0), SLOT)
                self.slots.append((slot, self.wiring.adopt(slot)))
            for size in (300, 5000, 70_000, 3 * MIB, 40 * MIB):
                self.residency.allocate(size)

    @property
    def wired(self):
        return sum(id(buffer) in self.residency.members for _, buffer in self.slots)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    bench = Bench(tmp_path / "wired")
    monkeypatch.setattr(wiring, "mx", bench.residency.as_mlx())
    monkeypatch.setattr(wiring, "adopt", lambda slot: bench.residency.allocate(slot.nbytes))
    monkeypatch.setattr(wiring, "TEND_S", 0.01)
    yield bench
    bench.wiring.stop()


def test_all_slots_are_wired_and_no_short_lived_buffer(bench):
    bench.make_pass(new_slots=100)
    changes = bench.residency.changes
    for _ in range(50):
        bench.make_pass()
    assert (bench.wired, bench.residency.changes) == (100, changes)


def test_without_ballast_short_lived_buffers_would_join(bench, monkeypatch):
    monkeypatch.setattr(wiring, "SMALLEST_BUFFER", wiring.SLACK)
    bench.make_pass(new_slots=100)
    changes = bench.residency.changes
    bench.make_pass()
    assert bench.residency.changes > changes


@pytest.mark.parametrize("cause", ["a KV cache grows", "a request ends"])
def test_the_room_of_a_freed_member_is_closed(bench, cause):
    state = [bench.residency.allocate(100 * MIB)]
    bench.make_pass(new_slots=10)
    if cause == "a KV cache grows":
        with bench.wiring.passing(bench.permit):
            state[:] = [bench.residency.allocate(120 * MIB)]
            bench.wiring.renew()
    else:
        state.clear()
    with bench.wiring.passing(bench.permit, is_prompt=cause == "a request ends"):
        changes = bench.residency.changes
        bench.residency.allocate(MIB)
        assert (bench.wired, bench.residency.changes) == (10, changes)


def test_new_slots_join_in_steps_and_within_the_working_set(bench):
    bench.permit.most = 150 * SLOT
    wired = []
    for new_slots, after in (100, 1), (2, 1), (20, 1), (1, 1), (0, wiring.AGAIN_S), (60, 1):
        bench.make_pass(new_slots, after)
        wired.append(bench.wired)
    assert wired[:5] == [100, 100, 122, 122, 123]
    assert 146 < wired[5] <= 150 and bench.residency.limit == 150 * SLOT


def test_it_is_undone_when_idle_or_shrinking_but_never_during_a_pass(bench):
    def is_undone():
        return not bench.residency.limit and not any(bench.permit.marks.iterdir())

    bench.make_pass(new_slots=10)
    assert any(bench.permit.marks.iterdir())
    bench.now += wiring.IDLE_S + 1
    wait_until(is_undone)
    bench.make_pass()
    with bench.wiring.passing(bench.permit):
        del bench.slots[8:]
        bench.wiring.tend()
        assert bench.wired == 8
    assert is_undone()
    bench.make_pass(after=wiring.CALM_S - 1)
    assert is_undone()
    bench.make_pass(after=2)
    assert bench.wired == 8


def test_nothing_is_wired_that_cannot_be_recorded(bench):
    bench.permit.marks.touch()
    bench.make_pass(new_slots=3)
    bench.make_pass()
    assert not bench.wired and len(bench.warned) == 1


@pytest.fixture
def limits(home, monkeypatch):
    """Switches Metal's stand-in on, and gives each limit that is set."""
    limits = []
    monkeypatch.setattr(choice, "GpuProduct", lambda warn: None)
    monkeypatch.setattr(choice, "WIRING", wiring.Wiring())
    monkeypatch.setattr(mx, "set_wired_limit", limits.append)
    monkeypatch.setattr(mx, "enable_compile", lambda: None)
    switch_metal_on(monkeypatch.setattr)
    return limits


@pytest.mark.slow
def test_a_model_announces_it_and_undoes_it_when_the_daemon_or_the_model_goes(
    home, limits, tiny_granite, monkeypatch
):
    monkeypatch.setattr(wiring, "CALM_S", 0)
    with load(tiny_granite, observer=(notes := Notes())) as model:
        assert "DELTAFIN_WIRE=off" in notes.said("Wiring") and not limits
        trace(model, [5, 6], 2)
        assert limits[-1] > 0 and any(home.wired.iterdir())
    assert limits[-1] == 0 and not any(home.wired.iterdir())

    monkeypatch.setattr(wiring, "CALM_S", 10**6)
    with load(tiny_granite) as model:
        trace(model, [5, 6], 2)
        stop_daemon(home)
        wait_until(lambda: trace(model, [5, 6], 1) and limits[-1] == 0)


def test_decoding_sizes_the_set_anew_only_when_a_kv_cache_grows(limits, tiny_granite, monkeypatch):
    monkeypatch.setattr(choice, "KV_GROWTH", 4)
    monkeypatch.setattr(wiring, "AGAIN_S", 10**6)
    monkeypatch.setattr(wiring, "GROWTH", 10**6)
    with load(tiny_granite) as model:
        state, counts = engine_of(model).network.make_cache(), []
        for ids in [[5, 6], *[[7]] * 7]:
            limits.clear()
            forward(engine_of(model), ids, state)
            counts.append(len(limits))
    assert counts == [2, 0, 0, 0, 0, 1, 0, 0]


@pytest.mark.parametrize("setting", ["on", "off"])
def test_after_an_unclean_restart_it_stays_off(home, limits, tiny_granite, monkeypatch, setting):
    monkeypatch.setenv("DELTAFIN_WIRE", setting)
    home.wired.mkdir(parents=True)
    (home.wired / "0a1b2c3d.json").write_text('{"version": 1}')
    os.utime(home.wired / "0a1b2c3d.json", (0, 1))
    for _ in range(2):
        with load(tiny_granite, observer=(notes := Notes())) as model:
            trace(model, [5, 6], 2)
        assert not limits
        assert [str(home.wired) in text for text in notes.warned] == [True] * (setting == "on")


@pytest.mark.slow
@pytest.mark.parametrize("fault", [None, "no padding", "a small cache", "a prompt's buffers"])
def test_steady_decoding_reuses_its_buffers(limits, tmp_path, monkeypatch, fault):
    """Counted on MLX's allocator for the CPU, which reuses freed buffers by the same rule.

    MLX's worker thread frees a buffer when it gets to it, so any token may need one more than
    all before it did. That one then stays. A fault shows on token after token.
    """
    gc.collect()  # Or an earlier test's arrays could fall into MLX's cache halfway.
    mx.clear_cache()  # The last case's states would fit, and hide a cache full of useless buffers.
    monkeypatch.setattr(gpu_queue, "start_work", mx.eval)
    monkeypatch.setattr(choice, "MLX_CACHE", 8 * MIB)
    monkeypatch.setattr(choice, "GpuProduct", GpuProduct)
    monkeypatch.setattr(mx.fast, "metal_kernel", metal_kernel_in_c)
    monkeypatch.setenv("DELTAFIN_WIRE", "off")
    if fault == "no padding":
        monkeypatch.setattr(choice, "KV_PADDING", 1)
    elif fault == "a prompt's buffers":
        monkeypatch.setattr(mx, "clear_cache", lambda: None)
    elif fault:
        monkeypatch.setattr(choice.Buffers, "keep_freed", lambda *_, **__: None)
    kda = {"num_heads": 16, "head_dim": 128}
    folder = make_k3(tmp_path / "k3", linear_attn_config=kda, num_experts=2, num_hidden_layers=17)
    with load(folder, memory=slots(folder, 4000), prefetch=False) as model:
        engine = engine_of(model)
        state = engine.network.make_cache()
        forward(engine, [5] * 100, state)
        for _ in range(5):
            forward(engine, [7], state)
        tokens = []
        for _ in range(20):
            with counting_buffers() as counts:
                forward(engine, [7], state)
            tokens.append(counts)
    if fault:
        assert all(tokens), tokens
    else:
        assert sum(map(bool, tokens)) < 10 and not any(t["freed"] for t in tokens), tokens
        assert sum(counts["allocated"] for counts in tokens) < 16_384, tokens
