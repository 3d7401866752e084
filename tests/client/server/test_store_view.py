"""The data of the page's Store view."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from deltafin.client import load, status
from deltafin.client.control.live_limit import live_limit
from deltafin.client.server.page.store import StoreView
from deltafin.daemon.protocol import Report
from deltafin.daemon.protocol.activity import TimeShares
from deltafin.daemon.protocol.status import ModelReport
from support.running import slots, wait_until

GB = 10**9


def test_without_a_daemon_it_is_the_status_with_nothing_going_on(home):
    view = StoreView(home)
    with ThreadPoolExecutor(4) as pool:
        looks = list(pool.map(lambda _: view.look(), range(8)))
    for look in looks:
        assert look.keys() - status().keys() == {"rates", "limit"}
        assert (look["daemon"], look["limit"], any(look["rates"].values())) == (None, None, False)
        assert [drive["rate"] for drive in look["drives"]] == [0]


def test_it_shows_what_is_routed_read_and_used_and_then_falls_quiet(home, tiny_granite):
    view, seen = StoreView(home), {}

    def has_seen_all():
        look = json.loads(json.dumps(view.look()))
        (model,), (drive,) = look["models"], look["drives"]
        found = {"routed": model["routed"], "uses": model["recent_uses"]["drive"]}
        found |= {"tier": look["rates"]["drive"], "drive": drive["rate"], "limit": look["limit"]}
        seen.update({key: value for key, value in found.items() if value})
        return seen.keys() == found.keys() and len(seen["routed"]) == len(model["map"])

    # So small a cache that every token reads.
    with load(tiny_granite, draft="off", memory=slots(tiny_granite, 12)) as model:
        reply = model.complete([5], routes=True, max_new=None, logit_bias={7: 100})
        wait_until(lambda: next(reply) and has_seen_all())
        for place, layer in enumerate(reply.routes.layers):
            assert seen["routed"][str(layer)] in map(sorted, reply.routes.ids[:, place].tolist())
        assert seen["limit"].keys() == {"kind", "text"}
        reply.close()
        wait_until(lambda: view.look()["limit"] is None)


@pytest.mark.parametrize(
    ("name", "shares", "rates", "setting", "kind", "remedy"),
    [
        ("a/b", (0.8, 0.1, 0.1), {"drive": GB}, None, "drive", "another drive"),
        ("a/b", (0.8, 0.1, 0.1), {"drive": GB}, 8 * GB, "memory", "Raise --memory"),
        ("a/b", (0.8, 0.1, 0.1), {"drive": GB}, 20 * GB, "memory", "Close other programs"),
        ("a/b", (0.9, 0.1, 0), {"drive": GB, "remote": GB / 20}, None, "remote", "a/b --full"),
        ("tcp://host:1/a/b", (0.9, 0.1, 0), {"drive": GB}, None, "remote", "More memory here"),
        ("a/b", (0.1, 0.7, 0.2), {"drive": GB}, None, "compute", "busy programs"),
        ("a/b", (0, 0.3, 0.7), {"memory": GB}, None, "overhead", "run together"),
    ],
)
def test_the_limit_is_what_takes_the_time(name, shares, rates, setting, kind, remedy):
    model = ModelReport(
        "id", name, 1, 0, 0, [], {}, {}, 0, 0, 0, {}, loads=[TimeShares(*shares, rates)]
    )
    report = Report(1, 1.0, setting, 8 * GB, 8 * GB, 1, 0, 0, {}, {}, [model])
    limit = live_limit(report, free_memory=30 * GB)
    assert limit.kind == kind and remedy in limit.text
