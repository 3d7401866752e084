import signal
import subprocess
import sys

import psutil

from support.running import started, wait_until

# The product takes MLX's CPU minutes, and cannot be interrupted.
STUCK = """
import mlx.core as mx
from deltafin.cli.shell.interrupts import exit_on_interrupt

square = product = mx.zeros((3000, 3000), stream=mx.cpu)
for _ in range(2000):
    product = mx.matmul(product, square, stream=mx.cpu)
with exit_on_interrupt(lambda: print("last words", flush=True), at_once=False):
    print("ready", flush=True)
    mx.eval(product)
"""


def test_ctrl_c_ends_a_process_that_is_stuck_in_a_native_call():
    with started([sys.executable, "-c", STUCK], stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout.readline() == "ready\n"
        busy = psutil.Process(child.pid)
        before = busy.cpu_times().user
        wait_until(lambda: busy.cpu_times().user > before + 0.3)
        child.send_signal(signal.SIGINT)
        assert child.wait(20) == 130
        assert child.stdout.read() == "last words\n"
