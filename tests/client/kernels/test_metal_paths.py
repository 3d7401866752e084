"""The branches that only Metal takes, on the CPU with Metal's availability patched in.

An adopted slot is an MLX array that follows the slot's bytes, and is overwritten with NaN the
moment its lease ends. This shows that the logic is sound, and nothing about a real Mac.
"""

import itertools
import sys
import types

import mlx.core as mx
import numpy as np
import pytest

from deltafin.client import DeltafinError, load
from deltafin.client.control.launch import stop_daemon
from deltafin.client.engine.sweep import SequenceStep
from deltafin.client.kernels import choice, gpu_queue, metal_probe
from deltafin.client.kernels.metal_probe import Adoption, probe_adoption
from deltafin.client.profile import Profile
from deltafin.tiers.catalog.payload import SLOT_MULTIPLE
from support.gpus import lazy_product, read_late, switch_metal_on
from support.internals import engine_of, pace
from support.prompts import in_short_chunks, random_ids
from support.running import Notes, slots, trace
from support.stock import stock_greedy

PROMPT = [5, 80, 113, 7, 42, 200, 9]


@pytest.fixture
def metal(home, monkeypatch):
    """Call it to switch Metal on. It gives the addresses of the slots that were wrapped."""

    def switch_on(*arguments, **options):
        monkeypatch.setattr(choice, "GpuProduct", lazy_product)
        read_late(monkeypatch)
        return switch_metal_on(monkeypatch.setattr, *arguments, **options)

    yield switch_on
    mx.disable_compile()


@pytest.mark.slow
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
        assert engine_of(model).store._leases.writable == (mode is Adoption.WRITABLE)
    assert "with Metal" in notes.said("Back end")
    assert got.ids == ids
    np.testing.assert_allclose(got.logits, logits, atol=1e-3)
    assert 1 < len(wrapped) == len(set(wrapped)) <= slots(folder, 5) // SLOT_MULTIPLE


@pytest.mark.slow
@pytest.mark.parametrize("room", [5, 40])
def test_a_long_prompt_wraps_only_slots_and_reads_none_after_its_release(metal, tiny_k3, room):
    prompt, notes = random_ids(30), Notes()
    ids, wrapped = stock_greedy(tiny_k3, prompt, 2)[0], metal()
    with load(tiny_k3, memory=slots(tiny_k3, room), observer=notes) as model:
        wrapped.clear()
        reply = in_short_chunks(model, 14).complete(prompt, max_new=2).finish()
    assert "layer by layer" in notes.said("Prompt")
    assert reply.output_ids == ids
    assert len(wrapped) <= slots(tiny_k3, room) // SLOT_MULTIPLE


@pytest.mark.slow
def test_the_stand_in_catches_a_graph_that_outlives_its_lease(metal, tiny_k3, monkeypatch):
    metal()
    with load(tiny_k3, memory=slots(tiny_k3, 5)) as model:
        lazy = types.SimpleNamespace(**vars(mx) | {"eval": lambda *arrays: None})
        monkeypatch.setattr(gpu_queue, "mx", lazy)
        with pytest.raises(DeltafinError, match="NaN"):
            trace(model, PROMPT, 2)


@pytest.mark.slow
@pytest.mark.parametrize("room", [2, 40, None])
def test_what_arrives_together_changes_no_bit(metal, tiny_k3, room):
    """A launch takes whichever units have come, and the second answer finds them bound."""
    metal()
    with load(tiny_k3, memory=slots(tiny_k3, 3)) as model:
        expected = trace(model, PROMPT, 3).logits
    stop_daemon(engine_of(model).store.settings.home)
    with load(tiny_k3, memory=room and slots(tiny_k3, room)) as model:
        for _ in range(2):
            np.testing.assert_array_equal(trace(model, PROMPT, 3).logits, expected)


def _struck_pass(engine, monkeypatch, at, errors):
    """A step whose pass has met those errors, one for each wait from the `at`th on."""
    step, waits = SequenceStep(PROMPT, engine.network.make_cache()), itertools.count()

    def failing(*arrays):
        if 0 <= (number := next(waits) - at) < len(errors):
            raise errors[number]
        mx.eval(*arrays)

    with monkeypatch.context() as patch, pytest.raises(tuple(errors)):
        patch.setattr(gpu_queue, "mx", types.SimpleNamespace(**vars(mx) | {"eval": failing}))
        engine.run([step], Profile())
    return step


@pytest.mark.slow
@pytest.mark.parametrize(
    ("errors", "starts_again"),
    [
        ([KeyboardInterrupt], False),
        ([KeyboardInterrupt, KeyboardInterrupt], False),
        ([RuntimeError], True),
        ([KeyboardInterrupt, RuntimeError], True),
    ],
)
def test_queued_layers_outlive_interrupts_but_not_a_gpus_error(
    metal, tiny_k3, monkeypatch, errors, starts_again
):
    metal()
    with load(tiny_k3) as model:
        engine, expected = engine_of(model), trace(model, PROMPT, 2).logits[:1]
        step, layers = _struck_pass(engine, monkeypatch, 3, errors), []
        assert step.layer > 1
        engine.run([step], Profile(), pace(lambda step: layers.append(step.layer) or True))
    assert (layers[0] == 0) == starts_again
    np.testing.assert_array_equal(step.logits, expected)


def test_without_adoption_weights_are_copied_and_the_user_is_told(metal, tiny_granite):
    ids, _ = stock_greedy(tiny_granite, PROMPT, 3)
    wrapped, notes = metal(Adoption.NONE), Notes()
    with load(tiny_granite, observer=notes) as model:
        assert trace(model, PROMPT, 3).ids == ids
    assert not wrapped
    assert "weights are copied" in notes.warned[0]


@pytest.mark.slow
def test_the_plan_stays_within_metals_working_set(metal, tiny_k3):
    metal()
    with load(tiny_k3) as model:
        client = engine_of(model).store._reserve.state
    metal(working_set=(client + slots(tiny_k3, 10) + 8) / choice.USABLE)
    with load(tiny_k3) as model:
        assert engine_of(model).memory_plan.plan.cache == slots(tiny_k3, 10)
    metal(working_set=client)
    with pytest.raises(DeltafinError, match="the GPU can use"):
        load(tiny_k3)


@pytest.mark.slow
def test_two_models_share_metals_working_set(metal, tiny_k3):
    metal()
    with load(tiny_k3) as model:
        client = engine_of(model).store._reserve.state
    metal(working_set=1.5 * client / choice.USABLE)
    with load(tiny_k3), pytest.raises(DeltafinError, match="the GPU can use"):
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
