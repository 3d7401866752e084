"""Deltafin beside its peers and the machine's limits: the table of docs/performance.md.

It needs an idle machine with 8 GB of free memory, and:
- for llama.cpp: cmake, a C++ compiler, and PyPI for its source, which is built once;
- for `oversized`: 35 GB of disk, and either no swap or leave to lock memory (`ulimit -l`);
- for `thin`: a clone with its history, and 4 GB of disk;
- for `k3`: fio, and 22 GB of disk while it runs.
Inputs are kept in --data, which may be deleted at any time between runs.
"""

import argparse
import contextlib
import importlib.util
import itertools
import signal
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

from platformdirs import user_cache_path

from benchmarks import k3_shaped, k3_targets, overhead
from benchmarks.granite import Granite
from benchmarks.measuring import require_fio
from benchmarks.results import Results, Row, load_results, markdown
from benchmarks.start_up import start_up
from deltafin.client.machine import describe_machine
from deltafin.tiers.errors import DeltafinError
from support.released import NoHistoryError

ROWS = {name: (name,) for name in ("decode", "copy", "prompt", "depth", "oversized")} | {
    "thin": overhead.ROWS,
    "k3": ("k3-decode", "k3-prompt"),
    "start-up": ("status-daemon", "status", "help"),
    "stock": ("stock-3GB", "stock-600MB"),
}
"""Each case's, in the table's order."""
CASES = [name for name in ROWS if name != "stock"]
"""Those that run by default."""


def k3_rows(folder: Path | None, data: Path) -> list[Row]:
    with contextlib.nullcontext(folder) if folder else k3_shaped.temporary("filled", data) as made:
        found = k3_targets.targets(made)
    is_drive = statistics.median(found.drive_s) > statistics.median(found.kernels_s)
    tighter = "the drive's limit" if is_drive else "the kernels' limit"
    same = "The ids are the same in every run."
    plain = statistics.median(map(max, itertools.pairwise(found.fio_plain)))
    of_plain = statistics.median(found.decode) / plain
    return [
        Row(
            name="k3-decode",
            title="K3-shaped, `--memory 2GB`, decode",
            unit="GB/s from the drive",
            ours=[rate / 1e9 for rate in found.decode],
            peers={"`fio`": [max(around) / 1e9 for around in itertools.pairwise(found.fio)]},
            target=0.75,
            details=found._asdict(),
            is_share=True,
            checked=f"{same} It is {of_plain:.0%} of `fio` on small pages, {plain / 1e9:.2f} GB/s.",
        ),
        Row(
            name="k3-prompt",
            title="K3-shaped, 64-token prompt",
            unit="tokens a second",
            ours=[64 / seconds for seconds in found.prompt_s],
            peers={tighter: [64 / seconds for seconds in map(max, found.drive_s, found.kernels_s)]},
            target=0.70,
            is_share=True,
            checked=same,
        ),
    ]


def thin_rows(data: Path, rounds: int) -> list[Row]:
    folder = overhead.thin_k3(data)
    return [row for name in overhead.CASES for row in overhead.rows(folder, name, rounds)]


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"by default {', '.join(CASES)}; also stock")
    add("--rounds", type=int, default=4, help="turns of each engine; the slow cases take two")
    add("--data", type=Path, default=user_cache_path("deltafin-bench"), help="%(default)s")
    add("--llama", type=Path, help="where llama.cpp's source and build are, or go; DATA/llama")
    add("--k3", type=Path, help="a filled checkpoint that benchmarks.k3_shaped made")
    add("--out", type=Path, default=Path("build/bench"), help="for the results; %(default)s")
    add("--prepare", action="store_true", help="only build llama.cpp and make the cases' inputs")
    options = parser.parse_args()
    options.cases = options.cases or CASES
    if unknown := set(options.cases) - set(ROWS):
        parser.error(f"there is no case {unknown.pop()}: choose from {', '.join(ROWS)}")
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if not options.prepare:
        require_fio(options.cases, "k3")
    return options


def _record(out: Path, case: str, rows: list[Row]) -> None:
    """Replaces the case's rows. Those of other cases stay as an earlier run left them."""
    path = out / "results.json"
    for row in rows:
        row.when = time.strftime("%Y-%m-%d %H:%M")
    others = [
        row
        for row in (load_results(path).rows if path.exists() else [])
        if row.name not in ROWS[case]
    ]
    order = list(itertools.chain(*ROWS.values()))
    rows = sorted([*others, *rows], key=lambda row: order.index(row.name))
    Results(describe_machine(), rows).save(path)
    (out / "results.md").write_text(markdown(rows) + "\n")


def measure(cases: dict[str, Callable[[], list[Row]]], out: Path) -> list[str]:
    """Gives the cases that failed."""
    failed = []
    for name, case in cases.items():
        print(f"{time.strftime('%X')} {name}", file=sys.stderr, flush=True)
        _record(out, name, [])  # So that no failure leaves an older figure in its place.
        try:
            rows = case()
        except (SystemExit, DeltafinError, OSError, NoHistoryError, k3_shaped.CannotWrite) as error:
            failed.append(name)
            print(f"The case {name} failed: {error}", file=sys.stderr)
        else:
            _record(out, name, rows)
    return failed


def main():
    options = _options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that `kill` cleans up too.
    data, out = options.data.resolve(), options.out
    for folder in (data, out):
        folder.mkdir(parents=True, exist_ok=True)
    granite = Granite(data, (options.llama or data / "llama").resolve(), options.rounds)
    if options.prepare:
        return granite.prepare(options.cases)
    others = {"k3": lambda: k3_rows(options.k3, data), "start-up": start_up}
    others["thin"] = lambda: thin_rows(data, options.rounds)
    cases = {name: others.get(name) or getattr(granite, name) for name in options.cases}
    failed, rows = measure(cases, out), load_results(out / "results.json").rows
    print(markdown([row for row in rows if any(row.name in ROWS[name] for name in cases)]))
    if importlib.util.find_spec("matplotlib"):
        from benchmarks.chart import draw

        draw(rows, out / "performance.svg")
    else:
        print("There is no chart without matplotlib, of the `bench` extra.", file=sys.stderr)
    print(f"The results are in {out}.", file=sys.stderr)
    return f"Failed, and left out: {', '.join(failed)}." if failed else None


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("Interrupted. The finished cases and inputs are kept.")
