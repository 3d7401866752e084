"""A home, its drives and a hub, and a user who runs commands there and does what errors say."""

import contextlib
import ctypes
import json
import mmap
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
from faults.zygote import Forked
from msgspec.structs import replace

from deltafin.client.control.launch import stop_daemon
from deltafin.client.control.server_launch import stop_server
from deltafin.client.conversations.history import History
from deltafin.daemon.jobs.spot_check import SAMPLE
from deltafin.tiers.catalog.units import Kind
from deltafin.tiers.home import Home
from support.checkpoints import make_granite
from support.hub import LocalHub
from support.running import catalog_of, started
from support.store import unit_files

REPO, OTHER = "test/tiny", "test/other"
OFF, LIST, FULL, BROKEN, KILL = range(5)
HANG_S = 90
TINY = partial(make_granite, shards=2, num_hidden_layers=2)
ASK = "Once --max-new 4 --logprobs 3 --json"

# What a user does about these is to wait for the cause to pass, and to run the command again.
_AGAIN = re.compile(
    r"try again|(the|same) command (again|goes on)|free (some space|\d)|mend that|has room|"
    r"check (its|the file and its) (cable|drive)|DELTAFIN_HOME"
)
_MOVE = re.compile(r"(/\S+?)[: ].*(move it away|correct or remove it|delete it)|in (/\S+\.toml)")
_UNSTEADY = ("deltafind.log", "spare", "segments", "heat.npz")
_MEASURED = re.compile(rb'"(rate|inode|checksum|nonce|\w+_s)": [^,}\n]+|"stats": \{.*?\}\}')
_ID = re.compile(rb'"id": "\w{16}"')
_VARYING = (
    (r"\.\d+-[0-9a-f]{8}\.partial", ".*.partial"),
    (r" \(deleted\)", "*"),
    (r"/[^/]+\.prompt\b", "/*.prompt"),
    (r"/[0-9a-f]{16}\.rows", "/*.rows"),
    (r"/#\d+", "/#*"),
    (r"/(clients|answers)/.+", r"/\1/*"),
    (r"/servers/\d+-[0-9a-f]{8}", "/servers/*"),
    (r"/L\d+\b(?!-)", "/L[0-9]*"),
    (r"/[^/]+\.(unit|bad|state)\b", r"/*.\1"),
)


class Control(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("mode", "nth", "seen", "has_struck")),
        ("pattern", ctypes.c_char * 1024),
    )


class Result(NamedTuple):
    code: int
    output: str
    errors: str


def kind_of(path: str) -> str:
    """A glob for all the files that differ from this one only by their unit or a random part."""
    for pattern, glob in _VARYING:
        path = re.sub(pattern, glob, path)
    return path


class World:
    def __init__(self, folder: Path, hub: LocalHub, make_checkpoint=TINY):
        self.folder, self.root, self.hub = folder, folder / "w", hub
        self.home, self.drive = Home(self.root / "home"), self.root / "drive"
        self.checkpoint = make_checkpoint(folder / "tiny")
        self.catalog = catalog_of(self.checkpoint)
        for number, repo in enumerate((REPO, OTHER)):
            hub.publish(repo, self.checkpoint, str(number) * 40)
        self.listing, self.said = folder / "listing", []
        (folder / "control").write_bytes(bytes(ctypes.sizeof(Control)))
        with (folder / "control").open("r+b") as file:
            self.control = Control.from_buffer(mmap.mmap(file.fileno(), 0))
        self._states = {}

    @contextlib.contextmanager
    def running(self):
        here, shim = Path(__file__).parent, self.folder / "shim.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, here / "shim.c", "-ldl"], check=True)
        variables = {
            "LD_PRELOAD": shim,
            "FAULT_ROOT": f"{self.root}/",
            "FAULT_CONTROL": self.folder / "control",
            "FAULT_LIST": self.listing,
            "DELTAFIN_HOME": self.home.root,
            "HF_ENDPOINT": self.hub.url,
            "HF_TOKEN": "",
            "OPENBLAS_NUM_THREADS": "1",
            "COLUMNS": "160",
        }
        self._address = self.folder / "zygote"
        command = [sys.executable, "-P", here / "zygote.py", self._address]
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "cwd": self.folder}
        with started(command, env=os.environ | variables, **options) as zygote:
            assert zygote.stdout.readline()
            try:
                yield self
            finally:
                self.stop()

    def stop(self):
        self.control.mode = OFF
        stop_server(self.home)
        stop_daemon(self.home)

    def reset(self, make):
        """Brings back what `make` leaves of an empty world, which it does only once."""
        self.stop()
        shutil.rmtree(self.root, ignore_errors=True)
        saved = self.folder / f"state-{make.__name__}"
        if make not in self._states:
            self.drive.mkdir(parents=True)
            self._states[make] = make(self)
            self.stop()
            self.home.log.unlink(missing_ok=True)
            shutil.copytree(self.root, saved)
        else:
            shutil.copytree(saved, self.root)
        self.hub.requests.clear()
        self.said.clear()
        return self.made_by(make)

    def made_by(self, make):
        return self._states[make]

    def arm(self, mode, pattern="", nth=0):
        self.listing.write_bytes(b"")
        control = self.control
        control.pattern, control.nth, control.seen, control.has_struck = pattern.encode(), nth, 0, 0
        control.mode = mode

    def run_with(self, fault, line: str) -> Result | None:
        """None if the command never came to the operation that was to fail."""
        self.arm(*fault)
        result = self.run(line)
        self.control.mode = OFF
        return result if self.control.has_struck else None

    def run(self, line: str) -> Result:
        """No command may hang, or show a traceback."""
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
            child = Forked(self._address, shlex.split(line), output.fileno(), errors.fileno())
            try:
                child.wait(HANG_S)
            finally:
                child.kill()
                output.seek(0), errors.seek(0)
                result = Result(child.returncode, output.read(), errors.read())
                self.said.append(f"$ {line} -> {result.code}\n{result.errors[-1500:]}")
        assert "Traceback" not in result.errors
        return result

    def ok(self, line: str) -> Result:
        result = self.run(line)
        assert result.code == 0, result.output[-500:]
        return result

    def insist(self, line: str, done: str = "(?!)", result: Result | None = None) -> Result:
        """Runs it, or goes on from its `result`, doing as each error says until it succeeds.

        An error that matches `done` says that there is nothing left to do.
        """
        for _ in range(3):
            result = result or self.run(line)
            if result.code == 0 or re.search(done, result.errors):
                return result
            if result.code > 0:  # A killed command says nothing, and is run again.
                self.follow(result.errors.rpartition("error: ")[2])
            result = None
        raise AssertionError("The remedy does not help.")

    def answer(self, flags: str = f"--model {REPO}") -> dict:
        return tokens_of(self.insist(f"deltafin complete {ASK} {flags}"))

    def units(self) -> set[str]:
        """The keys of those that have a file on any drive."""
        folders = (each for each in self.root.glob("*/*.noindex/*") if "-" not in each.name)
        return {key for folder in folders for key in unit_files(folder)}

    def fetched(self) -> set[str]:
        """The keys of the units that the hub was asked for. Samples and headers are smaller."""
        catalog, keys = self.catalog, set()
        for request in (each for each in self.hub.requests if each.range):
            first, last = map(int, request.range.removeprefix("bytes=").split("-"))
            for unit in range(len(catalog)):
                file, offset, length = max(catalog.extents_of(unit), key=lambda e: e.length)
                is_within = first <= offset and offset + length <= last + 1
                if (
                    is_within
                    and last - first >= SAMPLE
                    and request.path.endswith(catalog.files[file])
                ):
                    keys.add(catalog.key(unit))
        return keys

    def thin_out(self):
        """Leaves each expert on one drive, as where there is no room for replicas."""
        self.stop()
        home, drive = unit_files(self.home.drive), unit_files(self.drive)
        experts = map(self.catalog.key, self.catalog.of_kind(Kind.EXPERT).tolist())
        for number, key in enumerate(experts):
            (home, drive)[number % 2][key].unlink()

    def assert_tidy(self):
        """After a daemon has started and ended."""
        self.stop()
        assert list(self.root.rglob("*.partial")) == []

    def assert_clean_log(self):
        log = self.home.log.read_text(errors="replace") if self.home.log.exists() else ""
        assert "Traceback" not in log, log[-3000:]

    def digest(self) -> int:
        """Equal for worlds that differ only in times, speeds and the drives' random ids."""
        ids, parts = {}, []
        for path in sorted(self.root.rglob("*")):
            data = path.read_bytes() if path.is_file() and path.name not in _UNSTEADY else b""
            if path.suffix in (".json", ".jsonl"):
                data = _MEASURED.sub(b"", data)
                data = _ID.sub(lambda found: b"%d" % ids.setdefault(found[0], len(ids)), data)
            elif path == self.home.conversations and not list(path.parent.glob("*-journal")):
                data = _conversations(self.home)
            is_random = ".partial" in str(path) or path.parent == self.home.answers
            parts.append((kind_of(str(path)) if is_random else path, data))
        return hash(tuple(parts))

    def follow(self, error: str) -> None:
        commands = re.findall(r"`(deltafin verify[^`]*|deltafind stop)`", error)
        if moved := _MOVE.search(error):
            Path(moved[1] or moved[3]).rename(self.folder / "moved")
        elif commands and "free some space" not in error:
            self.ok(commands[0])
        else:
            assert _AGAIN.search(error), "The error has no remedy."


def _conversations(home: Home) -> str:
    """Without their ids and times."""
    history = History(home)
    return repr(
        [
            (each.given_name, each.terms, [replace(turn, asked_at=0, seconds=0) for turn in turns])
            for each, turns in (history.read(found.id) for found in history.all())
        ]
    )


def tokens_of(result: Result) -> dict:
    """With their log-probabilities, which show any change of a weight or a setting."""
    reply = json.loads(result.output)
    return {key: reply[key] for key in ("prompt_ids", "output_ids", "logprobs")}


def samples(count: int):
    """Gives a test `most`: that many faults in `make test-slow`, and None in `make stress`."""
    marks = {count: pytest.mark.slow, None: pytest.mark.stress}
    return pytest.mark.parametrize("most", [pytest.param(n, marks=m) for n, m in marks.items()])


def campaign(world: World, faults, inflict) -> int:
    """Tries all of them, and then reports each that went wrong. Gives how many struck."""
    struck, failures = 0, []
    for fault in faults:
        try:
            struck += inflict(fault)
            world.assert_clean_log()
        except Exception as error:
            said = "\n".join(world.said[-4:])
            failures.append(f"=== {fault}: {type(error).__name__}: {error!s:.3000}\n{said}")
    assert not failures, f"{len(failures)} of {len(faults)}:\n" + "\n".join(failures)
    return struck
