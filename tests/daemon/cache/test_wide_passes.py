"""A prompt or a wide draft does not flush the experts that decoding reuses."""

import numpy as np
import pytest

from deltafin.client import load
from deltafin.client.blocks import routers
from deltafin.client.control.launch import stop_daemon
from deltafin.daemon.cache.budget import LARGEST_WINDOW, margins_for, quotas_for
from deltafin.tiers.catalog.units import Kind
from deltafin.warmer.retention import Retention
from support.checkpoints import make_granite
from support.internals import engine_of
from support.prompts import in_short_chunks, random_ids
from support.running import catalog_of, slots


def visit(retention, numbers):
    retention.route(numbers)
    for number in numbers:
        retention.use(number)


def wide(retention, rows):
    retention.route_wide(0, rows)
    for number in sorted({number for row in rows for number in row}):
        retention.use(number)


def test_a_wide_block_leaves_the_habits_of_decoding_on_top():
    retention = Retention(1, 32)
    for _ in range(20):
        visit(retention, [3, 4])
    wide(retention, [[n, n + 1] for n in range(8, 32, 2)])
    assert set(list(retention.coldest_first())[-2:]) == {3, 4}
    retention.route_wide(0, [])
    visit(retention, [8, 9])
    assert set(list(retention.coldest_first())[-2:]) == {8, 9}


def test_a_prompt_keeps_what_many_of_its_last_rows_used():
    retention = Retention(1, 32)
    wide(retention, [[1, n % 30 + 2] for n in range(60)] + [[0, n % 30 + 2] for n in range(60)])
    assert list(retention.coldest_first())[-2:] == [1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("rows", [4096, 40])
def test_the_experts_that_a_prompt_used_most_are_in_memory_after_it(
    home, tmp_path, monkeypatch, rows
):
    folder = make_granite(tmp_path / "model", num_local_experts=128, num_experts_per_tok=4)
    catalog, shares = catalog_of(folder), []
    memory = catalog.bytes_of(Kind.MATRIX) + slots(folder, len(catalog.of_kind(Kind.EXPERT)) // 2)
    for is_told in (True, False):
        if not is_told:
            monkeypatch.setattr(routers.Routers, "_tell_width", lambda *_: None)
        with load(folder, memory=memory, draft="off", saved_state="off") as model:
            ask = in_short_chunks(model, rows).complete
            reply, store = (
                ask(random_ids(400), max_new=1, routes=True).finish(),
                engine_of(model).store,
            )
            firsts = [catalog.expert_ranges[layer].start for layer in reply.routes.layers]
            units = reply.routes.ids[-32:] + np.array(firsts)[:, None]
            shares.append(np.isin(units, list(store._leases.held)).mean())
        stop_daemon(home)
    assert shares[0] > 1.15 * shares[1] > 0


def test_a_long_prompt_may_have_a_quarter_of_the_slots_read_ahead():
    usual, wider, widest = (margins_for(2010, 2, window) for window in (0, 300, 896))
    assert (usual.window, wider.window, widest.window) == (LARGEST_WINDOW, 300, 500)
    assert quotas_for(2010, 2, usual).kept - quotas_for(2010, 2, wider).kept == 300 - LARGEST_WINDOW
