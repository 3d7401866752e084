"""What each host of a pool runs for a test: `python -m support.pool_tracer RUNS.json OUT.npz`."""

import json
import sys
from collections import Counter
from pathlib import Path

import numpy as np

from deltafin.client import load
from support.running import Notes, trace


def by_host(session) -> list[Counter]:
    """The bytes of weights that each host has used so far, by tier."""
    others = [session.by_host[host].copy() for host in range(2, session.host_share.hosts + 1)]
    return [session.delivered - sum(others, Counter()), *others]


def main(runs: list[dict], target: str) -> None:
    """Each run has `load`'s arguments, and a list of prompts with their numbers of steps."""
    logits, results = {}, []
    for number, run in enumerate(runs):
        notes = Notes()
        with load(**run["load"], observer=notes) as model:
            before = by_host(model._engine.session)
            traces = [trace(model, prompt, steps) for prompt, steps in run["prompts"]]
            used = [a - b for a, b in zip(by_host(model._engine.session), before, strict=True)]
        logits |= {f"{number}-{index}": each.logits for index, each in enumerate(traces)}
        ids = [each.ids for each in traces]
        results.append({"ids": ids, "bytes": used, "said": notes.informed + notes.warned})
    np.savez(target, **logits)
    print(json.dumps(results))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
