"""Stands in for `launchctl` and `systemctl --user`, and really runs what their files say.

It knows only the calls that Deltafin makes, as their manuals describe them.
"""

import contextlib
import json
import os
import plistlib
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path


class StandIn:
    """One of the two programs in `folder`, which also holds its state."""

    def __init__(self, program: str, folder: Path):
        self.folder = folder
        folder.mkdir()
        python = shlex.join([sys.executable, "-IS", __file__, str(folder), program])
        (folder / program).write_text(f'#!/bin/sh\nexec {python} "$@"\n')
        (folder / program).chmod(0o755)

    def refuse(self, word: str, times: int = 10**6) -> None:
        """The next calls with this verb or argument fail."""
        _save(self.folder / "refusals", {word: times})

    def calls(self) -> list[str]:
        return (self.folder / "calls").read_text().splitlines()

    def jobs(self) -> list[str]:
        """The names of those that are loaded."""
        return sorted(path.stem for path in self.folder.glob("*.job"))

    def is_idle(self) -> bool:
        """Whether nothing runs, and nothing is about to be started again."""
        return not list(self.folder.glob("*.keeper"))

    def close(self) -> None:
        for keeper in self.folder.glob("*.keeper"):
            _halt(keeper)


def read_job(file: Path) -> dict:
    if file.suffix == ".plist":
        agent = plistlib.loads(file.read_bytes())
        return {
            "command": agent["ProgramArguments"],
            "environment": agent["EnvironmentVariables"],
            "restarts": agent["KeepAlive"] == {"SuccessfulExit": False},
        }
    lines = re.findall(r"^(\w+)=(.*)", file.read_text(), re.MULTILINE)
    values = [(key, shlex.split(v.replace("%%", "%"))) for key, v in lines if key != "Description"]
    program, *arguments = dict(values)["ExecStart"]
    return {
        "command": [program.removeprefix(":"), *arguments],
        "environment": dict(
            words[0].split("=", 1) for key, words in values if key == "Environment"
        ),
        "restarts": dict(values)["Restart"] == ["on-failure"],
    }


def _save(path: Path, value) -> None:
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(json.dumps(value))
    draft.replace(path)


def _load(path: Path) -> dict:
    with contextlib.suppress(FileNotFoundError):
        return json.loads(path.read_text())
    return {}


def _start(job: Path) -> int:
    keeper = job.with_suffix(".keeper")
    if not keeper.exists():
        command = [sys.executable, "-IS", __file__, str(job.parent), "keep", str(job)]
        streams = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        child = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True, **streams)
        return int(child.stdout.readline())
    return _load(keeper).get("child", 0)


def _keep(job: Path) -> None:
    keeper, definition = job.with_suffix(".keeper"), _load(job)
    child, is_halted, is_first = None, False, True

    def halt(*_):
        nonlocal is_halted
        is_halted = True
        if child:
            child.terminate()

    signal.signal(signal.SIGTERM, halt)
    while not is_halted:
        child = subprocess.Popen(
            definition["command"], env=definition["environment"], cwd="/", stdout=subprocess.DEVNULL
        )
        _save(keeper, {"pid": os.getpid(), "child": child.pid})
        if is_first:
            is_first = False
            print(child.pid, flush=True)
        if child.wait() == 0 or not definition["restarts"]:
            break
        time.sleep(0.3)
    keeper.unlink()


def _halt(keeper: Path) -> None:
    with contextlib.suppress(KeyError, ProcessLookupError):
        os.kill(_load(keeper)["pid"], signal.SIGTERM)


def _launchctl(folder: Path, verb: str, *arguments: str) -> None:
    if verb == "bootstrap":
        domain, file = arguments[0], Path(arguments[1])
        job = folder / f"{file.stem}.job"
        if job.exists():
            sys.exit("Bootstrap failed: 5: Input/output error")
        _save(job, read_job(file) | {"domain": domain})
        _start(job)
        return
    kind, user, *label = arguments[-1].split("/")
    if verb == "enable" or not label:
        return
    job = folder / f"{label[0]}.job"
    if _load(job).get("domain") != f"{kind}/{user}":
        sys.exit("Could not find service")
    if verb == "kickstart":
        print(f"service spawned with pid: {_start(job)}")
    elif verb == "bootout":
        _halt(job.with_suffix(".keeper"))
        job.unlink()
    else:
        assert verb == "print"


def _systemctl(folder: Path, scope: str, verb: str, *arguments: str) -> None:
    assert scope == "--user"
    if verb in ("daemon-reload", "reset-failed") or arguments == ("--property=Version",):
        return
    unit = Path(arguments[-1])
    job = folder / f"{unit.stem}.job"
    if verb == "enable":
        _save(job, read_job(unit))
    elif verb == "stop":
        _halt(job.with_suffix(".keeper"))
    elif not job.exists():
        sys.exit(f"Unit {unit.name} not found.")
    elif verb == "start":
        _start(job)
    elif verb == "show":
        print(_load(job.with_suffix(".keeper")).get("child", 0))
    else:
        assert verb == "disable"
        job.unlink()


def _main(folder: Path, program: str, *arguments: str) -> None:
    if program == "keep":
        return _keep(Path(arguments[0]))
    with (folder / "calls").open("a") as calls:
        print(*arguments, file=calls)
    for word, times in _load(folder / "refusals").items():
        if word in arguments and times:
            _save(folder / "refusals", {word: times - 1})
            sys.exit("Refused on purpose")
    return {"launchctl": _launchctl, "systemctl": _systemctl}[program](folder, *arguments)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), *sys.argv[2:])
