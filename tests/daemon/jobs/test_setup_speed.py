"""What a dry run projects for a folder."""

import pytest

from deltafin.daemon.jobs import setup_speed
from deltafin.daemon.protocol import Open, Setup
from deltafin.tiers.catalog.units import Kind
from support.running import catalog_of, stored_sizes

FOLDER_SPEED, HOME_SPEED = 1e7, 1e9


@pytest.mark.parametrize("packs", [False, True])
def test_a_folder_is_read_at_its_own_speed_and_a_packed_spine_at_the_homes(
    store, tiny_k3, monkeypatch, packs
):
    def read_speed(samples, seconds):
        assert {block[0].parent for block in samples[0].blocks} == {tiny_k3}
        return FOLDER_SPEED

    monkeypatch.setattr(setup_speed, "read_speed", read_speed)
    store.request = Open(str(tiny_k3), store.request.endpoint)
    store.run(Setup, dry_run=True, memory=1, pack=packs)
    catalog, top_k = catalog_of(tiny_k3), store.opener.top_k(store.open("look"))
    sizes, speed = (stored_sizes(catalog), HOME_SPEED) if packs else (catalog.sizes, FOLDER_SPEED)
    routed = top_k * len(catalog.expert_ranges) * catalog.sizes[-1]
    reading_s = sizes @ catalog.is_of(Kind.MATRIX) / speed + routed / FOLDER_SPEED
    assert store.plan.seconds_per_token - store.plan.overhead_s == pytest.approx(reading_s, 1e-4)
    assert not store.home.models.exists() and not store.home.drives.exists()
