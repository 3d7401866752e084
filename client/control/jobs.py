"""Has the daemon do a job, and follows it to its end."""

import contextlib
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from deltafin.client.awake import awake
from deltafin.client.control.launch import start_daemon
from deltafin.client.control.link import PATIENCE_S, DaemonLink, DaemonLost
from deltafin.client.observer import Observer
from deltafin.daemon.protocol import Done, JobRequest, Open, Opening, Progress, Reply, SetupPlan
from deltafin.daemon.protocol.jobs import Described, Proceed
from deltafin.daemon.protocol.wire import MALFORMED
from deltafin.daemon.settings import Settings, hub_token
from deltafin.tiers.errors import DaemonError
from deltafin.tiers.names.addresses import is_hosted
from deltafin.tiers.names.origin import ALIASES, Origin
from deltafin.tiers.sizes import format_duration, format_size

RATE_WINDOW_S = 30.0


def open_request(settings: Settings, origin: Origin) -> Open:
    token = None if origin.is_folder or is_hosted(origin.name) else hub_token()
    path = settings.mirror_path if origin.name == ALIASES["kimi-k3"] else None
    return Open(origin.name, settings.endpoint, token, path, pack=settings.pack)


def show_opening(observer: Observer, opening: Opening | None) -> None:
    """None ends it."""
    if opening is None:
        observer.progress("Reading the headers", 1, 1)
    elif opening.total > 1:
        observer.progress("Reading the headers", opening.done, opening.total + 1)


def run_job(
    settings: Settings,
    request: JobRequest,
    observer: Observer,
    on_plan: Callable[[SetupPlan], None] = lambda plan: None,
    check: Callable[[str, Path], int | None] = lambda name, folder: None,
) -> Done:
    """The job ends with this call, however that ends. Asking again resumes it.

    If the request `asks_first`, `check` is given the model's description, and may raise. It may
    return the memory that the model's client would need.
    """
    address, _ = start_daemon(settings.home, settings.memory, on_demand=True, warn=observer.warn)
    with (
        awake(),
        DaemonLink(settings.home, address, observer.warn) as link,
        contextlib.suppress(DaemonLost),
    ):
        link.send(request)
        reply, is_opening, rate = _first_reply(link), True, _Rate()
        while not isinstance(reply, Done):
            if isinstance(reply, Opening):
                show_opening(observer, reply)
            elif is_opening:
                is_opening = False
                show_opening(observer, None)
            if isinstance(reply, Progress):
                observer.progress(rate.label(reply), reply.done, reply.total)
            elif isinstance(reply, SetupPlan):
                on_plan(reply)
            elif isinstance(reply, Described):
                link.send(Proceed(check(reply.name, Path(reply.folder))))
            reply = link.receive()
        for sentence in reply.mended:
            observer.warn(sentence)
        return reply
    raise DaemonError("The daemon stopped: run the command again, and it goes on where it was.")


def _first_reply(link: DaemonLink) -> Reply:
    try:
        return link.receive(PATIENCE_S)
    except DaemonError as error:
        if str(error).startswith(MALFORMED) and "$.type" in str(error):
            raise older_daemon("this command") from error
        raise


def older_daemon(unknown: str) -> DaemonError:
    """Between two releases, a checkout and the daemon of an earlier one have the same version."""
    return DaemonError(
        f"The running daemon is older than this program, and does not know {unknown}: run "
        "`deltafind stop`, and try again."
    )


class _Rate:
    """Words a step's progress, with its recent rate and the time that is left at that rate."""

    def __init__(self) -> None:
        self._label = ""
        self._marks: deque[tuple[float, int]] = deque()

    def label(self, progress: Progress) -> str:
        now, marks = time.monotonic(), self._marks
        if progress.label != self._label or (marks and progress.done < marks[-1][1]):
            self._label = progress.label
            marks.clear()
        marks.append((now, progress.done))
        while len(marks) > 2 and now - marks[0][0] > RATE_WINDOW_S:
            marks.popleft()
        text = f"{progress.label}, {format_size(progress.done)} of {format_size(progress.total)}"
        since, done_then = marks[0]
        if now - since < 1 or progress.done == done_then:
            return text
        rate = (progress.done - done_then) / (now - since)
        left = format_duration((progress.total - progress.done) / rate)
        return f"{text}, {format_size(rate)}/s, {left} left"
