"""Every file, every damage: each kind in a home and on a drive is lost, emptied, cut, flipped."""

import json
import os
import random
import shutil
from typing import NamedTuple

import pytest
from faults.world import ASK, OTHER, REPO, campaign, kind_of, tokens_of

from deltafin.tiers.installed.registry import CONFIG

pytestmark = [pytest.mark.linux, pytest.mark.timeout(3600)]

FLIPS = 3
QUICK = 12
PARTS = 4
"""So that the test processes share the work."""
CHAT = f"deltafin chat {ASK} --system Hi --model {REPO} --spine original"


class Damage(NamedTuple):
    file: str
    how: str
    bit: float = 0.0
    """Which to flip, as a share of the file."""


def lived_in(world):
    """A full install on two drives, an import, and a folder, with all that can lie beside them."""
    for name in ("files", "folder"):
        shutil.copytree(world.checkpoint, world.root / name)
    world.home.prepare()
    world.home.config.write_text('memory = "200MB"\n')
    for line in (
        "deltafin drives add w/drive",
        f"deltafin import w/files --model {OTHER}",
        f"deltafin verify {OTHER}",
        "deltafin setup w/folder --pack",
        f"deltafin setup {REPO} --full --spine int8",
        "deltafin warm --idle off",
        f"deltafind allow {'ab' * 32}",
        "deltafind keys",
    ):
        world.ok(line)
    world.thin_out()
    answers = {flags: world.answer(flags) for flags in ("", f"--model {OTHER}", "--model w/folder")}
    return answers | {CHAT: tokens_of(world.ok(f"{CHAT} --trace")), "status": summary(world)}


def summary(world):
    found = json.loads(world.insist("deltafin status --json").output)
    keys = "source", "mode", "cap", "int8", "bytes_missing", "bytes_in_place", "problem"
    models = [[model[key] for key in keys] for model in found["models"]]
    return models, [(drive["path"], drive["state"]) for drive in found["drives"]], found["strays"]


def damages(world, rng):
    world.reset(lived_in)
    kinds = {}
    for path in sorted(world.root.glob("[hd]*/**/*")):
        if path.is_file():
            kinds.setdefault(kind_of(str(path.relative_to(world.root))), []).append(path)
    found = []
    for paths in kinds.values():
        file = str(rng.choice(paths).relative_to(world.root))
        is_empty = not (world.root / file).stat().st_size
        found += [Damage(file, "delete")] if is_empty else damages_of(file, rng)
    return found


def damages_of(file, rng):
    found = [Damage(file, "delete"), Damage(file, "empty"), Damage(file, "cut", rng.random())]
    return found + [Damage(file, "flip", rng.random()) for _ in range(FLIPS)]


def harm(path, damage):
    data = bytearray(path.read_bytes())
    if damage.how == "delete":
        path.unlink()
        return
    if damage.how == "flip":
        byte, bit = divmod(int(damage.bit * 8 * len(data)), 8)
        data[byte] ^= 1 << bit
    else:
        del data[int(damage.bit * len(data)) :]
    before = path.stat()
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def copies_are_whole(world, path):
    """Each drive has what the home has, so the next damage would be survived too."""
    for copy in world.root.glob("*/*.noindex/*/records"):
        folder = world.home.models / copy.parent.name
        for name in ("model.json", "catalog.npz", CONFIG, "tokenizer.json", path.name):
            if name != "install.json" and (copy / name).exists() | (name != path.name):
                assert (copy / name).read_bytes() == (folder / name).read_bytes()


def inflict(world, damage):
    right = world.reset(lived_in)
    path = world.root / damage.file
    harm(path, damage)
    models, _, _ = summary(world)
    assert [model[0] for model in models] == [model[0] for model in right["status"][0]]
    ids = {path.parent.name: json.loads(path.read_text())["name"] for path in manifests(world)}
    touched = [name for id, name in ids.items() if id in damage.file and name != REPO]
    for name in touched:
        flags = f"--model {OTHER if name == OTHER else 'w/folder'}"
        assert world.answer(flags) == right[flags]
    if not touched:
        assert world.answer("") == right[""]
        if "conversations" in damage.file:
            world.insist("deltafin chat --continue --max-new 1", "no conversation to continue")
        assert tokens_of(world.insist(CHAT)) == right[CHAT]
    if "/keys/" in damage.file:
        world.insist("deltafind keys")
    world.insist("deltafin verify --repair")
    assert summary(world) == right["status"]
    copies_are_whole(world, path)
    assert world.fetched() <= {path.stem}
    assert [each.path for each in world.hub.requests if ".safetensors" not in each.path] == []
    world.assert_tidy()
    return True


def manifests(world):
    return (world.folder / "state-lived_in/home/models").glob("*/model.json")


@pytest.mark.parametrize(
    "part",
    [
        pytest.param(None, marks=pytest.mark.slow),
        *(pytest.param(part, marks=pytest.mark.stress) for part in range(PARTS)),
    ],
)
def test_any_damage_to_any_file_heals_or_its_remedy_does(world, part, record_property):
    rng = random.Random(0)
    every = damages(world, rng)
    assert len(every) > 500
    chosen = rng.sample(every, QUICK) if part is None else every[part::PARTS]
    record_property("faults", campaign(world, chosen, lambda damage: inflict(world, damage)))
