"""The native kernels' choice of variant, and their threads under callers, forks and signals."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from deltafin.client.kernels import _native as native
from support.native import assert_same_bits, make_weight, matmul, normal


def test_the_best_variant_is_the_default_and_portable_is_the_last():
    assert native.selected() == native.variants()[0]
    assert native.variants()[-1] == "portable"


def test_concurrent_callers_each_get_their_own_result(rng):
    weight, _ = make_weight(rng, "bf16", 300, 500)
    inputs = [normal(rng, n, 500) for n in (1, 2, 7, 20)]
    expected = [matmul(x, weight) for x in inputs]

    def repeat(x, result):
        for i in range(100):
            native.set_threads(1 + i % 4)
            assert_same_bits(matmul(x, weight), result)

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(repeat, inputs, expected))


PRELUDE = """
import os, signal, threading, time
import numpy as np
from deltafin.client.kernels import _native as native
native.set_threads(3)
def compute():
    out = np.empty((8, 512), "f")
    native.matmul(np.ones((8, 512), "f"), ("f32", np.ones((512, 512), "f")), out)
    assert (out == 512).all()
"""


def run_script(script):
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + script]
    subprocess.run(command, check=True, timeout=60, env=environment)


def test_a_child_forked_in_the_middle_of_a_call_can_compute():
    run_script("""
stop = threading.Event()
def keep_busy():
    while not stop.is_set():
        compute()
threading.Thread(target=keep_busy).start()
try:
    for _ in range(10):
        if (child := os.fork()) == 0:
            signal.alarm(20)
            compute()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
finally:
    stop.set()
""")


def test_idle_workers_use_no_cpu_and_take_no_signals():
    run_script("""
compute()
time.sleep(0.05)
before = time.process_time()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(0.2)
assert time.process_time() - before < 0.05
assert signal.SIGTERM in signal.sigpending()
""")
