"""Both campaigns for a vision tower: its files are damaged, and its download's operations fail."""

import random
from functools import partial

import pytest
from faults.test_damage import damages_of, harm, summary
from faults.test_failures import Case, begin, faults_of
from faults.world import REPO, campaign, kind_of, samples

from deltafin.tiers.errors import DeltafinError
from support.store import unit_files
from support.towers import loaded, published, tower_of

pytestmark = [pytest.mark.linux, pytest.mark.timeout(3600)]

FETCH = f"deltafin setup {REPO} --images"


@pytest.fixture
def world(seeing_world, monkeypatch):
    monkeypatch.setenv("DELTAFIN_HOME", str(seeing_world.home.root))
    monkeypatch.setenv("HF_ENDPOINT", seeing_world.hub.url)
    monkeypatch.setenv("HF_TOKEN", "")
    return seeing_world


def installed(world):
    world.ok(f"deltafin setup {REPO} --stream --drive w/drive")


def with_towers(world):
    installed(world)
    world.ok(FETCH)
    world.ok("deltafin drives rebalance")
    world.ok(f"deltafin setup {world.checkpoint}")
    is_right(world, REPO, world.checkpoint)
    return summary(world)


def is_right(world, *models):
    world.ok("deltafind start --detach")
    for model in models:
        with tower_of(model) as tower:
            try:
                found = loaded(tower)
            except DeltafinError as error:
                world.follow(str(error))
                found = loaded(tower)
        assert found == published(world.checkpoint)


def units(world):
    folders = world.root.glob("*/*.noindex/*-tower")
    return {path: path.stat().st_mtime_ns for top in folders for path in unit_files(top).values()}


def damage(world, fault):
    right = world.reset(with_towers)
    harm(world.root / fault.file, fault)
    is_right(world, REPO, world.checkpoint)
    assert world.hub.requests == []  # Everything has a copy.
    world.insist("deltafin verify --repair")
    assert summary(world) == right
    world.assert_tidy()
    return True


@samples(3)
def test_any_damage_to_a_towers_files_heals(world, most, record_property):
    world.reset(with_towers)
    rng, faults = random.Random(0), []
    paths = (p.relative_to(world.root) for p in sorted(world.root.rglob("*")) if p.is_file())
    for file in {kind_of(str(p)): str(p) for p in paths if "-tower" in str(p)}.values():
        faults += damages_of(file, rng)
    assert len(faults) > 100
    chosen = rng.sample(faults, most or len(faults))
    record_property("faults", campaign(world, chosen, partial(damage, world)))


def fail(world, case, fault):
    begin(world, case)
    if (result := world.run_with(fault, case.command)) is None:
        return False
    before = units(world)
    world.insist(case.command, result=result)
    world.stop()
    is_right(world, REPO)
    assert before.items() <= units(world).items()
    world.ok("deltafin verify")
    world.assert_tidy()
    return True


@samples(3)
def test_its_download_heals_whichever_file_operation_fails(world, most, record_property):
    case, rng = Case(installed, FETCH, is_right, only="-tower"), random.Random(0)
    faults = faults_of(world, case, rng)
    faults = rng.sample(faults, most or len(faults))
    struck = campaign(world, faults, partial(fail, world, case))
    record_property("faults", struck)
    assert struck > len(faults) // 2
