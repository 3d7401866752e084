"""Words the state of the daemon, the drives and each model, for a screen of some width."""

import shlex
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from deltafin.cli.views.expert_map import SHADES, draw_map, percent
from deltafin.client.control.store_status import TIERS, ModelState, State
from deltafin.daemon.protocol import Report
from deltafin.daemon.protocol.activity import describe_activity
from deltafin.daemon.protocol.status import ListenerReport
from deltafin.tiers.drives.health import UNREADABLE, Health
from deltafin.tiers.names.addresses import is_hosted
from deltafin.tiers.names.origin import short_name
from deltafin.tiers.sizes import format_duration, format_size

LABEL = 10
MAP_ROWS = 24
LONGEST_NAME = 28
_NO_BREAK = "\N{NO-BREAK SPACE}"


class StatusLine(NamedTuple):
    text: str
    is_alarm: bool = False


class _Row(NamedTuple):
    label: str
    text: str
    is_alarm: bool = False


def describe(
    state: State,
    width: int,
    height: int | None = None,
    shades: str = SHADES,
) -> list[StatusLine]:
    """With a `height`, the maps shrink to fit it."""

    def lines(entries: Iterator[_Row]) -> list[StatusLine]:
        return [
            StatusLine(text, entry.is_alarm) for entry in entries for text in _wrapped(entry, width)
        ]

    head = lines(_overview(state))
    # Those in use first, since a low screen cuts off the end.
    models = sorted(state.models or [], key=lambda model: not model.use.bytes_in_memory)
    is_drive_away = any(drive.state in UNREADABLE for drive in state.drives or [])
    blocks = [(model, [StatusLine(""), *lines(_model(model, is_drive_away))]) for model in models]
    room = (height or 0) - len(head) - sum(len(block) for _, block in blocks)
    for rows in range(max(0, min(room, MAP_ROWS)) if height else MAP_ROWS, -1, -1):
        result = list(head)
        for model, block in blocks:
            drawn = draw_map(model.places, width, rows, shades) if rows else []
            result += [*block, *map(StatusLine, drawn)]
        if height is None or len(result) <= height:
            return result
    return [
        *result[: max(0, (height or 0) - 1)],
        StatusLine("... a taller window shows more"[:width]),
    ]


def _wrapped(entry: _Row, width: int) -> list[str]:
    wrapped = textwrap.wrap(entry.text, max(10, width - LABEL), break_on_hyphens=False)
    labels = [entry.label, *[""] * len(wrapped)]
    return [
        f"{label:<{LABEL}}{text}".replace(_NO_BREAK, " ")
        for label, text in zip(labels, wrapped, strict=False)
    ]


def _listed(*parts: object) -> str:
    """A line breaks between the parts if it can. Empty ones are left out."""
    return ", ".join(str(part).replace(" ", _NO_BREAK) for part in parts if part)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _brief(model: str) -> str:
    name = short_name(model)
    return name if len(name) <= LONGEST_NAME else f"...{name[3 - LONGEST_NAME :]}"


def _overview(state: State) -> Iterator[_Row]:
    if state.report:
        yield from _daemon(state, state.report)
    elif state.address:
        yield _Row("Daemon", state.problem or "", is_alarm=True)
    else:
        yield _Row("Daemon", "not running")
    for server in state.servers:
        where = server.serving.urls() if server.serving else ["starting"]
        yield _Row("Server", _listed(*where, f"pid {server.pid}", server.mode))
    yield _Row("Service", f"installed for {state.service}" if state.service else "not installed")
    yield _Row("Home", str(state.home.root))
    for drive in state.drives or []:
        held = sum(m.holding.bytes_on_drives.get(drive.path, 0) for m in state.models or [])
        rate = state.report.drive_rates.get(drive.path) if state.report else None
        yield from _drive(drive, held, rate)
    for stray in state.strays:
        yield _Row("Stray", stray.problem, is_alarm=True)
    if state.models == [] and not state.strays:
        yield _Row("Models", "none yet")


def _daemon(state: State, report: Report) -> Iterator[_Row]:
    clients = [client for client in report.connected if not client.is_job]
    apart = state.service and state.address and not state.address.is_service
    uptime, count = format_duration(report.uptime_s), _counted(len(clients), "client")
    yield _Row(
        "Daemon", _listed(f"pid {report.pid}", f"up {uptime}", count, apart and "not the service's")
    )
    setting = report.memory_setting
    how = f"--memory {format_size(setting)}" if setting else "automatic"
    used, budget = format_size(report.memory_used), format_size(report.memory_budget)
    yield _Row("Memory", _listed(f"{used} of {budget} in use", how))
    reads = (
        f"{tier} {format_size(size)}"
        + (f" ({format_size(rate)}/s)" if (rate := report.rates.get(tier)) else "")
        for tier, size in sorted(report.bytes_read.items())
    )
    if text := _listed(*reads):
        yield _Row("Read", text)
    for model in report.models:
        if is_hosted(model.name):
            yield _Row(
                "Hosted", _listed(model.name, f"{format_size(model.memory_bytes)} in memory")
            )
    for client in clients:
        name = _brief(client.model)
        yield _Row("Client", _listed(f"pid {client.pid}", name, _counted(client.leases, "lease")))
    for request in report.requests:
        yield _Row("Request", _listed(request.label, f"pid {request.pid}", _brief(request.model)))
        yield _Row("", _listed(*describe_activity(request).split(", ")))
    for job in report.jobs:
        what = f"{job.kind} {_brief(job.model)}" if job.kind != "drives" else job.kind
        done = job.total and f"{percent(job.done, job.total)} of {format_size(job.total)}"
        yield _Row("Job", _listed(what, job.label, done))
    if report.listener:
        yield from _listener(report.listener)


def _listener(listener: ListenerReport) -> Iterator[_Row]:
    if listener.problem:
        yield _Row("Listener", listener.problem, is_alarm=True)
    else:
        keys = f"{_counted(listener.allowed, 'key')} allowed"
        refused = listener.refused and f"{_counted(listener.refused, 'connection')} refused"
        yield _Row("Listener", _listed(listener.address, keys, refused))
    for client in listener.clients:
        who, sent = f"{client.name} at {client.host}", f"{format_size(client.bytes_sent)} sent"
        reads = _counted(client.under_way, "read")
        doing = reads if client.under_way else f"idle for {format_duration(client.idle_s)}"
        yield _Row("Remote", _listed(who, *map(_brief, client.models), sent, doing))


def _drive(drive: Health, held: int, rate: float | None) -> Iterator[_Row]:
    is_read = drive.free or held
    yield _Row(
        "Drive",
        _listed(
            f"{'the home' if drive.is_home else drive.path}: {drive.state}",
            drive.is_shared and "another home's too, so without copies of these records",
            drive.speed and f"{format_size(drive.speed)}/s",
            rate and f"now read at {format_size(rate)}/s",
            is_read and f"holds {format_size(held)}",
            is_read and f"{format_size(drive.free)} free",
        ),
    )
    if drive.problem:
        yield _Row("  problem", drive.problem, is_alarm=True)


def _model(model: ModelState, is_drive_away: bool) -> Iterator[_Row]:
    holding, use = model.holding, model.use
    size = holding.bytes_total and format_size(holding.bytes_total)
    cap = holding.cap and f"capped at {format_size(holding.cap)}"
    share = holding.share and f"share {holding.share}"
    yield _Row("Model", _listed(holding.name, share, size, size and holding.mode, cap))
    for form, state in holding.forms.items():
        command = f"deltafin setup {shlex.quote(holding.name)} --spine {form.name}"
        article, loss = "an" if form.name[0] in "aeiou" else "a", " (lossy)" * form.is_lossy
        built = f"{article} {form.name} copy is built{loss}"
        unfinished = f"its {form.name} copy is unfinished: run `{command}`"
        yield _Row("  spine", built if state == "built" else unfinished)
    if holding.problem:
        yield _Row("  problem", holding.problem, is_alarm=True)
    if not holding.bytes_total:
        return
    local = holding.bytes_total - holding.bytes_missing
    if use.bytes_in_memory:
        experts = _counted(use.experts_in_memory, "expert")
        yield _Row("  memory", _listed(format_size(use.bytes_in_memory), experts))
    experts = f"{holding.experts_local:,} of {holding.experts_total:,} experts"
    in_place = (
        0 < holding.bytes_in_place < local and f"{format_size(holding.bytes_in_place)} in place"
    )
    unverified = holding.bytes_unverified and f"{format_size(holding.bytes_unverified)} unverified"
    yield _Row("  local", _listed(format_size(local), experts, in_place, unverified))
    if holding.bytes_missing and (holding.is_place_away or (is_drive_away and holding.revision)):
        # Only a drive itself knows what it holds.
        unseen = format_size(holding.bytes_missing)
        yield _Row("  unseen", f"{unseen}, which may lie on what cannot be read now")
    elif holding.bytes_missing:
        rate = holding.rate and f"last fetched at {format_size(holding.rate)}/s"
        yield _Row("  missing", _listed(format_size(holding.bytes_missing), rate))
    for label, what, counts in (
        ("  hits", "experts", use.expert_uses),
        ("", "bytes", use.bytes_used),
    ):
        if whole := sum(counts.values()):
            shares = (f"{percent(counts[tier], whole)} {tier}" for tier in TIERS if counts[tier])
            yield _Row(label, f"{what}: {_listed(*shares)}")
    if guesses := _listed(*_guesses(model)):
        yield _Row("  guesses", guesses)


def _guesses(model: ModelState) -> Iterator[str]:
    use = model.use
    if read := use.guesses_read:
        yield f"{percent(use.guesses_used, read)} of {read:,} read were used"
    for basis, ranks in sorted(use.precision.items()):
        if judged := sum(rank.judged for rank in ranks):
            yield f"{basis} {percent(sum(rank.right for rank in ranks), judged)} right"
