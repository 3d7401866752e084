"""The counts and the arithmetic behind the speeds that are projected for a pool."""

import numpy as np
import pytest

from benchmarks import pool
from benchmarks.projection import Mac, project
from deltafin.tiers.catalog.units import Kind
from support.running import catalog_of


def test_a_pool_of_one_gets_the_slow_end_of_one_macs_projection():
    alone = project(Mac(64, 1), spine=100e9, decode_share=1, prompt_share=1)
    experts = 92 * 16 * 17_547_264
    one = pool.Count(np.ones(1), spine_path=100e9, expert_path=experts)
    seconds, network = pool.seconds_per_token(one, 100e9, pool.CACHES["64 GB"])
    assert (seconds, network) == (pytest.approx(1 / alone.rates[0]), 0)


def test_a_layer_waits_for_the_host_that_has_most_of_its_experts(tiny_k3):
    catalog = catalog_of(tiny_k3)
    layers, size = len(catalog.expert_ranges), catalog.sizes[catalog.of_kind(Kind.EXPERT)[0]]
    for ids, most in ([0, 1], 1), ([0, 2], 2):
        counted = pool.count(catalog, 2, np.tile(ids, (3, layers, 1)), width=8)
        assert counted.expert_path == pytest.approx(layers * most * size)


@pytest.mark.slow
def test_the_catalog_gives_the_messages_and_bytes_of_a_real_pool(home, tiny_k3):
    found, counted = pool.measured(tiny_k3, hosts=2, tokens=3, memory="100MB")
    # The count leaves out the embedding's row, and all of a message but its array.
    assert 0 <= found["messages"] - counted.messages + 1e-6 <= 2.01
    assert 0 < found["bytes"] - counted.arrays < 100 * found["messages"]
