"""Uses all that the release's library page lists, and prints the results as JSON.

Every line runs, and arguments are named, since documented.py reads this file to see what it uses.
"""

import hashlib
import json
import logging
import os
import sys
from pathlib import Path

from deltafin.client import (
    DeltafinError,
    ExpertStore,
    Model,
    Observer,
    Piece,
    Reply,
    load,
    replay,
    status,
)

HOME, OTHER_HOME, ADDRESS = sys.argv[1:]
os.environ["DELTAFIN_HOME"] = "unused"  # So that `home=` has to take effect.

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]
CALL = '<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}]'


class Notes(Observer):
    def __init__(self):
        self.called = set()

    def inform(self, text):
        self.called.add("inform")

    def warn(self, text):
        self.called.add("warn")

    def progress(self, label, done, total):
        self.called.add("progress")


class FirstInFirstOut:
    def __init__(self, slots, trace):
        self.slots, self.cached = slots, {}
        results["a policy's trace"] = [list(trace.layers), trace.experts, len(list(trace))]

    def use(self, layer, experts):
        self.cached.update(dict.fromkeys((layer, expert) for expert in experts))
        while len(self.cached) > self.slots:
            oldest = next(iter(self.cached))
            del self.cached[oldest]
            yield oldest


class NeverEvicts(FirstInFirstOut):
    def use(self, layer, experts):
        return []


def entry(each):
    return {"id": each.id, "text": each.text, "logprob": each.logprob}


def whole(reply):
    pieces = list(reply)
    stats = reply.stats
    return {
        "types": [isinstance(reply, Reply), all(isinstance(piece, Piece) for piece in pieces)],
        "pieces": [[p.text, p.reasoning, p.logprob and entry(p.logprob)] for p in pieces],
        "prompt_ids": reply.prompt_ids,
        "output_ids": reply.output_ids,
        "text": reply.text,
        "reasoning": reply.reasoning,
        "finish_reason": reply.finish_reason,
        "seed": reply.seed,
        "tool_calls": [[call.name, call.arguments] for call in reply.tool_calls],
        "logprobs": [entry(each) | {"top": list(map(entry, each.top))} for each in reply.logprobs],
        "profile": reply.profile,
        "stats": {
            "seconds": stats.prefill_s + stats.decode_s,
            "counts": stats.passes + stats.cached_tokens + stats.drafted + stats.accepted,
            "bytes": stats.bytes,
        },
    }


def routes_of(reply):
    routes = reply.finish().routes
    return {"layers": routes.layers, "ids": routes.ids.tolist(), "weights": routes.weights.tolist()}


def is_refused(call):
    try:
        call()
    except DeltafinError:
        return True
    return False


def answers(model):
    found = {"is a model": isinstance(model, Model), "machine": model.description}
    # First, so that the trace begins with a prompt that no saved state shortens.
    found["routes"] = [
        routes_of(model.complete("Hello", max_new=4, routes=True)),
        routes_of(model.chat(MESSAGES, max_new=2, routes=True)),
    ]
    found["a wrong option"] = is_refused(lambda: model.complete("Hi", logprobs=21))
    found["a wrong id"] = is_refused(lambda: model.complete([10**6]))
    found["a wrong role"] = is_refused(lambda: model.chat([{"role": "king", "content": "Hi"}]))
    found["chat"] = whole(model.chat(messages=MESSAGES, max_new=8, logprobs=20))
    found["ids"] = whole(model.complete(prompt=[40, 41, 42], max_new=8, logprobs=0))
    found["default length"] = model.complete("One, two,").finish().output_ids

    text = whole(model.complete("Once", max_new=12, temperature=1.5, top_p=0.9, seed=1))
    chat = whole(model.chat(MESSAGES, max_new=12, temperature=1.5, top_p=0.9, seed=2, effort="off"))
    found["sampled"] = [text, chat]
    found["resumed"] = [
        whole(model.complete("Once", max_new=6, resume=text["output_ids"][:3], logprobs=1)),
        whole(model.chat(MESSAGES, max_new=6, resume=chat["output_ids"][:3])),
    ]
    sampling = {"max_new": 12, "temperature": 1.5, "top_p": 0.9}
    found["stopped"] = [
        whole(model.complete("Once", stop=text["text"][-3:], seed=1, **sampling)),
        whole(
            model.chat(MESSAGES, stop=["?!", chat["text"][-3:]], seed=2, effort="off", **sampling)
        ),
    ]
    found["tools"] = whole(model.chat(MESSAGES, max_new=4, tools=TOOLS, tool_choice="auto"))
    found["at once"] = list(map(whole, [model.complete(t, max_new=5) for t in ("Red", "Green")]))

    reply = model.complete("Stop me", max_new=100)
    first = next(reply).text
    reply.close()
    found["closed"] = [first, reply.finish_reason]
    return found


def experts(store):
    def digests(tensors):
        return {
            name: [str(v.dtype), v.shape, v.flags.writeable, hashlib.sha256(v).hexdigest()]
            for name, v in tensors.items()
        }

    layer = store.layers[-1]
    with store.experts(layer=layer, ids=[0, 7]) as leased:
        found = {"layers": store.layers, "leased": {n: digests(leased[n]) for n in leased}}
    stream = store.stream(layer=layer, ids=range(store.experts_per_layer))
    found["streamed"] = {number: digests(tensors) for number, tensors in stream}
    found["a wrong layer"] = is_refused(lambda: list(store.stream(99, [0])))
    return found


results, notes = {}, Notes()
results["a wrong model"] = is_refused(lambda: load("no such model", home=HOME))

with load(
    model="kimi-k3",
    memory="300MB",  # The daemon has another size, which is a warning.
    backend="native",
    spine="original",
    draft="off",
    saved_state="10MB",
    prefetch=False,
    trace="sync",
    trace_path=Path("library-trace.jsonl"),
    home=HOME,
    store="local",
    observer=notes,
) as k3:
    results["k3"] = answers(k3)
    results["thinking"] = whole(k3.chat(MESSAGES, max_new=16, effort="low", think_budget=2))
    # The release only writes these into the prompt, so enforcing them may change the answer.
    results["prompts"] = [
        k3.chat(MESSAGES, max_new=1, tools=TOOLS, tool_choice="required").finish().prompt_ids,
        k3.chat(MESSAGES, max_new=1, response_format={"type": "json_object"}).finish().prompt_ids,
    ]
results["observer"] = sorted(notes.called)

logged = []
logging.getLogger("deltafin").setLevel(logging.INFO)
logging.getLogger("deltafin").addFilter(logged.append)
granite = load("granite", home=HOME)
results["logs"] = bool(logged)
results["granite"] = answers(granite)
# Random weights call no tool, so the call is given as the answer's beginning.
call_ids = granite.complete(CALL.removeprefix("<|tool_call|>"), max_new=1).finish().prompt_ids
added = json.loads(Path("granite-files/tokenizer.json").read_text())["added_tokens"]
ids = {token["content"]: token["id"] for token in added}
call_ids = [ids["<|tool_call|>"], *call_ids]
results["call"] = whole(granite.chat(MESSAGES, tools=TOOLS, resume=call_ids, max_new=len(call_ids)))
granite.close()

with load("granite", home=OTHER_HOME, store=ADDRESS) as remote:
    results["remote"] = whole(remote.complete("Hello", max_new=4, logprobs=2))

with ExpertStore.connect(model="kimi-k3", memory="200MB", home=HOME) as store:
    results["k3's experts"] = experts(store)
with ExpertStore.connect("granite", home=OTHER_HOME, store=ADDRESS) as store:
    results["granite's experts"] = experts(store)

policies = "deltafin", "lru", "belady", FirstInFirstOut
results["replay"] = [replay(trace="given-trace.jsonl", slots=12, policy=p) for p in policies]
results["a wrong policy"] = is_refused(lambda: replay("given-trace.jsonl", 2, NeverEvicts))
results["status"] = status(home=HOME)
print(json.dumps(results))
