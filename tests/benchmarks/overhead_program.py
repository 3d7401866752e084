"""Decodes when told to, in any release: it uses only the documented library.

The arguments are a model, a back end, and the cache's size or `auto`. Each line of its input
has a prompt's ids and a count of tokens, and is answered by a line with what was measured.
"""

import json
import sys
import time

import psutil

from deltafin.client import load, status


def daemon_state():
    daemon = status()["daemon"]
    return daemon["units_read"].get("drive", 0), sum(psutil.Process(daemon["pid"]).cpu_times()[:2])


def decode(model, prompt, tokens):
    """The prompt and the first two tokens do not count. Nor does the last, which ends the reply."""
    started = time.perf_counter()
    reply, marks, prompt_s = model.complete(prompt, max_new=tokens + 3), [], None
    for _ in reply:
        made, now = len(reply.output_ids), time.perf_counter()
        prompt_s = prompt_s or now - started
        if (not marks and made >= 2) or (len(marks) == 1 and made >= tokens + 2):
            marks.append((made, now, *daemon_state(), time.perf_counter()))
    (first, _, reads, cpu_s, began), (last, ended, later_reads, later_cpu_s, _) = marks
    count = last - first
    return {
        "ids": reply.output_ids,
        "prompt_s": prompt_s,
        "seconds": (ended - began) / count,
        "reads": (later_reads - reads) / count,
        "daemon_s": (later_cpu_s - cpu_s) / count,
    }


if __name__ == "__main__":
    name, backend, memory = sys.argv[1:]
    with load(name, backend=backend, memory=memory, draft="off", saved_state="off") as model:
        for line in sys.stdin:
            print(json.dumps(decode(model, *json.loads(line))), flush=True)
