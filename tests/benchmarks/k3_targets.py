"""Decoding and a prompt on the filled K3-shaped checkpoint, each beside its limits."""

import contextlib
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks import k3_kernels
from benchmarks.measuring import fio, fresh_home, spread, timed
from deltafin.client import load
from deltafin.tiers.memory.shared_memory import Segment
from deltafin.tiers.system.direct_io import DirectFile
from support.internals import engine_of

PROMPT = "The drive"
TOKENS = 6


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


class Targets(NamedTuple):
    """An entry for each round. Of the two `fio` runs around a round, the faster one counts."""

    fio: list[float]
    """Bytes a second, before the first round and after each: the faster of the next two."""
    fio_plain: list[float]
    fio_huge: list[float]
    """With its buffers on huge pages, as slots are. On small ones it may not fill the drive."""
    decode: list[float]
    """Bytes a second from the drive that decoding uses."""
    token_s: list[float]
    decode_share: list[float]
    prompt_s: list[float]
    drive_s: list[float]
    """The prompt's bytes from the drive, at the speed of `fio`."""
    kernels_s: list[float]
    """The prompt's native calls alone, on weights in memory."""
    prompt_share: list[float]
    """Of the tighter of those two limits."""


def targets(folder: Path, rounds: int = 3, fio_s: int = 15) -> Targets:
    """Decoding and a 64-token prompt with `--memory 2GB`, each beside its limits."""
    shards = [shard for shard in sorted(folder.glob("*.safetensors")) if shard.stat().st_size > 1e9]
    answers, measured = set(), []

    def probe():
        # Four of fio's jobs do not fill every drive.
        huge = max(fio(shards, fio_s, huge_pages=True, jobs=jobs) for jobs in (4, 12))
        return fio(shards, fio_s), huge

    with fresh_home(), load(folder, memory="2GB", backend="native") as model:
        with k3_kernels.recorded() as calls:
            expected = _prompt(model)
        probes = [probe()]
        for _ in range(rounds):
            reply = model.complete(PROMPT, max_new=100)
            next(reply)  # So that the read-ahead is as full at the start as at the end.
            before = len(reply.output_ids)
            decode_s, decoded, _ = _drawing(model, partial(list, itertools.islice(reply, TOKENS)))
            token_s = decode_s / (len(reply.output_ids) - before)
            answers.add(tuple(reply.output_ids))
            reply.close()
            prompt_s, prompted, ids = _drawing(model, partial(_prompt, model))
            if ids != expected or len(answers) > 1:
                raise SystemExit(f"The rounds gave different ids: {answers}, {expected}, {ids}")
            kernels_s = k3_kernels.replay(calls)
            probes.append(probe())
            speed, rate = max(map(max, probes[-2:])), decoded / decode_s
            limits = prompted / speed, kernels_s
            measured.append(
                (rate, token_s, rate / speed, prompt_s, *limits, max(limits) / prompt_s)
            )
    columns = map(max, probes), *zip(*probes, strict=True), *zip(*measured, strict=True)
    return Targets(*map(list, columns))


def _prompt(model):
    return model.complete(random_ids(64), max_new=1).finish().output_ids


def _drawing(model, action):
    """The seconds that it takes, the bytes that it uses from the drive, and its result."""
    delivered = engine_of(model).store.delivered
    before = delivered["drive"]
    seconds, result = timed(action)
    return seconds, delivered["drive"] - before, result


def print_targets(folder, **options):
    found = targets(folder, **options)
    print(f"fio: {spread([speed / 1e9 for speed in found.fio])} GB/s")
    print(f"Decoding: {spread(found.token_s)} s a token")
    print(f"  {spread([rate / 1e9 for rate in found.decode])} GB/s from the drive")
    print(f"  {spread([100 * share for share in found.decode_share], 0)}% of fio")
    print(f"A 64-token prompt: {spread(found.prompt_s)} s")
    print(f"  the drive alone {spread(found.drive_s)} s, the kernels {spread(found.kernels_s)} s")
    print(f"  {spread([100 * share for share in found.prompt_share], 0)}% of the tighter limit")


def floor(folder):
    """What a prompt cannot beat: its kernels and its reads at once, with no checksum or Python.

    A virtual drive may take its time from the same cores, and then the two do not overlap.
    """
    shard = max(folder.glob("*.safetensors"), key=lambda path: path.stat().st_size)
    with (
        fresh_home(),
        load(folder, memory="2GB", backend="native") as model,
        k3_kernels.recorded() as calls,
    ):
        _, size, _ = _drawing(model, partial(_prompt, model))
    read = partial(_read_bare, shard, size)
    shares = []
    with ThreadPoolExecutor() as threads:
        for _ in range(2):
            alone = k3_kernels.replay(calls), timed(read)[0]
            stolen, started, reading = _stolen_s(), time.perf_counter(), threads.submit(read)
            k3_kernels.replay(calls)
            reading.result()
            both = time.perf_counter() - started
            print(f"The kernels {alone[0]:.2f} s, the reads {alone[1]:.2f} s, both {both:.2f} s")
            print(f"  of which the host took {_stolen_s() - stolen:.2f} s of the cores' time")
            shares.append(100 * max(alone) / both)
    print(f"At best {spread(shares, 0)}% of the tighter limit")


def _read_bare(path, size):
    block, name = 16 << 20, f"/deltafin-floor-{os.getpid()}"
    offsets = itertools.cycle(range(0, path.stat().st_size - block, block))
    with contextlib.closing(Segment(name, 4 * block)) as segment, DirectFile(path) as file:

        def read(slot):
            for _ in range(size // (4 * block)):
                file.read_into(segment.view[slot * block :][:block], next(offsets), block)

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(read, range(4)))


def _stolen_s():
    return getattr(psutil.cpu_times(), "steal", 0.0)
