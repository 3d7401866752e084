"""What becomes of a command's output when its terminal closes."""

import subprocess
import sys

from support.running import started

PROGRAM = """
import signal, sys
from deltafin.cli.shell.hangup import HangUp
with HangUp.survived():
    signal.raise_signal(signal.SIGHUP)
    for line in ("One", "Two"):
        with HangUp.writing(sys.stdout, is_terminal=False):
            print(line, flush=True)
        sys.stdin.readline()
"""


def test_a_pipe_is_written_after_a_hang_up_for_as_long_as_it_has_a_reader():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with started([sys.executable, "-c", PROGRAM], **pipes) as child:
        assert child.stdout.readline() == b"One\n"
        child.stdout.close(), child.stdin.close()
        assert child.wait(30) == 0
