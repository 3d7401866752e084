"""`deltafin bench replay`."""

from pathlib import Path

from deltafin.cli.shell.arguments import announced_settings
from deltafin.cli.shell.output import print_json, say
from deltafin.cli.shell.progress import Terminal
from deltafin.tiers.errors import InputError
from deltafin.tiers.installed.names import find_model
from deltafin.tiers.sizes import format_size, parse_size
from deltafin.warmer.replaying import POLICIES, replay
from deltafin.warmer.workload import expert_bytes, load_workload, telling_sizes

_TITLES = {"deltafin": "Deltafin", "lru": "per-layer LRU", "belady": "Belady"}


def show_replay(
    path: str, slots: list[int], sizes: list[str], model: str | None, as_json: bool
) -> None:
    home, wanted = announced_settings().home, [parse_size(size) for size in sizes]
    trace = load_workload(Path(path).expanduser(), model and find_model(home, model).name)
    each = expert_bytes(home, trace)
    if wanted and not each:
        raise InputError(
            "The size of this trace's experts is not known: use --slots, "
            "or name an installed model with --model."
        )
    slots = sorted({*slots, *(size // (each or 1) for size in wanted)}) or telling_sizes(trace)
    start = "The first " if trace.is_cut else ""
    say(
        f"{start}{len(trace.ids):,} uses of {trace.distinct:,} experts in {len(trace.layers)} "
        "layers. Simulated hits, from an empty cache and without prefetch:"
    )
    rates: dict[int, dict[str, float]] = {count: {} for count in slots}
    with Terminal(estimates=True) as terminal:
        for done, count in enumerate(slots):
            terminal.progress("Replaying", done, len(slots))
            rates[count] = {policy: replay(trace, count, policy) for policy in POLICIES}
    if as_json:
        rows = [{"slots": n, "bytes": each and n * each} | rates[n] for n in slots]
        print_json({"uses": len(trace.ids), "is_cut": trace.is_cut, "sizes": rows})
        return
    table = [["slots", "memory" if each else "", *_TITLES.values()]]
    for count, rate in rates.items():
        memory = format_size(count * each) if each else ""
        table.append([f"{count:,}", memory, *(f"{rate[policy]:.1%}" for policy in _TITLES)])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print(
            "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True) if width)
        )
    if each:
        say("This is memory for experts, which get what the spine leaves of --memory.")
