"""Remote reads of a streaming Granite with half of its experts warmed: by traces, or at random.

The hub is on loopback, and prefetch is off, so that only reads that were needed count.
"""

import argparse
import os
import random

from benchmarks.measuring import fresh_home
from deltafin.client import Observer, load
from deltafin.client.control.jobs import run_job
from deltafin.client.control.launch import ask_daemon, stop_daemon
from deltafin.daemon.protocol import Open, Setup
from deltafin.daemon.protocol.jobs import Warm
from deltafin.daemon.settings import load_settings
from deltafin.tiers.catalog.units import Kind
from deltafin.warmer.heat import FOLLOWS, HEAT
from support.hub import LocalHub
from support.real_granite import find_granite
from support.running import catalog_of, run_json

REPO = "local/granite"
TRACED = (
    "A solid-state drive stores data by",
    "def merge_sorted(left, right):",
    "The French Revolution began when",
    "Dear landlord, I am writing because",
)
OTHERS = ("The sky is blue because", "To make pancakes, first", "SELECT name, SUM(total) FROM")


def _record(folder, trace):
    os.environ.update(DELTAFIN_TRACE="buffered", DELTAFIN_TRACE_PATH=str(trace))
    with fresh_home(), load(folder, memory="3GB") as model:
        for prompt in TRACED:
            list(model.complete(prompt, max_new=48))
    del os.environ["DELTAFIN_TRACE"], os.environ["DELTAFIN_TRACE_PATH"]


def _job(request):
    run_job(load_settings(), request, Observer())


def _answer(home, prompts, tokens):
    """The texts, and the experts that came from the remote for them."""
    stop_daemon(home)
    with load(REPO, memory="600MB") as model:
        texts = ["".join(p.text for p in model.complete(text, max_new=tokens)) for text in prompts]
    return texts, ask_daemon(home).units_read.get("remote", 0)


def _stored(home):
    return set(home.drive.rglob("*.unit"))


def _go_back_to(home, units):
    stop_daemon(home)
    heat = [*home.models.rglob(HEAT), *home.models.rglob(FOLLOWS)]
    for path in [*(_stored(home) - units), *heat]:
        path.unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8)
    tokens, folder = parser.parse_args().tokens, find_granite(download=True)
    catalog = catalog_of(folder)
    experts, half = catalog.of_kind(Kind.EXPERT).tolist(), catalog.bytes_of(Kind.EXPERT) // 2
    with LocalHub() as hub, fresh_home() as home:
        hub.publish(REPO, folder)
        _record(folder, trace := home.root / "recorded.jsonl")
        os.environ.update(DELTAFIN_HOME=str(home.root), DELTAFIN_PREFETCH="off")
        os.environ.update(HF_ENDPOINT=hub.url, HF_TOKEN="", DELTAFIN_PACK="off")
        # Plain, so that the cap and the budget count the same bytes.
        target = Open(REPO, hub.url, pack=False)
        chosen = random.Random(0).sample(experts, len(experts) // 2)
        by_trace = "deltafin", "warm", "--trace", trace, "--budget", half
        ways = {
            "At random": lambda: _job(Warm(target, chosen)),
            "By traces": lambda: run_json(*by_trace, "--fetch"),
        }
        _job(Setup(target, "stream"))
        spine, said = _stored(home), set()
        print(f"The plan expects a drop of {run_json(*by_trace)['expected_drop']:.0%}.")
        print("| Half warmed | Room for all, each prompt by itself | Capped at that half |")
        print("|---|---:|---:|")
        for name, warm in ways.items():
            _job(Setup(target, "stream", cap=catalog.total_bytes))
            warm()
            warmed, first_reads = _stored(home), 0
            assert len(warmed - spine) == len(chosen)
            heat = {path: path.read_bytes() for path in home.models.rglob(HEAT)}
            for prompt in OTHERS:
                first_reads += _answer(home, [prompt], tokens)[1]
                _go_back_to(home, warmed)
            for path, data in heat.items():
                path.write_bytes(data)
            _job(Setup(target, "stream", cap=catalog.total_bytes - half))
            texts, capped_reads = _answer(home, OTHERS, tokens)
            said.add(tuple(texts))
            print(f"| {name} | {first_reads:,} | {capped_reads:,} |", flush=True)
            _go_back_to(home, spine)
    if len(said) != 1:
        raise SystemExit("The runs gave different texts.")


if __name__ == "__main__":
    main()
