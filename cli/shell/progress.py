"""Shows the client's notes and progress on standard error: a bar on a terminal, else lines."""

import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from rich.console import Console, Group
from rich.live import Live
from rich.progress import (
    BarColumn,
    Progress,
    Task,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from deltafin.client.observer import Observer

QUIET_S = 0.5
"""A step that is over sooner is not worth showing."""
LINE_EVERY_S = 5.0
RAREST_LINE_S = 60.0


class Calm:
    """When progress is next worth a line. The longer the work has run, the more rarely."""

    def __init__(self, now: float) -> None:
        self._started, self._due = now, now + QUIET_S

    def is_due(self, now: float) -> bool:
        if is_due := now >= self._due:
            self._due = now + min(max(LINE_EVERY_S, (now - self._started) / 5), RAREST_LINE_S)
        return is_due


class _TimeLeft(TimeRemainingColumn):
    def render(self, task: Task) -> Text:
        is_told = task.description.endswith(" left") or task.time_remaining is None
        return Text() if is_told else super().render(task)


class Terminal(Observer, AbstractContextManager["Terminal"]):
    def __init__(self, estimates: bool = False) -> None:
        """`estimates` adds the time left, for labels that do not have it."""
        self._estimates = estimates
        self.console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self.is_mid_line = False
        """Whether an answer's last line on this same terminal is still open."""
        self._live: Live | None = None
        self._bar: Progress | None = None
        self._describe: Callable[[], str] | None = None
        self._step: Calm | None = None
        self._whole: Calm | None = None

    def __exit__(self, *_: object) -> None:
        self.end_progress()

    def inform(self, text: str) -> None:
        self._line(text, "dim")

    def warn(self, text: str) -> None:
        self._line(f"warning: {text}", "yellow")

    def progress(self, label: str, done: float, total: float) -> None:
        now = time.monotonic()
        if done >= total:
            self._bar = self._step = None
            self._redraw()
        elif self._step is None:
            self._step = Calm(now)
        elif self._bar:
            self._bar.update(self._bar.task_ids[0], description=label, completed=done, total=total)
        elif not self._step.is_due(now):
            pass
        elif self.console.is_interactive:
            bar = Progress(
                TextColumn("{task.description}", markup=False),
                BarColumn(),
                TaskProgressColumn(),
                *([_TimeLeft()] if self._estimates else []),
                console=self.console,
            )
            bar.add_task(label, completed=int(done), total=total)
            self._bar = bar
            self._redraw()
        else:
            self.inform(f"{label}: {done / total:.0%}")

    def follow(self, describe: Callable[[], str]) -> None:
        """Shows the whole work above its steps, until `end_progress`. Call it as the work goes.

        On a terminal, another thread keeps calling `describe`.
        """
        now = time.monotonic()
        self._whole = self._whole or Calm(now)
        if self._describe or not self._whole.is_due(now):
            return
        if self.console.is_interactive:
            self._describe = describe
            self._redraw()
        else:
            self.inform(describe())

    def end_progress(self) -> None:
        self._bar = self._describe = self._step = self._whole = None
        self._redraw()

    def _redraw(self) -> None:
        live, is_wanted = self._live, bool(self._bar or self._describe)
        if is_wanted and not live:
            self._live = Live(
                get_renderable=self._rendered,
                console=self.console,
                transient=True,
                redirect_stdout=False,
                refresh_per_second=4,
            )
            self._live.start(refresh=True)
        elif live and is_wanted:
            live.refresh()
        elif live:
            self._live = None
            live.stop()

    def _rendered(self) -> Group:
        describe, bar = self._describe, self._bar
        whole = [Text(describe(), "dim", no_wrap=True, overflow="ellipsis")] if describe else []
        return Group(*whole, *([bar] if bar else []))

    def _line(self, text: str, style: str) -> None:
        if self.is_mid_line:
            self.is_mid_line = False
            sys.stderr.write("\n")
        self.console.print(text, style=style, soft_wrap=True)
