"""Runs a file of requests, and says how it went."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import typer

from deltafin.cli.actions.answers import Answers
from deltafin.cli.shell.interrupts import INTERRUPTED, exit_on_interrupt
from deltafin.cli.shell.output import print_json, say
from deltafin.client.batch.input import BatchLine, read_lines
from deltafin.client.batch.results import Results
from deltafin.client.batch.run import Batch, Totals, refuse
from deltafin.client.observer import Observer
from deltafin.client.requests.openai_fields import text_spec
from deltafin.client.store.client import StoreClient
from deltafin.daemon.settings import Settings, load_settings
from deltafin.tiers.errors import InputError
from deltafin.tiers.names.addresses import is_hosted, split_hosted


def run_batch(
    source: Path,
    target: Path,
    parallel: int,
    defaults: dict[str, Any],
    flags: dict[str, Any],
    as_json: bool,
) -> None:
    text_spec((), **defaults)  # Or a wrong flag would be recorded as the fault of every line.
    lines, warnings = read_lines(source.read_bytes(), str(source))
    if not lines:
        raise InputError(f"{source} has no requests: write one JSON object a line.")
    if target.exists() and target.samefile(source):
        raise InputError(f"The results cannot go into {source} itself: name another file.")
    totals, is_interrupted, started = Totals(), False, time.monotonic()
    settings = load_settings(**flags)
    name = settings.origin().name
    if is_hosted(name) and not split_hosted(name)[1]:
        name = _default_there(settings)  # It may be another by the time the batch is resumed.
        flags = flags | {"model": name}
    with Results(target, name) as results:
        due = [line for line in lines if line.key not in results.errors]
        warnings += [refuse(line, results, line.problem) for line in due if line.problem]
        for warning in warnings:
            say(f"warning: {warning}")
        if len(due) < len(lines):
            say(f"{target} already has {len(lines) - len(due):,} of {len(lines):,} results.")
        if due := [line for line in due if not line.problem]:
            due = _with_sampling(due, defaults, settings)
            if results.spine and settings.spine == "auto":
                flags = flags | {"spine": results.spine}  # Another may have been built since.
            with Answers(False, **flags) as answers, answers.terminal:
                if doubt := results.tie_to(answers.model.info.spine, answers.model.info.weights):
                    say(f"warning: {doubt}")
                batch, started = Batch(answers.model, results, defaults), time.monotonic()
                totals = batch.totals
                show = partial(answers.terminal.follow, lambda: batch.progress.describe())
                try:
                    with exit_on_interrupt(lambda: None, at_once=False):
                        batch.run(due, parallel, show)
                except KeyboardInterrupt:
                    is_interrupted = True
        results.follow()
    counts = _counts(lines, results)
    seconds = time.monotonic() - started
    if as_json:
        print_json(counts | {"tokens": totals.tokens, "seconds": seconds})
    else:
        say(_summary(counts, totals.tokens, seconds))
    if counts["answered"] < len(lines):
        raise typer.Exit(INTERRUPTED if is_interrupted else 1)


def _with_sampling(
    lines: list[BatchLine], flags: dict[str, Any], settings: Settings
) -> list[BatchLine]:
    """Line by line, since which defaults apply depends on a line's own temperature."""
    notes = (settings.sampling_note(flags | line.fields) for line in lines)
    if note := next(filter(None, notes), None):
        say(note)
    return [replace(line, fields=settings.with_sampling(flags | line.fields)) for line in lines]


def _default_there(settings: Settings) -> str:
    store = StoreClient(replace(settings, warnings=()), settings.origin(), Observer())
    store.close()
    return store.origin.name


def _counts(lines: list[BatchLine], results: Results) -> dict[str, int]:
    done = [results.errors[line.key] for line in lines if line.key in results.errors]
    answered = done.count(None)
    return {"answered": answered, "refused": len(done) - answered, "left": len(lines) - len(done)}


def _summary(counts: dict[str, int], tokens: int, seconds: float) -> str:
    parts = [f"{counts['answered']:,} answered"]
    if counts["refused"]:
        parts.append(f"{counts['refused']:,} refused, each with its error in the results")
    if counts["left"]:
        parts.append(f"{counts['left']:,} left, which the same command goes on with")
    if tokens:
        parts.append(f"{tokens:,} tokens in {seconds:,.0f} s")
    return f"[{'; '.join(parts)}]"
