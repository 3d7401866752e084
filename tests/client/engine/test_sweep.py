"""Shared passes, rollback and halting, on the engine itself."""

import weakref

import mlx.core as mx
import numpy as np
import pytest

from deltafin.client import load
from deltafin.client.engine.sweep import SequenceStep
from deltafin.client.kernels.check import TOLERANCE
from deltafin.client.kernels.kv_cache import KVCache, RecurrentState
from deltafin.client.profile import Profile
from support.homes import shared_home
from support.internals import engine_of, pace
from support.running import Notes
from support.stock import stock_greedy

PROMPTS = [5, 80, 113, 7, 42, 200, 9], [11], [3, 3, 90, 14]


@pytest.fixture(scope="module")
def own_home(tmp_path_factory):
    with shared_home(tmp_path_factory) as home:
        yield home.root


@pytest.fixture(
    scope="module",
    params=[(f, b) for f in ("tiny_k3", "tiny_granite") for b in ("native", "mlx")],
    ids="-".join,
)
def engine(request, own_home):
    fixture, backend = request.param
    folder, notes = request.getfixturevalue(fixture), Notes()
    with load(folder, backend=backend, home=own_home, observer=notes) as model:
        assert not notes.warned
        yield engine_of(model)


def through(engine, ids, state=None, **options):
    step = SequenceStep(ids, state or engine.network.make_cache(), **options)
    engine.run([step], Profile())
    return step


def contents(state):
    return [
        np.array(array)
        for cache in state
        for array in (cache.export(0, cache.offset) if isinstance(cache, KVCache) else cache.arrays)
    ]


def bits(state):
    return [array.tobytes() for array in contents(state)]


def assert_same(engine, got, expected):
    """For arrays from passes with other counts of rows, by which MLX picks a GPU's kernels.

    The CPU promises equal bits. A GPU promises float32's rounding, which TF32 would exceed.
    """
    for one, other in zip(got, expected, strict=True):
        assert (one.dtype, one.shape) == (other.dtype, other.shape)
        if engine.backend.device == mx.gpu:
            np.testing.assert_allclose(one, other, rtol=0, atol=TOLERANCE * abs(other).max())
        else:
            assert one.tobytes() == other.tobytes()


def assert_same_logits(engine, got, expected):
    assert_same(engine, got, expected)
    np.testing.assert_array_equal(got.argmax(axis=-1), expected.argmax(axis=-1))


def test_sequences_in_one_pass_get_the_logits_and_routes_that_they_get_alone(engine):
    states = [through(engine, ids).state_after(len(ids)) for ids in PROMPTS[:2]]
    cases = [*zip([[8], [1, 2, 3], PROMPTS[2]], [*states, None], [1, 3, 0], strict=True)]
    alone = [through(engine, ids, state, scored=scored) for ids, state, scored in cases]
    shared = [SequenceStep(step.ids, step.state, step.scored) for step in alone]
    engine.run(shared, Profile())
    for one, other in zip(alone, shared, strict=True):
        assert len(other.logits) == other.scored
        assert_same_logits(engine, other.logits, one.logits)
        got, expected = other.routes(), one.routes()
        np.testing.assert_equal((got.layers, got.ids), (expected.layers, expected.ids))
        assert_same(engine, [got.weights], [expected.weights])


def test_each_scored_row_has_the_logits_of_stock_decoding(engine):
    ids, logits = stock_greedy(engine.store.origin.name, PROMPTS[0], 4)
    step = through(engine, PROMPTS[0] + ids[:-1], scored=4)
    np.testing.assert_allclose(step.logits, logits, atol=1e-3)


def test_a_rejection_lets_go_of_the_state_after_all_the_rows(engine):
    step = through(engine, PROMPTS[0], scored=3)
    whole = bits(state := step.state_after(7))
    memories = [
        weakref.ref(cache.arrays[1]) for cache in state if isinstance(cache, RecurrentState)
    ]
    del state
    with engine.on_device():
        step.state_after(5)
        assert all(memory() is None for memory in memories)
        assert bits(step.state_after(7)) == whole


@pytest.mark.parametrize("accepted", [1, 2, 4])
def test_a_rejection_leaves_the_state_of_a_pass_over_the_accepted_rows(engine, accepted):
    state, rows = through(engine, PROMPTS[0]).state_after(7), [4, 60, 61, 62, 63]
    before = bits(state)
    expected = contents(through(engine, rows[:accepted], state).state_after(accepted))
    step = through(engine, rows, state, scored=5)
    delivered = engine.store.delivered.copy()
    with engine.on_device():
        assert_same(engine, contents(step.state_after(accepted)), expected)
    assert engine.store.delivered == delivered
    assert bits(state) == before


def test_a_mark_gives_the_state_in_the_middle_of_a_pass(engine):
    marked = through(engine, PROMPTS[0], marks=[2, 6])
    for rows in (2, 6, 7):
        alone = through(engine, PROMPTS[0][:rows])
        assert_same(engine, contents(marked.state_after(rows)), contents(alone.state_after(rows)))


def test_rows_that_leave_at_any_layer_rejoin_a_later_pass_there(engine):
    first, second = (through(engine, ids).logits for ids in PROMPTS[::2])
    for layer in range(engine.network.layers + 1):
        leaver, stayer, joiner = (
            SequenceStep(PROMPTS[index], engine.network.make_cache()) for index in (0, 2, 2)
        )
        engine.run([leaver, stayer], Profile(), pace(lambda s: s is stayer or s.layer < layer))  # noqa: B023
        assert (leaver.layer, leaver.logits) == (layer, None)
        engine.run([joiner, leaver], Profile())
        for step, expected in ((leaver, first), (stayer, second), (joiner, second)):
            assert_same_logits(engine, step.logits, expected)


def test_a_pass_that_fails_inside_a_layer_can_be_taken_up_again(engine, monkeypatch):
    state = through(engine, PROMPTS[0]).state_after(7)
    expected, step = through(engine, [4, 5], state).logits, SequenceStep([4, 5], state)
    with monkeypatch.context() as patch:
        patch.setattr(engine.backend, "experts", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            engine.run([step], Profile())
    engine.run([step], Profile())
    np.testing.assert_array_equal(step.logits, expected)
