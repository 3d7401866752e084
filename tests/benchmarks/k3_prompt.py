"""A long prompt at K3's real width: measured on four layers, and projected for all 93."""

import argparse
import contextlib
import random

from benchmarks import k3_shaped
from benchmarks.measuring import fresh_home
from benchmarks.projection import DRIVE, EXPERT, EXPERTS, GB, LAYERS, MACS, SPINES, cache_of
from deltafin.client import load
from deltafin.client.engine.prompt_plan import PromptRoom, whole_within
from deltafin.client.families import kimi_k3
from deltafin.tiers.sizes import format_size
from support import k3_plan
from support.internals import engine_of
from support.running import Notes, catalog_of

TOKENS, CHUNK = 20_000, 4096
WEIGHTS = 53.3e9 + LAYERS * 16 * 3 * 3584 * 3072
"""That a prompt's row is multiplied by: the spine without the head, and its experts."""
SCORE = 24 * 96 * 2 * (576 + 512)
"""Operations of all MLA layers for a pair of positions."""
DRIVE_SHARE = 0.75
"""As measured for a short prompt."""
OPERATIONS = 10e12
"""A second, in float32. It is assumed."""


def project():
    config = {"text_config": k3_plan.plan_config(k3_plan.REAL), "model_type": "kimi_k3"}
    footprint = kimi_k3.FAMILY.footprint(kimi_k3.FAMILY.stock(config), None)
    computing_s = (2 * WEIGHTS * TOKENS + SCORE * TOKENS**2 / 2) / OPERATIONS
    spine, experts = SPINES["original, packed"], LAYERS * EXPERTS * EXPERT
    print(f"Computing takes {computing_s / 60:.1f} minutes.")
    for mac in MACS:
        cache, speed = cache_of(mac.memory_gib), mac.drives * DRIVE * DRIVE_SHARE
        space = PromptRoom(int(cache), 1 << 40, None, 75 * EXPERT)
        plan = whole_within(footprint, TOKENS, CHUNK, TOKENS, 0, space)
        once = spine + experts
        chunked = -(-TOKENS // CHUNK) * (once - min(spine, cache))
        print(f"{mac}: borrows {format_size(plan.size)}, file {format_size(plan.file_size)}")
        for name, size in (("whole", once), ("in chunks", chunked)):
            low, high = max(computing_s, size / speed), computing_s + size / speed
            print(f"  {name}: {size / GB / 1000:.2f} TB, {low / 60:.0f} to {high / 60:.0f} minutes")


def measure(folder, tokens, backend):
    rng, size, ids = random.Random(0), catalog_of(folder).total_bytes, set()
    prompt = [rng.randrange(1000, 150_000) for _ in range(tokens)]
    with fresh_home(), load(folder, memory="2GB", backend=backend, observer=Notes()) as model:
        plan = engine_of(model).memory_plan
        wholes = plan._wholes
        for is_whole in (True, False, False, True):
            plan._wholes = wholes if is_whole else [0, 0]  # As if the model were in the cache.
            reply = model.complete(prompt, max_new=1).finish()
            ids.add(tuple(reply.output_ids))
            read = reply.stats.bytes["drive"] / size
            name = "whole" if is_whole else "in chunks"
            print(f"{name}: {reply.stats.prefill_s:.1f} s, {read:.2f} times the model", flush=True)
        print(*model.observer.informed, sep="\n")
    assert len(ids) == 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", type=int, metavar="TOKENS", help="needs 22 GB of disk")
    parser.add_argument("--k3", help="a checkpoint to reuse")
    parser.add_argument("--backend", default="auto")
    arguments = parser.parse_args()
    if not arguments.measure:
        project()
        return
    with contextlib.ExitStack() as stack:
        folder = arguments.k3 or stack.enter_context(k3_shaped.temporary("filled"))
        measure(folder, arguments.measure, arguments.backend)


if __name__ == "__main__":
    main()
