"""What a token costs beside its arithmetic, counted, so that the overhead cannot creep back.

The model has the thin K3's layers, with 75 units of spine and 16 experts a token in each.
"""

import collections
import contextlib
import sys

import pytest

from benchmarks.overhead import count_nodes
from deltafin.client import load
from deltafin.client.control.launch import ask_daemon
from deltafin.client.control.link import DaemonLink
from deltafin.daemon.protocol import Ask
from deltafin.tiers.catalog.units import Kind
from support import k3_plan
from support.checkpoints import make_k3
from support.internals import engine_of, forward
from support.running import catalog_of, slots

LAYERS = 8


@pytest.fixture(scope="module")
def thin(tmp_path_factory):
    shape = {"num_hidden_layers": LAYERS, "num_experts": 48, "attn_res_block_size": 3}
    return make_k3(tmp_path_factory.mktemp("thin"), **k3_plan.THIN | shape)


@contextlib.contextmanager
def counting():
    """This thread's calls of Python functions, and the messages on leases that it sends."""
    counts = collections.Counter()

    def on_event(frame, event, _):
        counts["calls"] += event == "call"
        if event == "call" and frame.f_code is DaemonLink.send.__code__:
            counts["messages"] += isinstance(frame.f_locals["request"], Ask)

    sys.setprofile(on_event)
    try:
        yield counts
    finally:
        sys.setprofile(None)


def a_layer(home, folder, **options):
    """The counts of a warm token, and its reads, for each layer."""
    with load(folder, backend="native", **options) as model:
        engine = engine_of(model)
        for _ in range(3):
            state = engine.network.make_cache()
            forward(engine, [5], state)
            before = ask_daemon(home).units_read["drive"]
            with counting() as counts:
                forward(engine, [7], state)
        counts["reads"] = ask_daemon(home).units_read["drive"] - before
    return {name: count / LAYERS for name, count in counts.items()}


@pytest.mark.slow
def test_in_memory_a_layer_costs_few_calls_and_no_message(home, thin):
    assert len(catalog_of(thin).of_kind(Kind.MATRIX)) > 70 * LAYERS
    counts = a_layer(home, thin)
    assert counts["calls"] < 220
    assert counts["messages"] * LAYERS <= 2  # For the embedding's row.


@pytest.mark.slow
def test_streamed_units_are_asked_for_and_released_in_batches(home, thin):
    counts = a_layer(home, thin, memory=slots(thin, 240), prefetch=False)
    assert counts["reads"] > 45
    # However the reads trickle in, a message is for several units.
    assert counts["messages"] < counts["reads"] / 2


@pytest.mark.slow
def test_a_layer_on_metal_is_a_hundred_nodes_at_most_and_one_wait(home, thin):
    counts = count_nodes(thin, tokens=1)
    assert 30 * LAYERS < counts["nodes"] < 10_000 / 93 * LAYERS
    assert 7 * LAYERS < counts["launches"] < 13 * LAYERS
    assert LAYERS - 1 <= counts["waits"] <= LAYERS + 1
