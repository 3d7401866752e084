"""Every step, every failure: each file operation of a command meets ENOSPC, EIO and a kill."""

import json
import random
import re
import shutil
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
from faults.world import (
    ASK,
    BROKEN,
    FULL,
    KILL,
    LIST,
    OFF,
    REPO,
    campaign,
    kind_of,
    samples,
    tokens_of,
)

from support.store import unit_files

pytestmark = [pytest.mark.linux, pytest.mark.timeout(3600)]

TAKING_ROOM = ("create", "write", "sync", "rename", "mkdir")
CHANGING = ("create", "write", "rename", "mkdir", "unlink", "rmdir", "truncate")
# These come again for each unit, or are polled.
REPEATING = ("*.unit", "L[0-9]*", "/ends", "checksums", "drive.json", ".safetensors", ".log")
REPEATING += ("run/daemon", "run/clients", "*.state", "*.rows", "/layers", "/#*")
POLLED = re.compile(r"(open|read|list) home/run/servers")
CHAT = f"deltafin chat {ASK} --system Hi"
LONG = f"deltafin complete {'x7' * 70} --max-new 1 --logprobs 3 --json --backend mlx"
SAMPLES = 2
PAGES, PAGE_SAMPLES = re.compile(r"(read|write) .*\.sqlite"), 8
CONVERSATIONS = "conversations|last-chat|answers"
QUICK = 5
"""Faults for each command in `make test-slow`."""


def empty(world):
    shutil.copytree(world.checkpoint, world.root / "files")


def installed(world):
    world.ok(f"deltafin setup {REPO} --full")
    return world.answer()


def plain(world):
    world.home.prepare()
    world.home.config.write_text('pack = "off"\n')
    installed(world)
    world.home.config.unlink()


def on_two_drives(world):
    world.ok(f"deltafin setup {REPO} --full --drive w/drive")
    world.thin_out()


def out_of_balance(world):
    on_two_drives(world)
    world.stop()
    (theirs,) = world.drive.glob("*/*/L1")
    shutil.copytree(theirs, world.home.drive / theirs.parent.name / "L1", dirs_exist_ok=True)
    shutil.rmtree(theirs)


def talked_to(world):
    on_two_drives(world)
    world.ok("deltafin chat 'A secret' --max-new 2")


def with_an_answer(world):
    installed(world)
    answer = tokens_of(world.ok(CHAT))
    world.ok("deltafin forget")
    return answer


def with_conversations(world):
    """A named one, an unnamed one, and the first release's, which has yet to be taken over."""
    installed(world)
    world.ok("deltafin chat Kept --name work --max-new 2")
    world.ok("deltafin chat Aside --max-new 2")
    messages = exported(world)
    said = [{"role": "user", "content": "Released"}, {"role": "assistant", "content": "Yes"}]
    record = {"version": 1, "model": REPO, "messages": said}
    (world.home.states / "last-chat.json").write_text(json.dumps(record))
    return messages


def exported(world):
    return json.loads(world.ok("deltafin chats export work --json").output)["messages"]


def with_little_memory(world):
    """Its prompts are longer than a chunk of this back end, and wait in files."""
    installed(world)
    world.home.config.write_text('memory = "200KB"\nprompt_memory = "off"\n')
    world.stop()
    result = world.ok(LONG)
    assert "wait in a file" in result.errors
    world.ok("deltafin forget")
    return tokens_of(result)


def with_a_checkpoint(world):
    answer = with_little_memory(world)
    world.arm(KILL, "unlink home/states.noindex/*.prompt/*.rows", 1)
    assert world.run(LONG).code < 0
    world.control.mode = OFF
    return answer


def with_requests(world):
    installed(world)
    lines = [{"id": n, "prompt": f"Line {n}", "max_new": 3} for n in range(3)]
    (world.root / "in.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    world.ok("deltafin batch w/in.jsonl w/right.jsonl")


def is_whole(world):
    (model,) = json.loads(world.ok("deltafin status --json").output)["models"]
    assert (model["bytes_missing"], model["problem"]) == (0, None)


def is_full(world):
    is_whole(world)
    assert json.loads(world.ok("deltafin status --json").output)["models"][0]["mode"] == "full"


def is_packed(world):
    assert "nothing to pack" in world.ok(f"deltafin setup {REPO} --pack --dry-run").output


def is_spread(world):
    assert all(unit_files(next(root.glob("*/L1"))) for root in world.root.glob("*/*re.noindex"))
    assert unit_files(next(world.drive.glob("*/*/L1")))


def is_emptied(world):
    assert not unit_files(world.drive)
    assert len(json.loads(world.ok("deltafin drives list --json").output)["drives"]) == 1


def is_forgotten(world):
    assert len(json.loads(world.ok("deltafin drives list --json").output)["drives"]) == 1
    world.ok("deltafin drives add w/drive")


def is_gone(world):
    found = json.loads(world.ok("deltafin status --json").output)
    assert (found["models"], found["strays"], world.units()) == ([], [], set())
    assert not list(world.home.states.glob("*"))


def has_results(world):
    def answers(name):
        results = map(json.loads, (world.root / name).read_text().splitlines())
        return sorted((result["id"], result["output_ids"]) for result in results)

    assert answers("out.jsonl") == answers("right.jsonl")


def continues(world):
    """Whatever was saved of it is either reused or computed again."""
    assert tokens_of(world.ok(CHAT)) == world.made_by(with_an_answer)
    assert "error" not in world.ok("deltafin chat --continue --max-new 1").errors


def has_conversations(titles, world):
    found = json.loads(world.ok("deltafin chats --json").output)["chats"]
    assert sorted(each["title"] for each in found) == titles
    assert exported(world)[:2] == world.made_by(with_conversations)


def reads_the_prompt(start, world):
    assert tokens_of(world.ok(LONG)) == world.made_by(start)
    world.home.config.unlink()
    world.ok("deltafin forget")
    assert not list(world.home.states.glob("*"))


class Case(NamedTuple):
    start: Callable
    command: str
    check: Callable
    done: str = "(?!)"
    """An error by which a second run says that the first had finished."""
    with_daemon: bool = True
    """Whether one runs already. If not, its start meets the faults too."""
    only: str = ""
    """The files that meet faults, where another case has the rest."""
    before: str = ""
    """A command that leaves a process running, which no saved start can hold."""


REMOVE = f"deltafin remove {REPO} --yes"
CASES = {
    "setup": Case(
        empty, f"deltafin setup {REPO} --full --drive w/drive", is_full, with_daemon=False
    ),
    "packing": Case(plain, f"deltafin setup {REPO} --pack", is_packed),
    "import": Case(empty, f"deltafin import w/files --model {REPO}", is_whole),
    "remove": Case(talked_to, REMOVE, is_gone, "is not installed"),
    "remove alone": Case(talked_to, REMOVE, is_gone, "is not installed", with_daemon=False),
    "drives add": Case(installed, "deltafin drives add w/drive", is_spread),
    "drives remove": Case(
        on_two_drives, "deltafin drives remove w/drive", is_emptied, "is not one"
    ),
    "drives forget": Case(
        on_two_drives, "deltafin drives remove --forget w/drive", is_forgotten, "is not one"
    ),
    "drives rebalance": Case(out_of_balance, "deltafin drives rebalance", is_spread),
    "batch": Case(with_requests, "deltafin batch w/in.jsonl w/out.jsonl", has_results),
    "saving state": Case(with_an_answer, CHAT, continues),
    "adding a turn": Case(
        with_conversations,
        "deltafin chat More --name work --max-new 2",
        partial(has_conversations, ["Aside", "Kept", "Released"]),
        only=CONVERSATIONS,
    ),
    "forget": Case(with_conversations, "deltafin forget", partial(has_conversations, ["Kept"])),
    "long prompt": Case(with_little_memory, LONG, partial(reads_the_prompt, with_little_memory)),
    "resumed prompt": Case(with_a_checkpoint, LONG, partial(reads_the_prompt, with_a_checkpoint)),
}


def begin(world, case):
    world.reset(case.start)
    if case.with_daemon:
        world.ok("deltafind start --detach")
    if case.before:
        world.ok(case.before)


def faults_of(world, case, rng):
    """Each as a mode, a pattern of operation and path, and which of its matches is to fail."""
    begin(world, case)
    world.arm(LIST)
    world.ok(case.command)
    world.control.mode = OFF
    faults = []
    for pattern, count in Counter(map(kind_of, world.listing.read_text().splitlines())).items():
        operation, numbers = pattern.split()[0], range(1, count + 1)
        if not re.search(case.only, pattern):
            continue
        is_repeating = any(part in pattern for part in REPEATING) or POLLED.match(pattern)
        most = SAMPLES if is_repeating else count
        most = PAGE_SAMPLES if PAGES.match(pattern) else most
        if count > most:
            numbers = [1, *rng.sample(numbers[1:], most - 1)]
        # A kill before a read leaves what one before the next change does.
        modes = [BROKEN, *[FULL] * (operation in TAKING_ROOM), *[KILL] * (operation in CHANGING)]
        faults += [(mode, pattern, nth) for mode in modes for nth in numbers]
    return sorted(faults)


def inflict(world, case, right, sound, fault):
    """`sound` has the digests of the outcomes that have passed, which most faults share."""
    begin(world, case)
    before = world.units()
    if (result := world.run_with(fault, case.command)) is None:
        return False
    # A unit whose read fails is not known to be intact.
    is_in_doubt = fault[0] == BROKEN and "*.unit" in fault[1]
    assert len(world.fetched() & before) <= is_in_doubt
    if case.check is not is_whole:
        before = world.units()
        world.hub.requests.clear()
    # A full drive gets no units, which is no failure, and the warning says to free some space.
    if case.command == LONG and result.code == 0:
        assert tokens_of(result) == world.made_by(case.start)
    is_passed_over = result.code == 0 and "is full: free some space" in result.errors
    world.insist(case.command, case.done, None if is_passed_over else result)
    world.stop()
    if (digest := world.digest()) not in sound:
        case.check(world)
        if case.check is is_gone:
            world.ok("deltafind start --detach")
        else:
            assert world.answer("") == right
            world.ok("deltafin verify")
        world.assert_tidy()
    assert not world.fetched() & (before if case.check is not is_whole else world.fetched())
    sound.add(digest)
    return True


@pytest.mark.parametrize("name", CASES)
@samples(QUICK)
def test_a_command_heals_or_its_remedy_does_whichever_file_operation_fails(
    world, name, most, record_property
):
    case, rng, right = CASES[name], random.Random(name), world.reset(installed)
    faults = faults_of(world, case, rng)
    faults = rng.sample(faults, most or len(faults))
    struck = campaign(world, faults, partial(inflict, world, case, right, set()))
    record_property("faults", struck)
    assert struck > len(faults) // 2
