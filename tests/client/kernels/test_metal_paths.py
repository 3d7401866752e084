"""The branches that only Metal takes, on the CPU with Metal's availability patched in.

An adopted slot is an MLX array that follows the slot's bytes, and is overwritten with NaN the
moment its lease ends. This shows that the logic is sound, and nothing about a real Mac.
"""

import sys
import types

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models import kimi_k3  # noqa: F401  It builds Metal kernels if imported under the patch.

from deltafin.client import DeltafinError, load
from deltafin.client.kernels import choice, gpu_queue, metal_probe
from deltafin.client.kernels.metal_probe import Adoption, probe_adoption
from support.gpus import lazy_product, read_late
from support.internals import engine_of
from support.running import Notes, slots, trace
from support.stock import stock_greedy

PROMPT = [5, 80, 113, 7, 42, 200, 9]


@pytest.fixture
def metal(home, monkeypatch):
    """Call it to switch Metal on. It gives the addresses of the slots that were wrapped."""
    wrapped = []

    def asarray(slot, copy):
        assert copy is False
        assert slot.ctypes.data % 4096 == len(slot) % 16384 == 0
        wrapped.append(slot.ctypes.data)
        return mx.array(slot)

    def switch_on(mode=Adoption.READ_ONLY, working_set=10**10):
        device = {"device_name": "a stand-in", "max_recommended_working_set_size": working_set}
        monkeypatch.setattr(mx.metal, "is_available", lambda: True)
        monkeypatch.setattr(mx, "device_info", lambda _: device)
        monkeypatch.setattr(mx, "asarray", asarray)
        monkeypatch.setattr(choice, "GPU", mx.Device(mx.cpu))
        monkeypatch.setattr(choice, "probe_adoption", lambda: mode)
        monkeypatch.setattr(choice, "GpuProduct", lazy_product)
        read_late(monkeypatch)
        return wrapped

    yield switch_on
    mx.disable_compile()


@pytest.mark.parametrize(
    ("fixture", "mode"), [("tiny_k3", Adoption.READ_ONLY), ("tiny_granite", Adoption.WRITABLE)]
)
def test_nothing_reads_an_adopted_slot_after_its_release(metal, request, fixture, mode):
    folder, notes = request.getfixturevalue(fixture), Notes()
    ids, logits = stock_greedy(folder, PROMPT, 5)
    wrapped = metal(mode)
    with load(folder, memory=slots(folder, 5), observer=notes) as model:
        wrapped.clear()
        got = trace(model, PROMPT, 5)
        # mlx-lm's cached products were in use, and so must not have come from a slot.
        assert not engine_of(model).network.stock.training
        assert engine_of(model).store._leases.writable == (mode is Adoption.WRITABLE)
    assert "with Metal" in notes.said("Back end")
    assert got.ids == ids
    np.testing.assert_allclose(got.logits, logits, atol=1e-3)
    assert 1 < len(wrapped) == len(set(wrapped)) <= 5


def test_the_stand_in_catches_a_graph_that_outlives_its_lease(metal, tiny_k3, monkeypatch):
    metal()
    with load(tiny_k3, memory=slots(tiny_k3, 5)) as model:
        lazy = types.SimpleNamespace(**vars(mx) | {"eval": lambda *arrays: None})
        monkeypatch.setattr(gpu_queue, "mx", lazy)
        with pytest.raises(DeltafinError, match="NaN"):
            trace(model, PROMPT, 2)


def test_the_host_waits_for_the_gpu_a_few_times_a_layer(metal, tiny_k3, monkeypatch):
    metal()
    with load(tiny_k3) as model:
        trace(model, PROMPT, 2)
        layers, waits, evaluate = engine_of(model).network.layers, [], mx.eval
        monkeypatch.setattr(
            mx, "eval", lambda *arrays: (waits.append(tree_flatten(arrays)), evaluate(*arrays))
        )
        trace(model, PROMPT, 2)
    # At its router and at its end, and for its attention's state, which a real GPU leaves queued.
    assert 2 * layers < sum(map(bool, waits)) <= 2 * (3 * layers + 1)


def test_without_adoption_weights_are_copied_and_the_user_is_told(metal, tiny_granite):
    ids, _ = stock_greedy(tiny_granite, PROMPT, 3)
    wrapped, notes = metal(Adoption.NONE), Notes()
    with load(tiny_granite, observer=notes) as model:
        assert trace(model, PROMPT, 3).ids == ids
    assert not wrapped
    assert "weights are copied" in notes.warned[0]


def test_the_plan_stays_within_metals_working_set(metal, tiny_k3):
    metal()
    with load(tiny_k3) as model:
        client = engine_of(model).store._reserve.state
    metal(working_set=client + slots(tiny_k3, 10))
    with load(tiny_k3) as model:
        assert engine_of(model).memory_plan.plan.cache == slots(tiny_k3, 10)
    metal(working_set=client)
    with pytest.raises(DeltafinError, match="the GPU can use"):
        load(tiny_k3)


CHILD = f"""
import os, sys
import mlx.core as mx
import {metal_probe.__name__} as adoption

class Aliasing:
    def __init__(self, slot): self.slot = slot
    def __getitem__(self, part): return mx.array(self.slot[part])

adoption.adopt = {{}}
adoption.compute_when_asked(*sys.argv[1:])
"""


@pytest.mark.parametrize(
    ("adopt", "mode"),
    [
        ("Aliasing", Adoption.READ_ONLY),
        ("Aliasing if sys.argv[3] == 'writable' else lambda _: os._exit(9)", Adoption.WRITABLE),
        ("mx.array", Adoption.NONE),
        ("lambda slot: None", Adoption.NONE),
    ],
    ids=["works", "dies on read-only memory", "goes stale", "refuses"],
)
def test_the_probe_trusts_only_a_wrapping_that_sees_rewrites(adopt, mode):
    assert probe_adoption([sys.executable, "-c", CHILD.format(adopt)]) is mode
