"""Projects real K3's speed on two Macs from the shares that `make bench` measured. No Mac ran."""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.results import load_results
from deltafin.daemon.cache.budget import headroom
from deltafin.daemon.jobs.setup_speed import LAYER_S, READ_S
from deltafin.tiers.system.machine import FILE_CACHE_SHARE

GB, GIB = 10**9, 2**30

# The checkpoint.
SPINES = {"original, packed": 82.9 * GB, "int8, lossy": 55 * GB}
"""The matrices that every token reads. The small tensors stay with the client."""
EXPERT, LAYERS, EXPERTS, TOP_K = 17_547_264, 92, 896, 16
HITS = {0: 0.0, 455: 0.150, 911: 0.243, 1367: 0.303, 1823: 0.340, 3647: 0.399, 7294: 0.426}
"""By the experts that the cache holds: `deltafin bench replay` on a trace of twelve K3 tokens."""

# Assumed.
DRIVE = 6 * GB
KEPT = 12 * GB
"""For the system and the client."""
MULTIPLYING = 200 * GB
"""Bytes of weights a second in decoding: half of a Max chip's memory bandwidth."""
PROMPT = 64


@dataclass(frozen=True)
class Mac:
    memory_gib: int
    drives: int


MACS = Mac(64, 1), Mac(128, 4)


@dataclass(frozen=True)
class Projection:
    pinned: float
    """The share of the spine that is in memory."""
    read: float
    """Bytes from the drives for a token."""
    reading_s: float
    multiplying_s: float
    overhead_s: float
    prompt_s: float

    @property
    def rates(self) -> tuple[float, float]:
        """Tokens a second, if reading and multiplying never overlap, and if they always do.

        The spine is read ahead, but an expert's read waits for its router.
        """
        times = self.reading_s, self.multiplying_s
        return 1 / (sum(times) + self.overhead_s), 1 / (max(times) + self.overhead_s)


def cache_of(memory_gib: int) -> float:
    """Once it is wired, beside as large a file cache as macOS insists on."""
    total = memory_gib * GIB
    return total - (KEPT + headroom(total) / 2) / (1 - FILE_CACHE_SHARE)


def overhead_s(read: float) -> float:
    """The engine's own, for a token that reads so many bytes."""
    return (LAYERS + 1) * LAYER_S + read / EXPERT * READ_S


def project(mac: Mac, spine: float, decode_share: float, prompt_share: float) -> Projection:
    """The spine gets the cache first."""
    cache, speed = cache_of(mac.memory_gib), mac.drives * DRIVE
    pinned = min(spine, cache)
    slots, routed = (cache - pinned) // EXPERT, LAYERS * TOP_K * EXPERT
    read = spine - pinned + routed * (1 - np.interp(slots, list(HITS), list(HITS.values())))
    reading_s, multiplying_s = read / speed / decode_share, (spine + routed) / MULTIPLYING
    touched = LAYERS * EXPERTS * EXPERT * (1 - (1 - TOP_K / EXPERTS) ** PROMPT)
    prompt_s = (spine - pinned + touched) / speed / prompt_share
    return Projection(pinned / spine, read, reading_s, multiplying_s, overhead_s(read), prompt_s)


def markdown(decode_share: float, prompt_share: float) -> str:
    lines = [
        f"Projected from {decode_share:.0%} for decoding and {prompt_share:.0%} for a prompt:",
        "",
        "| Mac | Spine | Of it in memory | Read for a token | Overhead | Tokens a second "
        f"| A {PROMPT}-token prompt |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    for mac in MACS:
        for name, spine in SPINES.items():
            each = project(mac, spine, decode_share, prompt_share)
            low, high = each.rates
            lines.append(
                f"| {mac.memory_gib} GB, {mac.drives} drive{'s' * (mac.drives > 1)} | {name} "
                f"| {each.pinned:.0%} | {each.read / GB:.0f} GB | {each.overhead_s:.2f} s "
                f"| {low:.2g} to {high:.2g} | {each.prompt_s:.0f} s |"
            )
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the results.json of `make bench`")
    path = parser.parse_args().results
    shares = {row.name: row.ratio for row in load_results(path).rows if not row.is_void}
    if not {"k3-decode", "k3-prompt"} <= set(shares):
        parser.error(
            f"{path} lacks K3's shares, or they are void: run `make bench BENCH_ARGS=k3` first"
        )
    print(markdown(shares["k3-decode"], shares["k3-prompt"]))


if __name__ == "__main__":
    main()
