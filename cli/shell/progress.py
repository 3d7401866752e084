"""Shows the client's notes and progress on standard error: a bar on a terminal, else lines."""

import sys
import time
from contextlib import AbstractContextManager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from deltafin.client.observer import Observer

QUIET_S = 0.5
"""A step that is over sooner is not worth showing."""
LINE_EVERY_S = 5.0


class Terminal(Observer, AbstractContextManager["Terminal"]):
    def __init__(self, estimates: bool = False) -> None:
        """`estimates` adds the time left, for labels that do not have it."""
        self._estimates = estimates
        self.console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self.is_mid_line = False
        """Whether an answer's last line on this same terminal is still open."""
        self._bar: Progress | None = None
        self._due: float | None = None

    def __exit__(self, *_: object) -> None:
        self.end_progress()

    def inform(self, text: str) -> None:
        self._line(text, "dim")

    def warn(self, text: str) -> None:
        self._line(f"warning: {text}", "yellow")

    def progress(self, label: str, done: float, total: float) -> None:
        now = time.monotonic()
        if done >= total:
            self.end_progress()
        elif self._due is None:
            self._due = now + QUIET_S
        elif self._bar:
            self._bar.update(self._bar.task_ids[0], description=label, completed=done, total=total)
        elif now >= self._due and self.console.is_interactive:
            self._bar = Progress(
                TextColumn("{task.description}", markup=False),
                BarColumn(),
                TaskProgressColumn(),
                *([TimeRemainingColumn()] if self._estimates else []),
                console=self.console,
                transient=True,
                redirect_stdout=False,
                refresh_per_second=4,
            )
            self._bar.add_task(label, completed=int(done), total=total)
            self._bar.start()
        elif now >= self._due:
            self._due = now + LINE_EVERY_S
            self.inform(f"{label}: {done / total:.0%}")

    def end_progress(self) -> None:
        bar, self._bar, self._due = self._bar, None, None
        if bar:
            bar.stop()

    def _line(self, text: str, style: str) -> None:
        if self.is_mid_line:
            self.is_mid_line = False
            sys.stderr.write("\n")
        self.console.print(text, style=style, soft_wrap=True)
