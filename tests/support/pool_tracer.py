"""What each host of a pool runs for a test: `python -m support.pool_tracer FOLDER`."""

import json
import sys
from collections import Counter
from pathlib import Path

import numpy as np

from deltafin.client import load
from deltafin.tiers.errors import PoolError, StoreError
from support.internals import engine_of
from support.prompts import in_short_chunks
from support.running import Notes, trace


def by_host(store) -> list[Counter]:
    """The bytes of weights that each host has used so far, by tier."""
    others = [store.by_host[host].copy() for host in range(2, store.host_share.hosts + 1)]
    return [store.delivered - sum(others, Counter()), *others]


def persistent_trace(model, prompt, steps, failures: list[str]):
    while True:
        try:
            return trace(model, prompt, steps)
        except (StoreError, KeyboardInterrupt) as error:
            if isinstance(error, PoolError) or len(failures) > 20:
                raise
            failures.append(repr(error))


def main(folder: Path) -> None:
    """Each run has `load`'s arguments, and a list of prompts with their numbers of steps."""
    logits, results = {}, []
    for number, run in enumerate(json.loads((folder / "runs.json").read_text())):
        notes, failures = Notes(), []
        with load(**run["load"], observer=notes) as model:
            before = by_host(engine_of(model).store)
            traces = [persistent_trace(model, *each, failures) for each in run["prompts"]]
            whole = [
                in_short_chunks(model).complete(prompt, max_new=2, logprobs=2).finish().logprobs
                for prompt in run.get("long", ())
            ]
            used = [a - b for a, b in zip(by_host(engine_of(model).store), before, strict=True)]
        logits |= {f"{number}-{index}": each.logits for index, each in enumerate(traces)}
        ids = [each.ids for each in traces]
        said = notes.informed + notes.warned
        results.append({"ids": ids, "bytes": used, "said": said, "failures": failures})
        results[-1] |= {"long": repr(whole)}
    np.savez(folder / "logits.npz", **logits)
    print(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
