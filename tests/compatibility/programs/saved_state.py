"""With `save`, leaves saved state. With `reuse`, goes on from it and also computes afresh."""

import json
import sys

from deltafin.client import load

CASES = {
    "granite": ("granite", "original"),
    "k3": ("kimi-k3", "original"),
    "k3, int8": ("kimi-k3", "int8"),
}
PROMPT = [(7 * n * n + n) % 400 + 10 for n in range(300)]


def answer(name, spine, prompt, backend="native", **settings):
    with load(name, spine=spine, backend=backend, draft="off", **settings) as model:
        reply = model.complete(prompt, max_new=8, logprobs=0).finish()
    return {
        "cached_tokens": reply.stats.cached_tokens,
        "ids": reply.output_ids,
        "logprobs": [each.logprob for each in reply.logprobs],
    }


def reuse(name, spine):
    # With the answer, since one-row passes may run other kernels than a prompt does.
    longer = PROMPT + answer(name, spine, PROMPT, saved_state="off")["ids"] + [11, 12]
    return {
        "from the release": answer(name, spine, longer),
        "from its own": answer(name, spine, longer),
        "fresh": answer(name, spine, longer, saved_state="off"),
    }


if sys.argv[1] == "save":
    results = {case: answer(*terms, PROMPT) for case, terms in CASES.items()}
else:
    results = {case: reuse(*terms) for case, terms in CASES.items()}
    results["granite"]["another back end"] = answer(*CASES["granite"], PROMPT[:40], backend="mlx")
print(json.dumps(results))
