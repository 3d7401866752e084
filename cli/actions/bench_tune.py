"""`deltafin bench --tune`."""

from collections.abc import Iterator
from dataclasses import asdict

from deltafin.cli.shell.output import print_json
from deltafin.cli.shell.progress import Terminal
from deltafin.client.diagnostics.doctor import for_report
from deltafin.client.diagnostics.trials import run_tuning, spelled
from deltafin.client.diagnostics.tuning import Tuning
from deltafin.daemon.settings import load_settings, save_settings


def show_tuning(
    flags: dict[str, str], tokens: int | None, minutes: float, saves: bool, as_json: bool
) -> None:
    settings = load_settings(**flags)
    with Terminal() as terminal:
        tuning = run_tuning(settings, flags, tokens, minutes, terminal)
        if as_json:
            found = {"tokens": tuning.start.tokens, "tokens_per_s": tuning.start.tokens_per_s}
            attempts = [asdict(attempt) for attempt in tuning.attempts]
            more = {"attempts": attempts, "winners": tuning.winners}
            print_json({"machine": tuning.start.machine} | found | more)
        else:
            print(for_report("\n".join(_lines(tuning))), flush=True)
        if saves and tuning.winners:
            overriding = save_settings(settings.home, tuning.winners)
            terminal.inform(f"Saved in {settings.home.config}.")
            for name in overriding:
                terminal.warn(f"{name} is set, and holds in place of what was saved.")
        elif tuning.winners:
            terminal.inform(
                f"Nothing was saved: put them into {settings.home.config}, or use --save."
            )


def _lines(tuning: Tuning) -> Iterator[str]:
    start = tuning.start
    yield from (f"- {name}: {value}" for name, value in start.machine.items())
    yield f"- tokens: {start.tokens} to fill the cache, then {start.tokens} timed"
    rows = [("Setting", "Tokens a second", "Against the best", "Result")]
    rows.append(("as it is", f"{start.tokens_per_s:.3g}", "", ""))
    for each in tuning.attempts:
        speeds = ", ".join(f"{speed:.3g}" for speed in each.tokens_per_s)
        ratios = ", ".join(f"{ratio:.2f}x" for ratio in each.ratios)
        rows.append((spelled(each.settings), speeds, ratios, each.result.replace("|", "\\|")))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = [[cell.ljust(width) for cell, width in zip(r, widths, strict=True)] for r in rows]
    table.insert(1, ["-" * width for width in widths])
    yield ""
    yield from (f"| {' | '.join(cells)} |" for cells in table)
    yield ""
    yield "Winners:" if tuning.winners else "No setting won."
    yield from (f'    {name} = "{value}"' for name, value in tuning.winners.items())
