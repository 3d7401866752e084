"""`deltafin drives`."""

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Literal

from deltafin.cli.shell.arguments import announced_settings
from deltafin.cli.shell.output import print_json, say, warn
from deltafin.cli.shell.progress import Terminal
from deltafin.client.control.jobs import run_job
from deltafin.daemon.protocol.jobs import ChangeDrives
from deltafin.tiers.census import survey
from deltafin.tiers.drives.volumes import glance
from deltafin.tiers.errors import InputError, SlotHeld
from deltafin.tiers.sizes import format_size


def absolute(path: str) -> str:
    """For the daemon, whose working folder is another."""
    if not path or path != path.encode(errors="replace").decode():
        raise InputError(f"The path {path!r} is empty or not valid UTF-8: name another folder.")
    try:
        plain = Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100
        with contextlib.suppress(SlotHeld):  # A drive that hangs must still be nameable.
            return str(glance(plain).call(Path(path).expanduser().resolve))
        return str(plain)
    except (OSError, RuntimeError) as error:
        raise InputError(f"The path {path} cannot be used ({error}).") from error


def change(action: Literal["add", "remove", "forget", "rebalance"], path: str | None) -> None:
    request = ChangeDrives(action, "" if path is None else absolute(path))
    with Terminal() as terminal:
        done = run_job(announced_settings(), request, terminal)
    for line in done.lines:
        say(line)
    show(as_json=False)


def show(as_json: bool) -> None:
    found = survey(announced_settings().home)
    held = [
        sum(holding.bytes_on_drives.get(drive.path, 0) for holding in found.holdings)
        for drive in found.drives
    ]
    rows = list(zip(found.drives, held, strict=True))
    if as_json:
        print_json({"drives": [dataclasses.asdict(d) | {"bytes": size} for d, size in rows]})
        return
    for drive, size in rows:
        speed = f"{format_size(drive.speed)}/s" if drive.speed else "not measured"
        use = f", holds {format_size(size)}, {format_size(drive.free)} free" * bool(
            drive.free or size
        )
        print(f"{drive.path}{' (home)' * drive.is_home}: {drive.state}, {speed}{use}")
    problems = [*(d.problem for d in found.drives), *(stray.problem for stray in found.strays)]
    for problem in filter(None, problems):
        warn(problem)
