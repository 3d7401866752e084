"""Kimi K3 at its real width, on generated checkpoints. See docs/performance.md for the method."""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import statistics
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil

from benchmarks import k3_shaped, overhead
from benchmarks.k3_targets import PROMPT, floor, print_targets, random_ids
from benchmarks.measuring import fresh_home, require_fio, run_deltafin, sample_both, spread, timed
from deltafin.client import ExpertStore, load
from deltafin.client.control.launch import ask_daemon, stop_daemon
from deltafin.tiers.catalog.units import CATALOG, Catalog, Kind
from deltafin.tiers.sizes import format_size
from support.internals import engine_of, forward
from support.running import Notes

HOG_STEP = 200_000_000
HOG_FLOOR = 700_000_000
"""The other process waits while less than this is free, so that nothing gets killed."""


def full_size(folder):
    with fresh_home() as home:
        seconds, store = timed(lambda: ExpertStore.connect(folder))
        store.close()
        print(f"First opening, with the daemon's start: {seconds:.1f} s")
        seconds, _ = timed(lambda: Catalog.load(next(home.models.glob(f"*/{CATALOG}"))))
        print(f"Catalog afterwards: {seconds:.2f} s")
    with fresh_home() as home:
        arguments = "complete", PROMPT, "--model", folder, "--memory", "2GB", "--max-new", 3
        seconds, run = timed(lambda: run_deltafin(home, *arguments))
    stats = run["stats"]
    print(f"First start of `complete`: {seconds - stats['prefill_s'] - stats['decode_s']:.1f} s")
    print(f"Tokens {run['output_ids']}, {stats['decode_s'] / stats['passes']:.1f} s each")
    print(f"Peak memory: {format_size(run['peak'])}. {run['machine']['plan']}")


@contextlib.contextmanager
def _reads(home, model):
    """Counts the units that the client takes one by one, and the bytes that the daemon reads."""
    store, tally = engine_of(model).store, {"units": Counter()}
    finish = store.finish

    def counting(leases):
        tally["units"].update(lease.unit for lease in leases if not lease.goes_on)
        finish(leases)

    def read():
        return ask_daemon(home).bytes_read["drive"], store.delivered["drive"]

    store.finish, before = counting, read()
    yield tally
    store.finish = finish
    tally["read"], tally["used"] = np.subtract(read(), before)


def reads(folder):
    with fresh_home() as home, load(folder, memory="2GB") as model:
        reply = model.complete(PROMPT, max_new=100)
        next(reply), next(reply)
        # Between passes the read-ahead is full, at the start as at the end.
        time.sleep(2)
        with _reads(home, model) as tally:
            next(reply)
            time.sleep(2)
        _print_reads("One decoding pass", tally)
        reply.close()
        with _reads(home, model) as tally:
            seconds, _ = timed(lambda: model.complete(random_ids(64), max_new=1).finish())
        _print_reads(f"A 64-token prompt, in {seconds:.1f} s", tally)
        spine = engine_of(model).store.catalog.of_kind(Kind.MATRIX).tolist()
        print(f"  uses of each spine unit: {sorted({tally['units'][unit] for unit in spine})}")


def _print_reads(what, tally):
    print(
        f"{what}: each unit used at most {max(tally['units'].values())} time(s); "
        f"{format_size(tally['used'])} used from the drive, {format_size(tally['read'])} read"
    )


def rows(folder):
    with fresh_home(), load(folder, memory="2GB") as model:
        engine = engine_of(model)
        model.complete(random_ids(1000), max_new=1)  # Makes room.
        cache = engine.network.make_cache()
        seconds, _ = timed(lambda: forward(engine, random_ids(1000), cache))
        print(f"A 1,000-token prompt: {seconds:.0f} s")
        costs = {1: [], 4: []}
        for seed, count in enumerate((1, 4, 4, 1) * 4):
            ids = random_ids(count, seed + 1)
            costs[count].append(timed(lambda: forward(engine, ids, cache))[0])  # noqa: B023
    one, four = (statistics.median(costs[count]) for count in (1, 4))
    print(f"One row {spread(costs[1])} s, four rows {spread(costs[4])} s: {four / one:.2f}x")


def budgets(folder):
    answers = set()
    with fresh_home() as home:
        for memory in ("36MB", "500MB", "2GB", "6GB", "auto"):
            arguments = "complete", PROMPT, "--model", folder, "--max-new", 6, "--memory", memory
            run = run_deltafin(home, *arguments)
            stop_daemon(home)
            answers.add(tuple(run["output_ids"]))
            print(
                f"{memory}: {run['stats']['decode_s'] / run['stats']['passes']:.2f} s a token, "
                f"peak {format_size(run['peak'])}. {run['machine']['plan']}"
            )
    if len(answers) != 1:
        raise SystemExit(f"The budgets gave different ids: {answers}")
    print("The ids are equal at every budget.")


def against_release(folder, rounds=4):
    prompts = [random_ids(64, seed) for seed in range(rounds + 1)]
    sides = overhead.measure(folder, ["2GB"] * 2, prompts, tokens=3)
    for title, key in (("A token", "seconds"), ("A 64-token prompt", "prompt_s")):
        ours, theirs = ([run[key] for run in runs] for runs in sides)
        ratio = statistics.median(theirs) / statistics.median(ours)
        print(f"{title}: {spread(ours)} s, against {spread(theirs)} s before: {ratio:.2f}x")


def _hog(size, taken, done):
    held = []
    while taken.value < size and not done.is_set():
        if psutil.virtual_memory().available > HOG_FLOOR + HOG_STEP:
            held.append(np.ones(HOG_STEP, np.uint8))
            taken.value += HOG_STEP
        time.sleep(0.1)
    done.wait()


def pressure(folder):
    """Another process takes all but 6 GB of what was free, in the middle of an answer."""
    spawn, notes = multiprocessing.get_context("spawn"), Notes()
    size = psutil.virtual_memory().available - 6_000_000_000
    taken, done = spawn.Value("q", 0), spawn.Event()
    hog = spawn.Process(target=_hog, args=(size, taken, done), daemon=True)
    with fresh_home() as home, sample_both(home, os.getpid()) as sampler:
        with load(folder, observer=notes) as model:
            memory_plan = engine_of(model).memory_plan
            reply = model.complete(PROMPT, max_new=200)
            list(itertools.islice(reply, 12))
            hog.start()
            try:
                list(itertools.takewhile(lambda _: taken.value < size, reply))
                list(itertools.islice(reply, 3))
                after = sampler.samples[-1]
            finally:
                done.set()
                hog.join()
            reply.close()
            calm = model.complete(PROMPT, max_new=len(reply.output_ids)).finish().output_ids
        planned = memory_plan.plan.cache + memory_plan.size
    print(f"Planned {format_size(planned)}, peak {format_size(max(sampler.samples))}")
    print(f"After another process took {format_size(taken.value)}: {format_size(after)}")
    print(f"{len(calm)} tokens. Said:", *notes.warned)
    if reply.output_ids != calm:
        raise SystemExit("Pressure changed the ids.")


CASES = {
    "full-size": ("sparse", full_size),
    "targets": ("filled", print_targets),
    "release": ("filled", against_release),
    "floor": ("filled", floor),
    "reads": ("filled", reads),
    "rows": ("filled", rows),
    "budgets": ("filled", budgets),
    "pressure": ("filled", pressure),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    for kind in ("sparse", "filled"):
        parser.add_argument(f"--{kind}", type=Path, help="a checkpoint that k3_shaped made")
    parser.add_argument("--scratch", type=Path, help="where to make those that are not given")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    require_fio(options.cases or CASES, "targets")
    folders = {"sparse": options.sparse, "filled": options.filled}
    with contextlib.ExitStack() as stack:
        for name in options.cases or CASES:
            kind, case = CASES[name]
            if not folders[kind]:
                folders[kind] = stack.enter_context(k3_shaped.temporary(kind, options.scratch))
            print(f"## {name}", flush=True)
            case(folders[kind])


if __name__ == "__main__":
    main()
