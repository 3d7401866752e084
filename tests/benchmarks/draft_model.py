"""Granite with SmolLM2 drafting beside `--draft off`, in alternating order, with ids checked."""

import argparse
import statistics

from benchmarks.measuring import alternating, fresh_home, spread
from deltafin.client import load
from deltafin.client.drafts.length import DraftLength
from support.draft_models import Eager
from support.internals import shared_of
from support.real_drafter import find_smollm
from support.real_granite import find_granite

QUESTIONS = {
    "prose": "Explain how a drive stores data.",
    "code": "Write a Python function that merges two sorted lists.",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--memory", default="3GB")
    options = parser.parse_args()
    settings = {"draft": find_smollm(download=True), "memory": options.memory, "saved_state": 0}
    print(
        "| Case | Drafts | Tokens a pass | Tokens a second | Against off |\n|---|---|--:|--:|--:|"
    )
    with fresh_home(), load(find_granite(download=True), **settings) as model:
        shared = shared_of(model)
        small = shared.drafter
        ways = {
            "off": (None, DraftLength),
            "paced": (small, DraftLength),
            "always 4": (small, lambda: Eager(4)),
        }

        def answer(question, way):
            shared.drafter, shared.lengths = ways[way][0], ways[way][1]()
            messages = [{"role": "user", "content": question}]
            return model.chat(messages, max_new=options.tokens).finish()

        for case, question in QUESTIONS.items():
            ids, replies = answer(question, "off").output_ids, {way: [] for way in ways}
            for way in alternating(ways, options.rounds):
                replies[way].append(answer(question, way))
                if replies[way][-1].output_ids != ids:
                    raise SystemExit("The runs gave different ids.")
            count = len(ids) - 1
            rates = {way: [count / r.stats.decode_s for r in runs] for way, runs in replies.items()}
            for way, runs in replies.items():
                yields = statistics.mean(count / reply.stats.passes for reply in runs)
                ratio = statistics.median(rates[way]) / statistics.median(rates["off"])
                print(f"| {case} | {way} | {yields:.2f} | {spread(rates[way], 1)} | {ratio:.2f}x |")
        shared.drafter = small


if __name__ == "__main__":
    main()
