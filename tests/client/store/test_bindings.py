"""Kept leases that are used as one must still answer recalls, and outlive nothing."""

import weakref

import numpy as np
import pytest

from deltafin.client import load
from deltafin.client.control.launch import ask_daemon, stop_daemon
from deltafin.daemon.protocol import Update
from support.internals import engine_of
from support.running import trace, wait_until

PROMPT = [5, 80, 113]


@pytest.fixture
def bound(home, tiny_k3):
    """A model whose spine is bound, its logits, and a lease of it."""
    with load(tiny_k3, backend="native") as model:
        logits, store = trace(model, PROMPT, 3).logits, engine_of(model).store
        yield model, logits, next(each for each in store._leases.held.values() if each.bindings)


def test_a_recall_waits_for_the_product_and_then_ends_the_binding(bound):
    model, logits, lease = bound
    store, binding = engine_of(model).store, lease.bindings[0]
    assert store.take_bound(binding) is not None
    with store._lock:
        store._leases.apply(Update(recall=[lease.unit]))
        store.flush()
    assert store._leases.held[lease.unit] is lease and store.take_bound(binding) is None
    store.finish_bound(binding)
    wait_until(lambda: lease.unit not in store._leases.held)
    np.testing.assert_array_equal(trace(model, PROMPT, 3).logits, logits)
    assert store._leases.held[lease.unit].bindings[0].table is not None


def test_a_lost_daemons_memory_is_held_for_the_product_and_no_longer(home, bound):
    model, logits, lease = bound
    store, binding = engine_of(model).store, lease.bindings[0]
    mapped = weakref.ref(lease.slot.bytes.base)
    table = store.take_bound(binding)
    stop_daemon(home)
    wait_until(lambda: store._link is None)
    assert store._parked and store.take_bound(binding) is None
    store.finish_bound(binding)
    wait_until(lambda: not store._parked)
    del table
    lease.slot = None
    assert mapped() is None
    np.testing.assert_array_equal(trace(model, PROMPT, 3).logits, logits)


def test_the_daemon_hears_of_the_bytes_that_bindings_use(home, bound):
    store = engine_of(bound[0]).store
    wait_until(lambda: ask_daemon(home).models[0].bytes_used == store.delivered)
