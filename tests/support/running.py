"""Runs models and commands for tests, and watches what they do."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from deltafin.client import Observer, load
from deltafin.tiers.catalog.packing import Packing
from deltafin.tiers.catalog.payload import slot_size
from deltafin.tiers.folders.folder import Folder
from deltafin.tiers.installed.registry import describe
from support.internals import engine_of, forward

BIN = Path(sys.executable).parent


@dataclass
class Trace:
    ids: list[int]
    logits: np.ndarray
    """[steps, vocabulary]"""
    routes: np.ndarray
    """[layers with experts, positions, top_k], sorted by id"""


def trace(model, prompt_ids, max_new, chunk=None) -> Trace:
    """Greedy decoding pass by pass, with what a reply does not show."""
    engine = engine_of(model)
    cache, routes = engine.network.make_cache(), defaultdict(list)

    def feed(ids):
        return forward(engine, ids, cache, on_routes=lambda n, chosen: routes[n].append(chosen))

    step = chunk or len(prompt_ids)
    logits = [[feed(prompt_ids[i : i + step]) for i in range(0, len(prompt_ids), step)][-1]]
    ids = [int(logits[0].argmax())]
    while len(ids) < max_new and ids[-1] not in engine.stop_ids:
        logits.append(feed(ids[-1:]))
        ids.append(int(logits[-1].argmax()))
    engine.rest()
    by_layer = [np.concatenate(routes[layer]) for layer in sorted(routes)]
    return Trace(ids, np.array(logits), np.sort(by_layer, axis=-1))


class Notes(Observer):
    def __init__(self):
        self.informed, self.warned, self.steps = [], [], []

    def inform(self, text):
        self.informed.append(text)

    def said(self, topic):
        return next(text for text in self.informed if text.startswith(topic)).partition(": ")[2]

    def warn(self, text):
        self.warned.append(text)

    def progress(self, label, done, total):
        self.steps.append((label, done, total))


def assert_back_ends_give(folder, prompt, ids, logits, **tolerance):
    for backend in ("native", "mlx"):
        notes = Notes()
        with load(folder, backend=backend, observer=notes) as model:
            got = trace(model, prompt, len(ids))
        assert got.ids == ids
        np.testing.assert_allclose(got.logits, logits, **tolerance)
        assert notes.said("Back end").startswith(backend)
        assert notes.warned == []


def catalog_of(folder):
    return describe(Folder(Path(folder)), lambda done, total: None).catalog


def stored_sizes(catalog):
    """Each unit's bytes on a drive, where all pack that may."""
    return Packing(catalog).sizes_if(True)


def slots(folder, count) -> int:
    """The bytes of a cache that holds `count` of this checkpoint's units."""
    return count * slot_size(catalog_of(folder))


def command(name, *args) -> list[str]:
    return [str(BIN / name), *map(str, args)]


def run(name, *args, **options) -> subprocess.CompletedProcess:
    options = {"capture_output": True, "text": True, "timeout": 120, "input": ""} | options
    return subprocess.run(command(name, *args), **options)


def run_json(name, *args, **options) -> dict:
    result = run(name, *args, "--json", **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@contextlib.contextmanager
def started(arguments, **options):
    """A child that does not outlive the block."""
    with subprocess.Popen(arguments, **options) as child:
        try:
            yield child
        finally:
            child.kill()


def wait_until(condition, timeout=30.0):
    """The condition's first true value. The limit guards against a hang; it times nothing."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.02)
    return value


def flip_bit(path: Path, offset: int) -> None:
    """As a failing drive would: the file's size and time stay as they were."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
