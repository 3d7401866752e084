"""Fails every file operation of storing a conversation's first image, and of deleting one."""

import json
import random
from functools import partial

import pytest
from faults.test_failures import CONVERSATIONS, Case, begin, faults_of
from faults.world import REPO, campaign, samples

from deltafin.client.conversations.history import History
from support.vision import image_file

pytestmark = [pytest.mark.linux, pytest.mark.timeout(3600)]

KEPT, ASIDE = (image_file((90, 90), seed) for seed in (1, 2))
SHOW = "deltafin chat More --name work --file w/kept.png --max-new 2"


def with_text(world):
    world.ok(f"deltafin setup {REPO} --full --images")
    (world.root / "kept.png").write_bytes(KEPT), (world.root / "aside.png").write_bytes(ASIDE)
    world.ok("deltafin chat Kept --name work --max-new 2")


def with_images(world):
    with_text(world)
    world.ok("deltafin chat Aside --file w/aside.png --max-new 2"), world.ok(SHOW)


def is_sound(world):
    """A question may have been stored twice, but never without its image."""
    _, (first, *rest) = History(world.home).read("work")
    assert (first.question, first.is_damaged) == ("Kept", False)
    assert [[file.data for file in turn.files] for turn in rest] == [[KEPT]] * len(rest)
    assert len(json.loads(world.ok("deltafin chats --json").output)["chats"]) == 1
    assert not any(ASIDE[100:132] in path.read_bytes() for path in world.home.states.iterdir())
    return len(rest)


def fail(world, case, fault):
    begin(world, case)
    if (result := world.run_with(fault, case.command)) is None:
        return False
    world.insist(case.command, result=result)
    assert is_sound(world) or "is not kept" in result.errors
    return True


@pytest.mark.parametrize(
    ("start", "command"),
    [(with_text, SHOW), (with_images, "deltafin forget")],
    ids=["add", "forget"],
)
@samples(2)
def test_images_are_stored_and_forgotten_whole_whichever_file_operation_fails(
    seeing_world, start, command, most, record_property
):
    case, rng = Case(start, command, is_sound, only=CONVERSATIONS), random.Random(0)
    faults = faults_of(seeing_world, case, rng)
    faults = rng.sample(faults, most or len(faults))
    struck = campaign(seeing_world, faults, partial(fail, seeing_world, case))
    record_property("faults", struck)
    assert struck > len(faults) // 2
