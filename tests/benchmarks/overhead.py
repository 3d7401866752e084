"""The engine's own overhead: the thin K3 in this checkout and in the first release, by turns.

A token of it has as many layers, matrices, units and reads as one of real K3, and moves only
200 MB. So its time is what no drive and no GPU can take away.
"""

import argparse
import collections
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from benchmarks.measuring import alternating, fresh_home
from benchmarks.results import Row, markdown
from deltafin.tiers.catalog.payload import rooms, slot_size
from deltafin.tiers.catalog.units import Kind
from support import k3_plan, released
from support.checkpoints import make_k3
from support.hub import LocalHub
from support.running import catalog_of

REPO = "test/thin-k3"
TOKENS = 12
BASELINE = f"commit `{released.RELEASED[:7]}`"
PROGRAM = Path(__file__).with_name("overhead_program.py")
# In about one random text of eight, two experts tie within rounding at some router, and then even
# one release answers differently with AVX2 and AVX-512. In these, none are closer than 2e-6.
PROMPTS = (
    [97, 175, 243, 166],
    [161, 139, 143, 239],
    [65, 157, 195, 98],
    [103, 7, 1, 31],
    [78, 10, 19, 4],
    [128, 155, 248, 186],
    [100, 219, 141, 8],
)


class Case(NamedTuple):
    title: str
    target: float
    spine: float | None = None
    """The share of it that the cache has room for. With None it holds everything."""
    is_installed: bool = False


CASES = {
    "thin-memory": Case("Thin K3, all in memory", 5.0),
    "thin-in-place": Case("Thin K3, experts read in place", 4.0, 1.0),
    "thin-installed": Case("Thin K3, experts installed", 4.0, 1.0, is_installed=True),
    "thin-streamed": Case("Thin K3, half of the spine streamed too", 4.0, 0.5),
}
ROWS = tuple(f"{name}{end}" for name in CASES for end in ("", "-daemon"))


def thin_k3(data: Path) -> Path:
    folder = data / "thin-k3"
    if not (folder / "config.json").exists():  # It is written last.
        print("Writing the thin K3, 1.7 GB.", file=sys.stderr)
        make_k3(folder, **k3_plan.THIN)
    return folder


def memory_for(folder: Path, case: Case) -> list[str]:
    """For the checkout and then the baseline. With the whole spine, 4% of the experts fit.

    The checkout's pinned units have fitted slots, so with as much memory it would read less.
    """
    if case.spine is None:
        return ["auto", "auto"]
    catalog = catalog_of(folder)
    spine, size = rooms(catalog)[catalog.of_kind(Kind.MATRIX)], slot_size(catalog)
    experts = len(catalog.of_kind(Kind.EXPERT)) // 25 * size if case.spine == 1 else 0
    return [f"{int(whole * case.spine) + experts}B" for whole in (spine.sum(), len(spine) * size)]


@contextlib.contextmanager
def _side(installation: released.Installation, home: Path, variables: dict[str, str], *arguments):
    """Gives a function that decodes once. The model stays loaded between its calls."""
    variables = released.environment() | variables | {"DELTAFIN_HOME": str(home)}
    if installation is released.CHECKOUT:
        variables["DELTAFIN_PACK"] = "off"  # Or it would pin more, and have fewer reads to make.
    line = [installation.python, "-P", PROGRAM, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def decode(prompt, tokens):
        print(json.dumps([prompt, tokens]), file=child.stdin, flush=True)
        return json.loads(child.stdout.readline() or sys.exit(f"{PROGRAM.name} failed."))

    try:
        with subprocess.Popen(line, env=variables, **pipes) as child:
            yield decode
    finally:
        subprocess.run(
            installation.command("deltafind", "stop"), env=variables, capture_output=True
        )


def _install(folder: Path, hub: LocalHub, homes: list[Path]) -> None:
    """Once. Both sides then read the very same unit files."""
    hub.publish(REPO, folder)
    variables = released.environment() | {"DELTAFIN_HOME": str(homes[0]), "HF_ENDPOINT": hub.url}
    for line in (("deltafin", "setup", REPO, "--full"), ("deltafind", "stop")):
        command = released.install().command(*line)
        subprocess.run(command, env=variables, check=True, stdout=subprocess.DEVNULL)

    def link_or_copy(source, target):
        (os.link if source.endswith(".unit") else shutil.copy2)(source, target)

    ignored = shutil.ignore_patterns("run")
    shutil.copytree(homes[0], homes[1], copy_function=link_or_copy, ignore=ignored)


def measure(
    folder: Path,
    memories: list[str],
    prompts: list[list[int]],
    tokens: int,
    backend: str = "native",
    is_installed: bool = False,
):
    """For the checkout and then the baseline, the figures of each prompt but the first."""
    installations = released.CHECKOUT, released.install()
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder.parent)))
        homes, variables = [root / "ours", root / "theirs"], {}
        if is_installed:
            hub = stack.enter_context(LocalHub())
            _install(folder, hub, homes[::-1])
            variables = {"HF_ENDPOINT": hub.url}
        arguments = REPO if is_installed else folder, backend
        sides = {
            stack.enter_context(_side(installation, home, variables, *arguments, memory)): []
            for installation, home, memory in zip(installations, homes, memories, strict=True)
        }
        for decode in alternating(sides, len(prompts)):
            sides[decode].append(decode(prompts[len(sides[decode])], tokens))
    ours, theirs = sides.values()
    if [run["ids"] for run in ours] != [run["ids"] for run in theirs]:
        raise SystemExit(f"The ids of {folder.name} differ from those of {BASELINE}.")
    return ours[1:], theirs[1:]


def rows(folder: Path, name: str, rounds: int, backend: str = "native") -> list[Row]:
    case = CASES[name]
    # In memory, each round repeats one text, so that every expert of it is there.
    prompts = [PROMPTS[turn % len(PROMPTS) if case.spine else 0] for turn in range(rounds + 1)]
    sides = measure(folder, memory_for(folder, case), prompts, TOKENS, backend, case.is_installed)
    ours, theirs = ([1 / run["seconds"] for run in runs] for runs in sides)
    reads = [statistics.median(run["reads"] for run in runs) for runs in sides]
    checked = "The ids are equal. Reads a token: {:,.0f}, and {:,.0f} before.".format(*reads)
    found = [
        Row(
            name=name,
            title=case.title,
            unit="tokens a second",
            ours=ours,
            peers={BASELINE: theirs},
            target=case.target if backend == "native" else None,
            checked=checked,
        )
    ]
    if case.spine == 1:
        ours, theirs = ([1e6 * run["daemon_s"] / run["reads"] for run in runs] for runs in sides)
        found.append(
            Row(
                name=f"{name}-daemon",
                title=f"{case.title}, the daemon's CPU",
                unit="µs a read",
                ours=ours,
                peers={BASELINE: theirs},
                target=0.2,
                is_time=True,
                checked="User and system time of all its threads.",
            )
        )
    return found


def count_nodes(folder: Path, tokens: int = 2, splits_norms: bool = False) -> dict[str, float]:
    """A token's MLX nodes, launches and waits on the Metal path, with its stand-in."""
    import mlx.core as mx

    from deltafin.client import load
    from support.gpus import GraphCount, switch_metal_on
    from support.internals import engine_of, forward

    graphs, total = GraphCount(), collections.Counter()
    with contextlib.ExitStack() as stack:
        switch_metal_on(lambda *target: stack.enter_context(mock.patch.object(*target)))
        stack.enter_context(mock.patch.object(mx.fast, "metal_kernel", graphs.metal_kernel))
        stack.callback(mx.disable_compile)
        engine = engine_of(stack.enter_context(load(folder, backend="mlx")))
        if not splits_norms:
            stack.enter_context(mock.patch.object(mx.fast, "rms_norm", graphs.rms_norm))
        for is_counted in (False, False, True):  # Until all is in memory, and nothing is guessed.
            state = engine.network.make_cache()
            forward(engine, [5], state)
            for token in range(tokens):
                with graphs.counting() as counts:
                    forward(engine, [7 + token], state)
                total.update(counts if is_counted else {})
    return {name: count / tokens for name, count in total.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder in which the thin K3 is kept")
    parser.add_argument("cases", nargs="+", choices=[*CASES, "nodes"])
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--backend", default="native")
    options = parser.parse_args()
    folder = thin_k3(options.data.resolve())
    for name in options.cases:
        if name == "nodes":
            with fresh_home():
                print("A token on Metal's stand-in:", count_nodes(folder))
                print("With norms in the CPU's many nodes:", count_nodes(folder, splits_norms=True))
        else:
            print(markdown(rows(folder, name, options.rounds, backend=options.backend)), flush=True)


if __name__ == "__main__":
    main()
