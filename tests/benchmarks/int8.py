"""The int8 spine beside the original: speed at K3's width, and what it changes in Granite."""

import argparse
import contextlib
import statistics
import subprocess
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks import k3_shaped
from benchmarks.measuring import alternating, fresh_home, sample_both, spread
from deltafin.client import load
from deltafin.client.control.launch import stop_daemon
from deltafin.client.engine.engine import checked_logits
from deltafin.client.engine.sweep import SequenceStep
from deltafin.client.profile import Profile
from deltafin.tiers.sizes import format_size
from support.internals import engine_of, forward
from support.real_granite import find_granite
from support.running import command

WARM_TOKENS, TIMED_TOKENS = 2, 4
QUESTIONS = (
    "Explain how a drive stores data.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Tell a story about a lighthouse keeper.",
    "A train covers 150 km in 2 hours, then 90 km in 1.5 hours. Find its mean speed, step by step.",
    "Erkläre ausführlich, warum der Himmel blau ist.",
)
ANSWER_TOKENS = 128


def _build(home, folder):
    started = time.perf_counter()
    line = command("deltafin", "setup", folder, "--spine", "int8")
    with subprocess.Popen(line) as child, sample_both(home, child.pid) as sampler:
        if child.wait():
            raise SystemExit("The build failed.")
    peak = format_size(max(sampler.samples))
    print(f"Built in {time.perf_counter() - started:.0f} s, in {peak} of memory", flush=True)
    stop_daemon(home)


def _tokens(folder, spine, memory):
    """The ids, each token's seconds, and a token's bytes from the drive."""
    with load(folder, memory=memory, spine=spine) as model:
        engine, ids, seconds = engine_of(model), [40], []
        cache, delivered = engine.network.make_cache(), engine.store.delivered
        for step in range(WARM_TOKENS + TIMED_TOKENS):
            if step == WARM_TOKENS:
                before = delivered["drive"]
            started = time.perf_counter()
            ids.append(int(forward(engine, ids[-1:], cache).argmax()))
            seconds.append(time.perf_counter() - started)
        return tuple(ids), seconds[WARM_TOKENS:], (delivered["drive"] - before) // TIMED_TOKENS


def speed(folder, memories):
    with fresh_home() as home:
        _build(home, folder)
        for memory in memories:
            runs = defaultdict(list)
            for spine in alternating(("original", "int8"), 2):
                runs[spine].append(_tokens(folder, spine, memory))
                stop_daemon(home)
            medians = {}
            for spine, results in runs.items():
                ids, lists, sizes = zip(*results, strict=True)
                if len(set(ids)) != 1:
                    raise SystemExit(f"The {spine} spine gave different ids in two runs.")
                seconds = [value for values in lists for value in values]
                medians[spine] = statistics.median(seconds)
                print(f"{spine}: {spread(seconds)} s a token, {format_size(max(sizes))} read")
            ratio = medians["original"] / medians["int8"]
            print(f"With --memory {memory}, int8 is {ratio:.2f}x as fast", flush=True)


def _forced(model, prompt, answer):
    """The log-probabilities before each token of the answer."""
    engine = engine_of(model)
    step = SequenceStep([*prompt, *answer[:-1]], engine.network.make_cache(), scored=len(answer))
    engine.run([step], Profile())
    logits = checked_logits(step).astype(np.float64)
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def quality(folder):
    """Both spines read the original's greedy answers, so that one difference does not spread."""
    texts, agreements, divergences = [], [], []
    with fresh_home() as home:
        _build(home, folder)
        with load(folder, memory="3GB", spine="original") as model:
            for question in QUESTIONS:
                messages = [
                    {"role": "system", "content": "You are a helpful assistant."},
                    {"role": "user", "content": question},
                ]
                reply = model.chat(messages, max_new=ANSWER_TOKENS).finish()
                ids = reply.prompt_ids, reply.output_ids
                texts.append((ids, _forced(model, *ids)))
        with load(folder, memory="3GB", spine="int8") as model:
            for ids, exact in texts:
                lossy = _forced(model, *ids)
                agreements += (exact.argmax(axis=1) == lossy.argmax(axis=1)).tolist()
                divergences += (np.exp(exact) * (exact - lossy)).sum(axis=1).tolist()
    print(f"Top-1 agreement: {sum(agreements)} of {len(agreements)}, {np.mean(agreements):.1%}")
    median, high = np.percentile(divergences, [50, 99])
    print(
        f"KL(original || int8) in nats: mean {np.mean(divergences):.1e}, median {median:.1e}, "
        f"99th percentile {high:.1e}, largest {max(divergences):.1e}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=("speed", "quality"))
    parser.add_argument("--filled", type=Path, help="a checkpoint that k3_shaped made")
    parser.add_argument("--granite", type=Path, help="by default, the one in the hub's cache")
    parser.add_argument("--memory", nargs="+", default=["2GB"], help="the budgets to time")
    options = parser.parse_args()
    if options.case == "quality":
        quality(options.granite or find_granite(download=True))
        return
    with contextlib.ExitStack() as stack:
        speed(options.filled or stack.enter_context(k3_shaped.temporary("filled")), options.memory)


if __name__ == "__main__":
    main()
