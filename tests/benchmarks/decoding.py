"""Drafts, saved state and shared passes, each beside its baseline in alternating order.

Every run's ids are checked against the baseline's. Granite's cases come from the reference data.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import numpy as np

from benchmarks.measuring import GOLDEN, alternating, fresh_home, spread
from deltafin.client import load
from deltafin.client.control.launch import stop_daemon
from support.real_granite import find_granite

SENTENCES = (
    "Crate {} holds {} red lamps and leaves on Monday.",
    "The clerk of shed {} counted {} spare wheels.",
    "Ship {} waits for {} barrels of oil.",
)


def _paired(baseline, candidate, rounds):
    """Each gives ids, a figure and a note. Returns the figures and the last note of each."""
    runs = {baseline: [], candidate: []}
    for run in alternating(runs, rounds):
        runs[run].append(run())
    if len({repr(ids) for results in runs.values() for ids, _, _ in results}) != 1:
        raise SystemExit("The runs gave different ids.")
    return [([figure for _, figure, _ in results], results[-1][2]) for results in runs.values()]


def _report(title, unit, pair, lower_is_better=False):
    (before, _), (after, note) = pair
    ratios = [a / b if lower_is_better else b / a for a, b in zip(before, after, strict=True)]
    figures = " to ".join(f"{statistics.median(each):.2f}" for each in (before, after))
    print(f"{title}: {spread(ratios)} times; {figures} {unit}; {note}", flush=True)


def drafts(options):
    cases = {case["name"]: case for case in json.loads(GOLDEN.read_text())["cases"]}
    folder, common = find_granite(download=True), {"memory": options.memory, "saved_state": "off"}

    def run(draft, case):
        # Loaded anew, so that the draft lengths have learnt nothing of this text.
        with load(folder, draft=draft, **common) as model:
            reply = model.complete(case["prompt_ids"], max_new=int(case["max_new"])).finish()
        if reply.output_ids != case["output_ids"]:
            raise SystemExit(f"--draft {draft} does not give the reference's ids.")
        tokens, stats = len(reply.output_ids) - 1, reply.stats
        note = (
            f"{tokens / stats.passes:.2f} tokens a pass, {stats.accepted} of {stats.drafted} right"
        )
        return reply.output_ids, tokens / stats.decode_s, note

    for case in (cases[name] for name in options.cases):
        run("off", case)
        pair = _paired(lambda c=case: run("off", c), lambda c=case: run("ngram", c), options.rounds)
        _report(f"Drafts, {case['name']}", "tokens a second", pair)


def turns(options, home):
    folder, random = find_granite(download=True), np.random.default_rng(0)
    text = " ".join(SENTENCES[n % 3].format(*random.integers(10, 99, 2)) for n in range(58))
    history = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]

    def opened(saved_state):
        return load(folder, memory=options.memory, draft="off", saved_state=saved_state)

    def second_turn(saved_state, restart):
        for path in home.states.glob("*"):
            path.unlink()
        model = opened(saved_state)
        if saved_state != "off":
            model.chat(history, max_new=8).finish()
        if restart != "nothing":
            model.close()
            if restart == "daemon":
                stop_daemon(home)
            model = opened(saved_state)
        with model:
            started = time.perf_counter()
            reply = model.chat([*history, *follow_up], max_new=4)
            next(reply)
            seconds, stats = time.perf_counter() - started, reply.finish().stats
        return reply.output_ids, seconds, f"{stats.cached_tokens} of {len(reply.prompt_ids)} reused"

    with opened("off") as model:
        answer = {"role": "assistant", "content": model.chat(history, max_new=8).finish().text}
    follow_up = answer, {"role": "user", "content": "What leaves on Monday?"}
    for restart in options.restarts:
        runs = (lambda s=saved, r=restart: second_turn(s, r) for saved in ("off", "auto"))
        pair = _paired(*runs, options.rounds)
        _report(f"Second turn, restarting {restart}", "seconds", pair, True)


def shared_passes(options):
    with load(options.k3, memory=options.memory, draft="off", saved_state="off") as model:
        prompts = [np.random.default_rng(n).integers(1000, 9000, n + 1).tolist() for n in range(4)]

        def run(groups):
            ids, seconds = [], 0.0
            for group in groups:
                replies = [model.complete(prompt, max_new=options.tokens + 1) for prompt in group]
                ids += [reply.finish().output_ids for reply in replies]
                seconds += max(reply.stats.decode_s for reply in replies)
            return ids, sum(len(each) - 1 for each in ids) / seconds, model.description["plan"]

        model.complete([1], max_new=2).finish()
        pair = _paired(lambda: run([[p] for p in prompts]), lambda: run([prompts]), options.rounds)
    _report("Four requests at once", "tokens a second", pair)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["drafts", "turns", "shared"])
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--memory", default="3GB")
    parser.add_argument("--cases", nargs="+", default=["copy", "prose"])
    parser.add_argument(
        "--k3", type=Path, help="For shared: the checkpoint of benchmarks.k3_shaped."
    )
    parser.add_argument("--tokens", type=int, default=4, help="For shared: those of each request.")
    restarts = ["nothing", "client", "daemon"]
    parser.add_argument("--restarts", nargs="+", choices=restarts, default=restarts)
    options = parser.parse_args()
    if options.part == "shared" and not options.k3:
        parser.error("shared needs --k3")
    with fresh_home() as home:
        if options.part == "turns":
            turns(options, home)
        else:
            {"drafts": drafts, "shared": shared_passes}[options.part](options)


if __name__ == "__main__":
    main()
