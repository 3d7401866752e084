"""`deltafin bench`."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from deltafin.cli.shell.interrupts import exit_on_interrupt
from deltafin.cli.shell.output import print_json
from deltafin.cli.shell.progress import Terminal
from deltafin.tiers.sizes import format_size

if TYPE_CHECKING:
    from deltafin.client.diagnostics.bench import Bench


def show_bench(flags: dict[str, str | None], tokens: int | None, as_json: bool) -> None:
    terminal = Terminal(estimates=True)
    with exit_on_interrupt(terminal.end_progress, at_once=True), terminal:
        from deltafin.client.diagnostics.bench import run_bench
        from deltafin.daemon.settings import load_settings

        bench = run_bench(load_settings(**flags), tokens, terminal)
    if as_json:
        print_json(asdict(bench))
        return
    for label, text in _lines(bench):
        print(f"{label:<10}{text}")
    print(f"\n{bench.limit.sentence if bench.limit else bench.note}")


def _lines(bench: "Bench") -> Iterator[tuple[str, str]]:
    yield "Processor", bench.machine["processor"]
    yield "Memory", f"{format_size(bench.memory_speed)}/s"
    for name, speed in bench.drive_speeds.items():
        yield "Drive", f"{format_size(speed)}/s, {name}"
    if len(bench.drive_speeds) > 1 and bench.drives_together:
        yield "Drives", f"{format_size(bench.drives_together)}/s together"
    if (decoding := bench.decoding) and (limit := bench.limit):
        yield "Model", f"{bench.model}, with the {bench.machine['spine']} spine"
        sizes = decoding.bytes_per_token.items()
        yield "A token", ", ".join(f"{format_size(n)} from {tier}" for tier, n in sizes if n)
        yield "Decoding", f"{_speed(decoding.tokens_per_s)}, over {decoding.tokens}, without drafts"
        share = decoding.overhead_s * decoding.tokens_per_s
        yield "Overhead", f"{1000 * decoding.overhead_s:.3g} ms of a token, or {share:.0%}"
        source = "the drives" if limit.set_by == "drive" else "memory bandwidth"
        yield "Limit", f"{_speed(limit.tokens_per_s)}, set by {source}"
        yield "Reached", f"{limit.share:.0%} of the limit"


def _speed(rate: float) -> str:
    if rate < 1:
        return f"{rate:.2g} tokens a second ({1 / rate:.1f} s each)"
    return f"{rate:,.1f} tokens a second"
