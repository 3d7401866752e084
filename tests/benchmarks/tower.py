"""The full-size vision tower, with random weights: its memory beside the announced figure, and
its time beside the kernels' limit.

It writes a checkpoint of 1 GB to the temporary folder. On a GPU it also compares a small image's
embeddings with the CPU's. It fails if they differ, or if the memory is exceeded.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.measuring import Sampler, fresh_home, in_process, seconds_of
from deltafin.client import load
from deltafin.client.images.files import read_image
from deltafin.daemon.settings import require_true_float32
from deltafin.tiers.sizes import format_size
from support.internals import engine_of
from support.running import Notes
from support.vision import REAL_TOWER, finished, image_file, make_seeing_k3, plan_tower

SAMPLE_S = 0.002
PROBE_EVERY_S = 2
TOLERANCE = 1e-4
"""Of the largest value. TF32 would be off by ten times that."""


def sample_growth():
    """By how much the process's own memory has grown. The daemon's cache is left out."""
    process = psutil.Process()

    def own():
        info = process.memory_info()
        return info.rss - getattr(info, "shared", 0)

    before = own()
    return Sampler(lambda: own() - before, SAMPLE_S)


def flops(patches):
    """Of the products and attention."""
    total = 4 * patches**2 * REAL_TOWER["qkv_hidden_size"] * REAL_TOWER["vt_num_hidden_layers"]
    for tensor in plan_tower(REAL_TOWER):
        if len(tensor.shape) in (2, 4):
            total += 2 * tensor.size * (patches // 4 if "projector" in tensor.name else patches)
    return total


def kernel_probe(backend, clock):
    """Gives a function that measures the FLOP/s of the better of a product and attention."""
    import mlx.core as mx

    own = np.asarray if backend.host else mx.array
    rows = 4096 if backend.device == mx.gpu else 528
    x, queries, keys = (
        own(np.full(shape, 0.01, np.float32))
        for shape in ((rows, 1024), (1, 2 * rows, 128), (2, 3600, 128))
    )
    times = backend.resident(mx.full((4096, 1024), 0.01, mx.bfloat16))
    kernels = {
        2 * rows * 1024 * 4096: lambda: mx.eval(times(x)),
        8 * rows * 3600 * 128: lambda: mx.eval(backend.attend_last(queries, keys, keys, 1.0)),
    }

    def rate(work, run):
        began = clock()
        run()
        return work / (clock() - began)

    return lambda: max(rate(*each) for each in list(kernels.items()) * 2)


def measure(folder, size, asked, is_one_thread):
    import mlx.core as mx

    from deltafin.client.engine.vision import Vision
    from deltafin.client.kernels import _native
    from deltafin.client.kernels.choice import choose_backend

    image, small = (read_image(image_file(each, 0, "JPEG"), "It") for each in (size, (150, 100)))
    config = json.loads((folder / "config.json").read_text())
    with load(folder, backend=asked) as model:
        engine = engine_of(model)
        backend, clock, how = engine.backend, time.perf_counter, engine.backend.description
        if is_one_thread:
            _native.set_threads(1)
            clock, how = time.thread_time, f"{_native.selected()} on one thread, by its CPU time"
        vision = Vision(engine.store, backend, config, Notes())
        rows, announced = vision.rows(image), vision.size + vision.memory(image)
        with engine.on_device():
            probe = kernel_probe(backend, clock)
            rates = [probe()]
        steps, in_kernels, device_before = [], 0.0, mx.get_active_memory()
        mx.reset_peak_memory()
        with sample_growth() as sampler:
            loading = seconds_of(vision.load)
            if engine.is_on_gpu:  # Its kernels are compiled at their first use.
                finished(vision.encode(small))
            began, probed, busy = clock(), 0.0, backend.busy_s()

            def on_step(_):
                nonlocal began, probed, busy, in_kernels
                steps.append(clock() - began)
                in_kernels += backend.busy_s() - busy
                # Throughout the run, since a machine's speed drifts.
                if backend.host and sum(steps) > probed + PROBE_EVERY_S:
                    rates.append(probe())
                    probed = sum(steps)
                began, busy = clock(), backend.busy_s()

            embeddings = finished(vision.encode(image), on_step)
        host = max(sampler.samples)
        device = mx.get_peak_memory() - device_before if engine.is_on_gpu else 0
        with engine.on_device():
            rates += [probe() for _ in range(3)]

        work, seconds = flops(4 * rows), sum(steps)
        limit, peak = work / max(rates), max(host, device)
        print(f"{backend.name}, {how}: {size[0]} by {size[1]} pixels, {rows} rows")
        print(f"memory    {format_size(peak)} at most, of {format_size(announced)} announced")
        if device:
            print(f"          the GPU's {format_size(device)}, the host's {format_size(host)}")
        print(f"loading   {loading:.2f} s for {format_size(vision.size)}")
        print(f"encoding  {seconds:.2f} s in {len(steps)} steps, the longest {max(steps):.3f} s")
        if backend.host and not is_one_thread:
            print(f"          {in_kernels / seconds:.0%} of it in the kernels")
        print(f"limit     {limit:.2f} s: {work / 1e12:.2f} TFLOP at {max(rates) / 1e9:.0f} GFLOP/s")
        print(f"          encoding takes {seconds / limit:.2f} times that")
        is_right = bool(np.isfinite(embeddings).all())
        if engine.is_on_gpu:
            found = finished(vision.encode(small))
            vision.release()
            cpu = choose_backend("native", Notes()).backend
            expected = finished(Vision(engine.store, cpu, config, Notes()).encode(small))
            error = np.abs(found - expected).max() / np.abs(expected).max()
            print(f"against {cpu.name}, {cpu.description}: off by {error:.1e} of the largest value")
            is_right = is_right and cpu.device == mx.cpu and error < TOLERANCE
    return is_right and peak <= announced


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, nargs=2, default=(1000, 700), metavar=("W", "H"))
    parser.add_argument("--backend", choices=("auto", "mlx", "native"), default="auto")
    parser.add_argument(
        "--one-thread", action="store_true", help="the native kernels' CPU time, on a busy machine"
    )
    options = parser.parse_args()
    backend = "native" if options.one_thread else options.backend
    require_true_float32()
    with tempfile.TemporaryDirectory(prefix="deltafin-tower-") as name, fresh_home():
        text = {"hidden_size": REAL_TOWER["text_hidden_size"], "num_hidden_layers": 2}
        folder = make_seeing_k3(Path(name), tower=REAL_TOWER, **text)
        # In a process of its own, which has no freed memory to use again.
        if not in_process(measure, folder, tuple(options.size), backend, options.one_thread):
            raise SystemExit("The memory was exceeded, or the embeddings are wrong.")


if __name__ == "__main__":
    main()
