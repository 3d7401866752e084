"""Runs each check in a process of its own, so that a crash or a hang is only a finding."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from deltafin.client.control.launch import stop_daemon
from deltafin.client.diagnostics.finding import NETWORK, REPORT_IT, Finding, without_secrets
from deltafin.daemon.settings import hub_token
from deltafin.tiers.errors import DaemonError
from deltafin.tiers.home import Home

CHECKER = (sys.executable, "-P", "-m", "deltafin.client.diagnostics.checks")
FINDINGS = "findings.json"
_OTHER_BACKEND = f"See whether DELTAFIN_BACKEND=native or =mlx works. {REPORT_IT}"
_DRIVE = "Check the drive and its cable; on a Mac, allow the terminal to use it."


@dataclass(frozen=True)
class Check:
    name: str
    limit_s: float
    remedy: str
    """For a crash or a hang."""


# CUDA compiles its kernels for a minute or two on first use.
CHECKS = (
    Check("settings", 30, _DRIVE),
    Check("backend", 240, _OTHER_BACKEND),
    Check("gpu", 240, _OTHER_BACKEND),
    Check("direct-io", 30, _DRIVE),
    Check("memory", 30, f"Close other programs and try again. {REPORT_IT}"),
    Check("drives", 30, _DRIVE),
    Check("hub", 45, NETWORK),
    Check("service", 60, "Run `deltafind install` again."),
    Check("daemon", 30, "Run `deltafind stop`."),
    Check("model", 240, _OTHER_BACKEND),
    Check("k3", 240, _OTHER_BACKEND),
)


def examine(check: Check, command: Sequence[str] = CHECKER) -> Iterator[Finding]:
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="deltafin-", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder).resolve()
        try:
            findings = _run(check, command, scratch)
        finally:
            with contextlib.suppress(DaemonError):  # It leaves anyway when its home goes.
                stop_daemon(Home(scratch / "home"))
    seconds = round(time.monotonic() - started, 1)
    for finding in findings:
        remedy = finding.remedy and for_report(finding.remedy)
        yield Finding(finding.state, for_report(finding.detail), remedy, check.name, seconds)


def for_report(text: str) -> str:
    token = None
    with contextlib.suppress(Exception):  # The hub's check says what is wrong with it.
        token = hub_token()
    return without_secrets(text, [token or ""], os.path.expanduser("~"))  # noqa: PTH111


def _run(check: Check, command: Sequence[str], scratch: Path) -> list[Finding]:
    # To a file, since a pipe stays open for as long as any descendant lives.
    with (scratch / "output").open("wb") as output:
        child = subprocess.Popen(
            [*command, check.name, str(scratch)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        code = child.wait(check.limit_s)
    except subprocess.TimeoutExpired:
        return [Finding("failed", f"It did not end within {check.limit_s:g} s.", check.remedy)]
    finally:
        if child.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(child.pid, signal.SIGKILL)
            # Not for long: a process in a read that hangs cannot even be killed.
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(1)
    if code == 0:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode((scratch / FINDINGS).read_bytes(), type=list[Finding])
    how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
    said = _last_words((scratch / "output").read_text(errors="replace"))
    return [Finding("failed", f"It crashed ({how}). {said}".strip(), check.remedy)]


def _last_words(output: str) -> str:
    """What a library or Python said last, and the innermost line of Python that ran."""
    before, is_fatal, dump = output.partition("Fatal Python error")
    lines = before.strip().splitlines()
    frames = [line.strip() for line in (dump or before).splitlines() if line.startswith('  File "')]
    if is_fatal and "Current thread" in dump:
        frames = [dump.partition("Current thread")[2].partition("\n")[2].strip().split("\n")[0]]
    where = [f"[{frames[0 if is_fatal else -1]}]"] if frames else []
    return " ".join([*(line.strip()[:400] for line in lines[-1:]), *where])
