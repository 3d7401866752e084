"""A streaming install's cap, what it admits when full, and what a dry run projects."""

import numpy as np
import pytest

from deltafin.client import DeltafinError
from deltafin.daemon.jobs.setup_speed import LAYER_S, READ_S, seconds_per_token
from deltafin.daemon.protocol import Setup
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.sizes import format_download
from support.running import catalog_of, stored_sizes
from support.store import fail_after, unit_files


def experts(store):
    return {key for key in unit_files(store.home.drive) if "-E" in key}


def test_a_full_cache_admits_only_hotter_experts_and_remembers_heat(store, tiny_k3):
    catalog = catalog_of(tiny_k3)
    units = catalog.expert_ranges[1]
    spine = int(stored_sizes(catalog).sum()) - catalog.bytes_of(Kind.EXPERT)
    with pytest.raises(DeltafinError, match="the spine alone takes"):
        store.run(Setup, cap=spine - 1)
    store.run(Setup, cap=spine + 2 * int(catalog.sizes[-1]))
    model = store.open()
    model.heat.add(1, np.array([[0, 1], [0, 1], [0, 2], [0, 3], [0, 3], [0, 4], [4, 4], [4, 4]]))
    model.heat.save()
    store.restart()
    assert store.read(units[:4]) == {"remote": 4}
    assert (experts(store), store.warnings) == ({"L1-E0", "L1-E1"}, [])
    store.read([units[4]])
    assert experts(store) == {"L1-E0", "L1-E4"}

    store.run(Setup, "full")
    assert store.plan.bytes_to_fetch == catalog.bytes_of(Kind.EXPERT) - 2 * catalog.sizes[-1]
    assert store.open().source.install.record.cap is None


def test_a_dry_run_projects_from_measured_speeds_and_stores_nothing(store):
    store.run(Setup, dry_run=True, memory=1)
    catalog = store.open("look").catalog
    top_k = store.opener.top_k(store.open("look"))
    spine, routed = catalog.of_kind(Kind.MATRIX), top_k * len(catalog.expert_ranges)
    token = stored_sizes(catalog)[spine].sum() + routed * catalog.sizes[-1]
    overhead_s = 5 * LAYER_S + (len(spine) + routed) * READ_S
    assert store.plan.overhead_s == pytest.approx(overhead_s)
    assert store.plan.seconds_per_token - overhead_s == pytest.approx(token / 1e9, rel=1e-4)
    assert store.plan.rate > 0
    assert not store.home.models.exists() and not store.home.drives.exists()


def test_memory_goes_to_the_spine_first_and_absent_experts_cost_the_link(tiny_k3):
    catalog = catalog_of(tiny_k3)
    spine, routed = (
        catalog.bytes_of(Kind.MATRIX),
        2 * len(catalog.expert_ranges) * catalog.sizes[-1],
    )
    assert seconds_per_token(catalog, 2, spine, (1, 10, 1), 1.0) == pytest.approx(routed / 10)
    assert seconds_per_token(catalog, 2, spine, (1, 10, 2), 0.5) == pytest.approx(routed * 0.3)
    assert seconds_per_token(catalog, 2, catalog.total_bytes, (1, 1, 1), 1.0) == 0


def test_the_cost_of_a_download_says_whether_its_rate_was_measured():
    assert format_download(1446 * 10**9, 100e6) == "1.45 TB, about 4 h at 100 MB/s"
    assert format_download(1446 * 10**9, None) == "1.45 TB, about 32 h at an assumed 100 Mbit/s"


def test_choosing_a_spine_does_not_turn_a_streaming_install_into_a_full_one(store):
    store.run(Setup, cap=10**7)
    store.run(Setup, spine="original")
    assert (experts(store), store.open().source.install.record.cap) == (set(), 10**7)


def test_a_download_outlasts_an_outage(store, hub, monkeypatch):
    fail_after(monkeypatch, "keep", hub, 40)
    store.run(Setup)
    assert sum(request.status == 500 for request in hub.requests) == 40
    assert set(store.read()) == {"drive"}
