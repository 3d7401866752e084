"""The daemon's store and jobs in this process, which saves a test the daemon's start."""

import mmap
import queue
from collections import Counter
from pathlib import Path

from deltafin.daemon.jobs import context
from deltafin.daemon.jobs.context import JobContext
from deltafin.daemon.jobs.runner import JobRunner
from deltafin.daemon.models.opener import Opener
from deltafin.daemon.protocol import Done, Open, Refused, SetupPlan
from deltafin.daemon.protocol.jobs import ChangeDrives, Import
from deltafin.tiers.installed.recognition import recognise
from deltafin.tiers.names.origin import Origin
from deltafin.tiers.sources.repo import RepoSource

REPO = "test/k3"


class Store:
    def __init__(self, home, hub, checkpoint: Path, repo: str = REPO):
        home.prepare()
        self.home, self.checkpoint = home, checkpoint
        self.request = Open(repo, hub.url)
        self.restart()

    def restart(self) -> None:
        self.opener, self.plan, self.warnings = Opener(self.home), None, []

    def open(self, purpose="use"):
        return self.opener.open(self.request, lambda done, total: None, purpose)

    def run(self, kind, *arguments, **options) -> Done:
        return self.do(kind(self.request, *arguments, **options))

    def drives(self, action: str, path="") -> Done:
        return self.do(ChangeDrives(action, str(path)))

    def import_(self, path, model=None, convert=False) -> Done:
        found = recognise(str(path), model)
        target = Open(Origin(found.repo or str(path)).name, self.request.endpoint)
        how = found.kind, found.revision, found.is_guess, convert
        return self.do(Import(target, str(found.folder), *how))

    def do(self, request) -> Done:
        told = queue.SimpleQueue()
        job = JobContext(self.home, self.opener, self.request.hub, told.put, lambda model: None)
        JobRunner().start(job, request)
        while not isinstance(reply := told.get(timeout=120), Done):
            if isinstance(reply, Refused):
                raise reply.error()
            self.plan = reply if isinstance(reply, SetupPlan) else self.plan
        return reply

    def read(self, units=None, model=None) -> Counter:
        """The tiers that the units came from, once their bytes are seen to be right."""
        model, tiers = model or self.open(), Counter()
        catalog, slot = model.catalog, memoryview(mmap.mmap(-1, model.slot_size))
        files = [(self.checkpoint / file).read_bytes() for file in catalog.files]
        for unit in range(len(catalog)) if units is None else units:
            slot[:] = bytes(len(slot))
            loaded = model.source.load(unit, slot, self.request.hub)
            for start, (file, at, size) in zip(
                loaded.starts, catalog.extents_of(unit), strict=True
            ):
                assert start % 8 == 0
                assert slot[start : start + size] == files[file][at : at + size]
            tiers[loaded.tier.value] += 1
            self.warnings += filter(None, [loaded.warning])
        return tiers


def unit_files(folder: Path) -> dict[str, Path]:
    return {path.stem: path for path in folder.rglob("[!.]*.unit")}


def contents(folder: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def fail_after(monkeypatch, method, hub, count):
    """An outage of `count` answers begins when `RepoSource` stores its first unit by `method`."""
    real = getattr(RepoSource, method)

    def then_fail(*arguments):
        monkeypatch.setattr(RepoSource, method, real)
        hub.fail_next("500", count)
        return real(*arguments)

    monkeypatch.setattr(RepoSource, method, then_fail)
    monkeypatch.setattr(context, "OUTAGE_PAUSE_S", 0.01)
