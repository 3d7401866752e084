"""The units of each host of a pool, and installing only those."""

import msgspec
import numpy as np
import pytest

from deltafin.client import ExpertStore
from deltafin.daemon.protocol import Setup, Verify
from deltafin.tiers.catalog.cutting import Tables
from deltafin.tiers.catalog.owners import owned_by, owners
from deltafin.tiers.catalog.safetensors import Stored
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.census import census
from deltafin.tiers.errors import InputError, ModelError
from deltafin.tiers.names.host_share import WHOLE, HostShare
from deltafin.warmer.warm_plan import make_plan
from support.running import catalog_of, run, run_json
from support.store import REPO, unit_files

FIRST, SECOND = HostShare(1, 2), HostShare(2, 2)


def keys(catalog, mask):
    return {catalog.key(unit) for unit in np.flatnonzero(mask)}


def opened_as(store, share):
    request = msgspec.structs.replace(store.request, host_share=share)
    return store.opener.open(request, lambda done, total: None, "use")


def test_the_assignment_never_changes_since_installs_depend_on_it():
    tables = Tables()
    for kind, layer, sizes in [
        (Kind.RESIDENT, 0, [8, 8]),
        (Kind.LOOKUP, -1, [16, 16, 16, 8]),
        (Kind.MATRIX, 0, [32, 32, 8]),
        (Kind.MATRIX, 1, [32, 32, 8]),
        (Kind.MATRIX, -1, [32]),
        (Kind.EXPERT, 0, [32] * 4),
        (Kind.EXPERT, 1, [32] * 4),
    ]:
        units = ([(Stored("t", "U8", (size,), 0, 0, size), 0, size)] for size in sizes)
        tables.add_all(kind, layer, units)
    catalog = tables.catalog(["file"])
    for hosts, expected in {
        1: "00 1111 111 111 1 1111 1111",
        2: "00 1212 121 212 1 1212 2121",
        3: "00 1231 123 312 2 1231 2312",
        4: "00 1234 123 431 2 1234 2341",
    }.items():
        assert "".join(map(str, owners(catalog, hosts))) == expected.replace(" ", "")


@pytest.mark.parametrize("hosts", [2, 3, 4, 7])
def test_shares_are_disjoint_but_for_the_resident_units_and_even(tiny_k3, hosts):
    catalog = catalog_of(tiny_k3)
    masks = np.array([owned_by(HostShare(host + 1, hosts), catalog) for host in range(hosts)])
    assert masks.sum(axis=0).tolist() == [hosts if k is Kind.RESIDENT else 1 for k in catalog.kinds]
    spine = catalog.of_kind(Kind.MATRIX)
    assert np.ptp(masks[:, spine] @ catalog.sizes[spine]) <= catalog.sizes[spine].max()
    for units in catalog.expert_ranges.values():
        assert np.ptp(masks[:, units].sum(axis=1)) <= 1


@pytest.mark.parametrize("text", ["0/2", "3/2", "1/0", "1/65", "2", "1/2/3", "", "-1/2", "½"])
def test_a_share_that_cannot_be_is_refused_with_an_example(text):
    with pytest.raises(InputError, match="1/2"):
        HostShare.parse(text)


def test_a_share_is_planned_installed_counted_and_verified_by_itself(store, home):
    catalog = catalog_of(store.checkpoint)
    own = owned_by(SECOND, catalog)
    size, experts = catalog.sizes @ own, catalog.of_kind(Kind.EXPERT)
    store.run(Setup, dry_run=True, memory=1)
    alone = store.plan.seconds_per_token - store.plan.overhead_s
    store.run(Setup, dry_run=True, memory=1, host_share=SECOND)
    assert store.plan.bytes_to_fetch == size and not unit_files(home.root)
    reading_s = store.plan.seconds_per_token - store.plan.overhead_s
    assert reading_s == pytest.approx(alone / 2, rel=0.01)

    store.run(Setup, "stream", host_share=SECOND)
    (holding,) = census(home)
    assert (holding.share, holding.bytes_total) == ("2/2", size)
    assert (holding.experts_total, holding.experts_local) == (len(experts) // 2, 0)
    model = store.open("known")
    model.heat.raise_to(np.ones(model.heat.values.shape))
    model.heat.save(is_last=True)
    assert sorted(make_plan(home, REPO).units) == experts[own[experts]].tolist()

    store.restart()
    store.run(Setup, "full")
    assert store.plan.host_share == SECOND and store.plan.bytes_to_fetch == holding.bytes_missing
    assert set(unit_files(home.root)) == keys(catalog, own)
    assert census(home)[0].bytes_missing == 0 and not store.run(Verify).problems
    lost = catalog.key(experts[own[experts]][0])
    unit_files(home.root)[lost].unlink()
    store.restart()
    assert store.run(Verify).problems == [f"Unit {lost} is missing."]
    store.run(Verify, repair=True)
    assert set(unit_files(home.root)) == keys(catalog, own)


def test_another_share_fetches_only_what_is_new_and_deletes_only_when_told(store, home):
    catalog, third = catalog_of(store.checkpoint), HostShare(1, 3)
    before, after = owned_by(FIRST, catalog), owned_by(third, catalog)
    store.run(Setup, host_share=FIRST)
    store.run(Setup, host_share=third)
    assert store.plan.bytes_to_fetch == catalog.sizes @ (after & ~before)
    assert store.plan.bytes_outside_share == catalog.sizes @ (before & ~after)
    store.run(Setup, prune=True, dry_run=True)
    assert set(unit_files(home.root)) == keys(catalog, before | after)
    store.run(Setup, prune=True)
    assert set(unit_files(home.root)) == keys(catalog, after)
    assert not store.run(Verify).problems
    store.run(Setup, host_share=WHOLE)
    assert len(unit_files(home.root)) == len(catalog) and census(home)[0].share is None


def test_a_share_serves_only_its_own_host_and_a_whole_install_any(store):
    store.run(Setup, host_share=FIRST)
    opened = opened_as(store, FIRST).opened()
    assert (opened.absent_spine, opened.absent_experts) == ([], 0)
    for other in (SECOND, WHOLE):
        with pytest.raises(ModelError, match=f"Share 1/2 of .* --share {other}"):
            opened_as(store, other)
    store.run(Setup, host_share=WHOLE)
    assert opened_as(store, SECOND).opened().absent_experts == 0


def test_a_share_with_an_int8_spine_has_every_original_that_it_is_rounded_from(store, home, hub):
    store.run(Setup, host_share=SECOND, spine="int8", prune=True)
    store.run(Setup, prune=True)
    assert (store.plan.bytes_to_fetch, store.plan.bytes_outside_share) == (0, 0)
    done = store.run(Verify)
    assert not done.problems and not any("not compared" in line for line in done.lines)
    assert census(home)[0].experts_local == census(home)[0].experts_total


@pytest.mark.slow
def test_the_commands_name_the_share(home, hub, tiny_k3):
    hub.publish(REPO, tiny_k3)
    result = run("deltafin", "setup", REPO, "--share", "1/2")
    assert "share 1/2 of test/k3" in result.stderr and "ready for host 1 of 2" in result.stderr
    assert "share 1/2" in run("deltafin", "status").stdout
    plan = run_json("deltafin", "setup", REPO, "--share", "1/4", "--dry-run")
    assert plan["share"] == "1/4" and plan["bytes_outside_share"] > plan["bytes_to_fetch"]


def test_pruning_a_streaming_share_fetches_no_experts(store):
    store.run(Setup, "stream", host_share=FIRST)
    store.run(Setup, prune=True)
    assert (store.plan.mode, store.plan.bytes_to_fetch) == ("stream", 0)


@pytest.mark.slow
def test_pruning_spares_a_model_in_use(home, hub, tiny_k3):
    hub.publish(REPO, tiny_k3)
    assert run("deltafin", "setup", REPO).returncode == 0
    whole, pruning = (
        set(unit_files(home.root)),
        ("setup", REPO, "--share", "1/2", "--prune", "--yes"),
    )
    with ExpertStore.connect(REPO) as store, store.experts(1, [0]):
        assert "is in use" in run("deltafin", *pruning).stderr
    assert set(unit_files(home.root)) == whole
    assert run("deltafin", *pruning).returncode == 0
    assert set(unit_files(home.root)) < whole
