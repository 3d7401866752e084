"""Packing on against off: Granite's bytes and speed, and four layers of K3 from the drive."""

import argparse
import contextlib
import os
import statistics
import subprocess
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks import k3_shaped
from benchmarks.granite import REPO, prose
from benchmarks.measuring import alternating, fresh_home, install, seconds_of, spread
from benchmarks.store import gigabit
from benchmarks.turns import Work, require_ids, run_model, take_turns
from deltafin.client import load
from deltafin.client.control.launch import ask_daemon, stop_daemon
from support.internals import engine_of
from support.real_granite import find_granite
from support.running import command

SIDES = "off", "on"


def _loaded(model, pack, **options):
    with mock.patch.dict(os.environ, DELTAFIN_PACK=pack):
        return load(model, backend="native", **options)


def _say(title, off, on):
    """The median of the pairs' ratios, since the machine's speed drifts between pairs."""
    ratio = statistics.median(one / other for one, other in zip(on, off, strict=True))
    print(f"{title}: {spread(on)} on, {spread(off)} off, {ratio:.3f}x", flush=True)


def _compare(title, engines, rounds):
    runs = take_turns(engines, rounds, is_quiet=True)
    require_ids("Packing", [*runs["on"], *runs["off"]], runs["off"][0].ids)
    _say(f"{title}, tokens a second", *([run.rate for run in runs[side]] for side in SIDES))


def _pack(model):
    subprocess.run(command("deltafin", "setup", model, "--pack"), check=True, capture_output=True)


def setting_up(rounds):
    folder, converting = find_granite(download=True), []
    for title, link in ("loopback", contextlib.nullcontext()), ("a simulated gigabit", gigabit()):
        seconds = {side: [] for side in SIDES}
        with link:
            for side in alternating(SIDES, rounds):
                with fresh_home():
                    seconds[side].append(install(folder, REPO, side))
                    if side == "off":
                        converting.append(seconds_of(partial(_pack, REPO)))
        _say(f"Setup from {title}, seconds", *seconds.values())
    print(f"Converting it in place: {spread(converting)} s")


def granite(rounds):
    folder, models, sizes = find_granite(download=True), {}, []
    ids = prose(folder)
    with contextlib.ExitStack() as stack:
        for side in SIDES:
            home = stack.enter_context(fresh_home())
            install(folder, REPO, side)
            model = models[side] = stack.enter_context(_loaded(REPO, side, memory="3GB"))
            store = engine_of(model).store
            for _ in store.arrivals(range(len(store.catalog))):
                pass
            files = sum(path.stat().st_blocks * 512 for path in home.drive.rglob("*.unit"))
            sizes.append((files, ask_daemon(home).models[0].memory_bytes, _in_slots(store)))
        titles = "GB on the drive", "GB of weights in the cache", "GB of their slots"
        for title, off, on in zip(titles, *sizes, strict=True):
            _say(title, [off / 1e9], [on / 1e9])
        works = {"Decode": Work(ids[:8], 16, []), "A 256-token prompt": Work(ids[:256], 1, [])}
        for title, work in works.items():
            _compare(title, {s: partial(run_model, models[s], work) for s in SIDES}, 8 * rounds)


def _in_slots(store):
    units = range(len(store.catalog))
    return sum(len(each.slot.bytes) for leases in store.arrivals(units) for each in leases)


def k3(folder, rounds):
    pinned = {}

    def turn(side):
        with _loaded(folder, side, memory="2GB") as model:
            run = run_model(model, Work([40], 8, [], settling=1))
            pinned[side] = [engine_of(model).memory_plan.plan.pinned / 1e9]
        stop_daemon(home)
        return run

    with fresh_home() as home:
        print(f"Building the packed spine: {seconds_of(partial(_pack, folder)):.0f} s")
        stop_daemon(home)
        _compare("--memory 2GB", {side: partial(turn, side) for side in SIDES}, rounds)
    _say("GB of BF16 that are pinned", *(pinned[side] for side in SIDES))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=("granite", "setup", "k3"))
    parser.add_argument("--filled", type=Path, help="a checkpoint that k3_shaped made")
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    if options.case != "k3":
        return {"granite": granite, "setup": setting_up}[options.case](options.rounds)
    with contextlib.ExitStack() as stack:
        folder = options.filled or stack.enter_context(k3_shaped.temporary("filled"))
        return k3(folder, options.rounds)


if __name__ == "__main__":
    main()
