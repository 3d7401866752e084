"""Both campaigns for the generic family's `layout.json`: it is damaged, and its operations fail."""

import json
import random
import re
import shutil
from functools import partial

import pytest
from faults.test_damage import Damage, copies_are_whole, damages_of, harm, summary
from faults.test_failures import Case, begin, faults_of
from faults.world import ASK, REPO, campaign, samples, tokens_of

from deltafin.tiers.catalog.layouts.surveyed import LAYOUT

pytestmark = [pytest.mark.linux, pytest.mark.timeout(3600)]

FOLDER = "w/folder"
SETUP = f"deltafin setup {REPO} --full --drive w/drive"
COMPLETE = f"deltafin complete {ASK} --model {REPO}"


@pytest.fixture
def world(generic_world):
    return generic_world


def empty(world):
    pass


def installed(world):
    world.ok(SETUP)
    return world.answer()


def with_a_folder(world):
    """The repo's layout has a copy on each drive, and the folder's has none."""
    shutil.copytree(world.checkpoint, world.root / "folder")
    world.ok(f"deltafin setup {FOLDER}")
    return (
        installed(world),
        {model: shown(world, model) for model in (REPO, FOLDER)},
        summary(world),
    )


def without_the_homes(world):
    installed(world), world.stop()
    next(world.home.models.rglob(LAYOUT)).unlink()


def without_any(world):
    installed(world), world.stop()
    for path in layouts(world):
        path.unlink()


def layouts(world):
    return sorted(world.root.rglob(LAYOUT))


def shown(world, model):
    """It reads the layout without a daemon, so nothing has mended that yet."""
    found = json.loads(world.insist(f"deltafin show {model} --json").output)
    return [found[key] for key in ("layers", "experts_per_token", "active_parameters")]


def damage(world, fault):
    answer, shapes, status = world.reset(with_a_folder)
    before, paths = set(map(read, layouts(world))), sorted(world.root.glob(fault.file))
    model = FOLDER if FOLDER in paths[0].with_name("model.json").read_text() else REPO
    for path in paths:
        harm(path, fault)

    assert shown(world, model) == shapes[model]
    assert world.answer(f"--model {model}") == answer
    world.insist("deltafin verify --repair")
    assert summary(world) == status
    assert list(map(read, layouts(world))) == [*before] * 4
    copies_are_whole(world, paths[0])
    assert world.fetched() == set()
    assert len(paths) > 1 or world.hub.requests == [] or all(map(is_hash, world.hub.requests))
    world.assert_tidy()
    return True


def read(path):
    return path.read_bytes()


def is_hash(request):
    """What `verify` asks to compare a shard."""
    return ".safetensors" in request.path


@samples(1)
def test_any_damage_to_a_layout_heals_and_is_never_believed(world, most, record_property):
    world.reset(with_a_folder)
    rng, text = random.Random(0), read(layouts(world)[0])
    files = [str(path.relative_to(world.root)) for path in layouts(world)]
    (copy,) = world.drive.rglob(LAYOUT)
    files.append(f"*/**/{copy.parent.parent.name}/**/{LAYOUT}")  # The repo's, with both copies.
    faults = [each for file in files for each in damages_of(file, rng)]
    # A flip in one of these numbers leaves valid JSON.
    places = (re.search(rb'"%s":' % key, text).end() for key in (b"top_k", b"version"))
    bits = [(8 * place + 1.5) / (8 * len(text)) for place in places]
    subtle = [Damage(file, "flip", bit) for file in files if "/models/" in file for bit in bits]
    chosen = (subtle + faults)[:most]
    record_property("faults", campaign(world, chosen, partial(damage, world)))


def has_its_layouts(world):
    world.ok("deltafin verify")
    assert len(found := list(map(read, layouts(world)))) == 3 and len(set(found)) == 1


def fail(world, case, right, fault):
    begin(world, case)
    if (result := world.run_with(fault, case.command)) is None:
        return False
    before = world.units()
    world.hub.requests.clear()
    result = world.insist(case.command, result=result)
    assert (tokens_of(result) if case.command == COMPLETE else world.answer()) == right
    case.check(world)
    assert not world.fetched() & before
    world.assert_tidy()
    return True


@pytest.mark.parametrize(
    ("start", "command"),
    [(empty, SETUP), (without_the_homes, COMPLETE), (without_any, COMPLETE)],
    ids=["setup", "restoring", "making again"],
)
@pytest.mark.stress
def test_a_layout_is_stored_whole_whichever_file_operation_fails(
    world, start, command, record_property
):
    case, rng = Case(start, command, has_its_layouts, only=LAYOUT), random.Random(0)
    right, faults = world.reset(installed), faults_of(world, case, rng)
    struck = campaign(world, faults, partial(fail, world, case, right))
    record_property("faults", struck)
    assert struck > len(faults) // 2
