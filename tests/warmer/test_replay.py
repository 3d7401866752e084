"""The expert policy, and replay."""

import gzip
import json
import random

import numpy as np
import pytest

from deltafin.client import DeltafinError, replay
from deltafin.daemon.cache.eviction import Eviction
from deltafin.tiers.catalog.units import Kind
from deltafin.warmer import workload
from deltafin.warmer.retention import Retention
from deltafin.warmer.traces.router_shape import RouterShape
from deltafin.warmer.workload import load_workload
from support.running import catalog_of, run, run_json, stored_sizes
from support.store import REPO
from support.traces import draw_routes, lines_of

# Slots: the published percentages of per-layer LRU and Belady.
PUBLISHED = {
    "kimi_k3_12": {
        455: (14.9, 25.3),
        911: (24.1, 35.8),
        1367: (30.2, 39.8),
        1823: (34.0, 42.4),
        3647: (39.6, 43.3),
        7294: (42.5, 43.3),
    },
    "kimi_linear_300": {
        100: (16.0, 37.5),
        200: (32.5, 51.2),
        400: (44.6, 63.6),
        800: (57.8, 74.7),
        1600: (72.0, 84.4),
    },
}
ROUTING = RouterShape("some/model", "", (1, 2, 3, 4), 32, 4)
ROUTES = draw_routes(ROUTING, 200)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "trace.jsonl"
    path.write_bytes(b"".join(lines_of(ROUTING, ROUTES)))
    return path


@pytest.mark.slow
@pytest.mark.shared
@pytest.mark.parametrize("name", PUBLISHED)
def test_the_baselines_are_the_published_ones_and_the_policy_is_no_worse(shared, name):
    trace, gain = load_workload(shared / "traces" / f"{name}.npz"), 0
    for slots, published in PUBLISHED[name].items():
        ours, lru, belady = (replay(trace, slots, p) for p in ("deltafin", "lru", "belady"))
        assert (round(100 * lru, 1), round(100 * belady, 1)) == published
        assert published[0] <= 100 * ours < 100 * belady
        gain += ours - lru
    assert gain > 0


@pytest.mark.parametrize("slots", [8, 32, 64])
def test_where_some_experts_are_favourites_the_policy_clearly_beats_lru(path, slots):
    assert replay(path, slots) > replay(path, slots, "lru") + 0.005


def test_a_trace_replays_alike_in_every_format(path, tmp_path):
    (tmp_path / "packed").write_bytes(gzip.compress(path.read_bytes()))
    np.savez(tmp_path / "trace.npz", experts=ROUTES.astype("u2"), num_experts=32, first_layer=1)
    assert len({replay(tmp_path / name, 20) for name in (path, "packed", "trace.npz")}) == 1


def test_a_split_record_is_one_request_and_a_long_trace_is_cut(path, monkeypatch, caplog):
    records = [(0, [1, 2]), (0, [2, 3]), (1, [2, 2]), (2, [5])]
    path.write_text("\n".join(json.dumps({"step": s, "layer": 7, "ids": i}) for s, i in records))
    assert list(load_workload(path)) == [(7, [1, 2, 3]), (7, [2]), (7, [5])]
    monkeypatch.setattr(workload, "MOST_USES", 4)
    assert load_workload(path).is_cut
    assert replay(path, 3) == 0.25
    assert caplog.messages == [f"Only the first 4 uses of {path} are replayed."]


class KeepTheFirst:
    def __init__(self, slots, trace):
        self.slots, self.kept = slots, set()

    def use(self, layer, experts):
        for key in [(layer, expert) for expert in experts]:
            if key in self.kept or len(self.kept) < self.slots:
                self.kept.add(key)
            else:
                yield key


def test_a_policy_of_ones_own_is_run_and_held_to_the_rules(path):
    first = np.isin(ROUTES[1:, 0], ROUTES[0, 0]).sum()
    assert replay(path, 4, KeepTheFirst) == pytest.approx(first / ROUTES.size)
    with pytest.raises(DeltafinError, match="left 8 experts in 4 slots"):
        replay(path, 4, lambda slots, trace: KeepTheFirst(99, trace))
    liar = type("Liar", (KeepTheFirst,), {"use": lambda *_: [(9, 9)]})
    with pytest.raises(DeltafinError, match="no cached"):
        replay(path, 4, liar)


@pytest.mark.parametrize("arrays", [{"x": [1]}, {"experts": [1]}, {"experts": [[[0.5, 1]]]}, None])
def test_an_archive_that_is_no_trace_is_refused(tmp_path, arrays):
    path = tmp_path / "other.npz"
    np.savez(path, **arrays) if arrays else path.write_text("text")
    with pytest.raises(DeltafinError, match="not a router trace"):
        replay(path, 4)


def test_the_command_picks_one_model_and_knows_an_installed_ones_sizes(path, install, tiny_granite):
    catalog, _ = install(tiny_granite)
    routing, each = RouterShape.of(str(tiny_granite), tiny_granite), int(catalog.sizes[-1])
    lines = lines_of(routing, draw_routes(routing, 30), model=routing.name)
    path.write_bytes(b"".join(lines + lines_of(ROUTING, ROUTES, model=ROUTING.name)))
    assert "name one model" in run("deltafin", "bench", "replay", path).stderr
    options = "--model", tiny_granite, "--size", 9 * each
    (row,) = run_json("deltafin", "bench", "replay", path, *options)["sizes"]
    ours = replay(load_workload(path, routing.name), 9)
    assert (row["slots"], row["bytes"], row["deltafin"]) == (9, 9 * each, ours)


@pytest.mark.slow
def test_an_expert_of_a_packed_install_counts_at_its_packed_size(path, home, hub, tiny_granite):
    hub.publish(REPO, tiny_granite)
    run_json("deltafin", "setup", REPO)
    catalog, routing = catalog_of(tiny_granite), RouterShape.of(REPO, tiny_granite)
    path.write_bytes(b"".join(lines_of(routing, draw_routes(routing, 30), model=REPO)))
    (row,) = run_json("deltafin", "bench", "replay", path, "--slots", 1)["sizes"]
    assert row["bytes"] == stored_sizes(catalog)[-1] < catalog.sizes[-1]


@pytest.mark.parametrize("seed", range(10))
def test_whatever_happens_the_policy_offers_each_cached_expert_once(seed):
    rng, retention, cached = random.Random(seed), Retention(3, 6), set()
    for _ in range(400):
        number = rng.randrange(18)
        match rng.randrange(5):
            case 0:
                retention.route([number // 6 * 6 + n for n in rng.choices(range(6), k=3)])
            case 1 if number in cached:
                retention.remove(number)
                cached.remove(number)
            case action:
                (retention.add if action == 2 else retention.use)(number)
                cached.add(number)
        assert sorted(retention.coldest_first()) == sorted(cached)


def test_unused_guesses_leave_first_then_refills_and_a_used_guess_is_an_expert_like_any():
    eviction = Eviction([Kind.MATRIX] + [Kind.EXPERT] * 8, [0] * 9)
    eviction.touch(0)
    for unit, is_wrong in (1, False), (2, False), (3, True), (4, True):
        eviction.guess(unit, is_wrong)
    eviction.route([4, 5])
    eviction.touch(5)
    eviction.touch(4)
    for unit in range(6):
        eviction.rest(unit)
    order = []
    while (unit := eviction.coldest(lambda _: True)) is not None:
        order.append(unit)
        eviction.forget(unit)
    assert order == [0, 3, 2, 1, 5, 4]


def test_the_search_for_a_slot_looks_at_no_leased_expert():
    eviction, looked_at = Eviction([Kind.EXPERT] * 100, [0] * 100), []
    for unit in range(100):
        eviction.touch(unit)
    eviction.rest(40)
    eviction.rest(60)
    eviction.touch(60)
    assert eviction.coldest(looked_at.append) is None
    assert looked_at == [40]
