"""What prefetch gains on real Granite, in paired ABBA runs: `python -m benchmarks.prefetch`.

Each side has a daemon of its own, so neither inherits the other's cache.
"""

import argparse
import contextlib
import signal
import statistics
import subprocess
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

from benchmarks.measuring import FIO_READS, fresh_home, require_fio, spread
from deltafin.client import load
from deltafin.client.control.launch import ask_daemon
from deltafin.client.profile import Phase
from deltafin.tiers.sizes import format_size
from support.real_granite import find_granite
from support.running import wait_until

PLAIN = {"draft": "off", "saved_state": "off"}
PROMPTS = [
    "The history of the printing press begins",
    "def merge_sort(items):\n",
    "To bake a loaf of sourdough bread, first",
    "Die Hauptstadt von Deutschland ist",
    "The derivative of a product of two functions",
    "Dear Ms. Alvarez, thank you for your letter about",
]


@contextlib.contextmanager
def saturated(file: Path):
    """Another program reads the drive as fast as it can."""
    line = [
        "fio",
        "--name=load",
        "--thread",
        *FIO_READS.split(),
        "--numjobs=4",
        "--runtime=900",
        f"--filename={file}",
    ]
    with subprocess.Popen(line, stdout=subprocess.DEVNULL) as fio:
        try:
            time.sleep(1)  # It has to start first.
            yield
        finally:
            fio.kill()


def counts(home) -> dict:
    report = ask_daemon(home)
    (model,) = report.models
    found = {"read": model.guesses_read, "used": model.guesses_used}
    found["bytes"] = report.bytes_read["drive"]
    for basis, ranks in model.precision.items():
        found |= {(basis, "right", n): rank.right for n, rank in enumerate(ranks)}
        found |= {(basis, "judged", n): rank.judged for n, rank in enumerate(ranks)}
    return found


def compare(sides: dict, home, rounds: int, tokens: int, rival) -> None:
    """The sides answer one prompt together, and take turns of half of it: off, on, on, off."""
    ratios, seconds, waits, guesses = [], defaultdict(list), defaultdict(list), defaultdict(int)
    for number in range(rounds):
        prompt = PROMPTS[number % len(PROMPTS)]
        replies = {
            side: model.complete(prompt, max_new=tokens + 1) for side, model in sides.items()
        }
        for reply in replies.values():
            next(reply)
        before = counts(home)
        with rival():
            for turn in range(4):
                for _ in range(tokens // 2):
                    next(replies["on" if (turn + number) % 4 in (1, 2) else "off"], None)
                # Or the other side would pay for the last guesses.
                wait_until(lambda: not ask_daemon(home).reads)
        for key, count in counts(home).items():
            guesses[key] += count - before.get(key, 0)
        for side, reply in replies.items():
            stats = reply.finish().stats
            seconds[side].append(1000 * stats.decode_s / stats.passes)
            waited = reply.profile["decode"][Phase.EXPERT_WAIT]["seconds"]
            waits[side].append(1000 * waited)
        assert replies["on"].output_ids == replies["off"].output_ids, "Prefetch changed a token."
        ratios.append(seconds["off"][-1] / seconds["on"][-1])
        print(f"  Round {number + 1}: {ratios[-1]:.3f}", flush=True)
    for side in sides:
        print(f"  {side}: {spread(seconds[side], 0)} ms a token, waiting {spread(waits[side], 0)}")
    print(f"  Speed with prefetch over speed without: {spread(ratios, 3)}, the same ids")
    rate = guesses["bytes"] / (sum(seconds["on"]) * tokens / 1000)
    print(f"  With prefetch, the drive delivered {format_size(round(rate))} a second")
    print(f"  Guesses: {guesses['read']} read, {guesses['used']} of them used")
    for basis in ("lookahead", "traces"):
        ranks = [key[2] for key in list(guesses) if key[:2] == (basis, "judged") and guesses[key]]
        shares = [guesses[basis, "right", n] / guesses[basis, "judged", n] for n in ranks]
        if shares:
            print(f"  Precision of {basis} by rank:", *(f"{share:.0%}" for share in shares))
        if shares and basis == "lookahead":
            print(f"  Recall of lookahead: {statistics.mean(shares):.0%}")


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the daemons stop too.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--memory", default="600MB")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--drive", choices=["idle", "saturated"], action="append")
    arguments = parser.parse_args()
    drives = arguments.drive or ["idle", "saturated"]
    require_fio(drives, "saturated")
    folder = arguments.model or find_granite(download=True)
    with contextlib.ExitStack() as stack:
        sides = {}
        for side in ("off", "on"):
            home = stack.enter_context(fresh_home())
            model = load(folder, memory=arguments.memory, prefetch=side == "on", **PLAIN)
            sides[side] = stack.enter_context(model)
            model.complete("Once upon a time", max_new=4).finish()
        for drive in drives:
            print(f"Granite with --memory {arguments.memory}, the drive otherwise {drive}:")
            rival, tokens = contextlib.nullcontext, arguments.tokens
            if drive == "saturated":  # A token then takes about ten times as long.
                rival = partial(saturated, folder / "model.safetensors")
                tokens = max(2, tokens // 4)
            compare(sides, home, arguments.rounds, tokens, rival)


if __name__ == "__main__":
    main()
