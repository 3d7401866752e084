"""Only a machine that stops leaves a mark behind."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from deltafin.tiers.system.crash_mark import CrashMark, has_crashed
from support.running import started, wait_until

OWNER = """
import pathlib, sys
from deltafin.tiers.system.crash_mark import CrashMark
mark = CrashMark(pathlib.Path(sys.argv[1]))
print(flush=True)
input()
"""


def test_a_mark_tells_of_a_crash_only_if_it_is_older_than_the_boot(tmp_path):
    folder = tmp_path / "it's $(wired) -f"
    assert not has_crashed(folder)
    mark = CrashMark(folder)
    (path,) = folder.iterdir()
    assert not has_crashed(folder)
    os.utime(path, (0, psutil.boot_time() - 60))
    assert has_crashed(folder)
    mark.remove()
    assert not any(folder.iterdir())


@pytest.mark.parametrize("ending", ["a kill of its whole group", "a shutdown"])
def test_any_other_end_takes_the_mark_along(tmp_path, ending):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    with started([sys.executable, "-c", OWNER, tmp_path], **pipes) as owner:
        owner.stdout.readline()
        assert any(tmp_path.iterdir())
        if ending == "a shutdown":
            (sweeper,) = psutil.Process(owner.pid).children()
            sweeper.terminate()
        else:
            os.killpg(owner.pid, signal.SIGKILL)
        wait_until(lambda: not any(tmp_path.iterdir()))
