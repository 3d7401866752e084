"""The server's tokens a second beside the library's, on the real Granite, in ABBA order.

Each figure is a whole request as its caller sees it, prompt included. The server is the real
command, and its client streams on the same cores. Every text is checked against the library's.
"""

import argparse
import statistics
import subprocess
import time

import httpx

from benchmarks.measuring import fresh_home, spread
from deltafin.client import load
from support.real_granite import find_granite
from support.running import command, started
from support.serving import CHAT, events_of, joined, user

MESSAGES = user("Write a long story about a lighthouse keeper.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="Each is A, B, B, A.")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--memory", default="3GB")
    options = parser.parse_args()
    folder = find_granite(download=True)
    line = command("deltafin", "serve", "--model", folder, "--port", 0, "--memory", options.memory)
    with (
        fresh_home(),
        load(folder, memory=options.memory) as model,
        fresh_home(),  # A daemon each, or the two would share the leases that a client may keep.
        started(line, stderr=subprocess.PIPE, text=True) as child,
    ):
        said = next(text for text in child.stderr if text.startswith("Serving"))
        url = said.partition(" at ")[2].partition("/v1")[0]
        http = httpx.Client(base_url=url, timeout=120, trust_env=False)
        texts, stops = set(), (f"<never {number}>" for number in range(10**6))

        def library():
            reply = model.chat(MESSAGES, max_new=options.tokens, stop=next(stops))
            return "".join(piece.text for piece in reply), len(reply.output_ids)

        def server():
            # Another stop each time, or the server would answer from memory.
            body = {"messages": MESSAGES, "max_tokens": options.tokens, "stop": next(stops)}
            body |= {"stream": True, "stream_options": {"include_usage": True}}
            chunks = events_of(http.post(CHAT, json=body).text)
            assert not chunks[-1]["usage"]["prompt_tokens_details"]["cached_tokens"]
            return joined(chunks), chunks[-1]["usage"]["completion_tokens"]

        def speed(run):
            start = time.perf_counter()
            text, tokens = run()
            texts.add(text)
            return tokens / (time.perf_counter() - start)

        speed(library), speed(server)
        rounds = []
        for _ in range(options.rounds):
            rounds.append([speed(run) for run in (library, server, server, library)])
            print(*(f"{each:.1f}" for each in rounds[-1]), flush=True)
    if len(texts) != 1:
        raise SystemExit("The runs gave different texts.")
    ratios = [(b1 + b2) / (a1 + a2) for a1, b1, b2, a2 in rounds]
    a, b = (statistics.median(r[i] for r in rounds for i in pair) for pair in ((0, 3), (1, 2)))
    print(f"The server against the library: {spread(ratios, 3)} (target 0.95); ", end="")
    print(f"{b:.1f} against {a:.1f} tokens a second")


if __name__ == "__main__":
    main()
