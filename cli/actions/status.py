"""`deltafin status` and `deltafind status`: once, or as a live view."""

import shutil
import sys
import time
from collections.abc import Iterator

from deltafin.cli.shell.output import print_json, warn
from deltafin.cli.views.expert_map import PLAIN_SHADES, SHADES
from deltafin.cli.views.status import describe
from deltafin.client.control.store_status import State, StatusReader

WATCH_EVERY_S = 1.0
WIDEST = 160
ALARM = "\x1b[33m{}\x1b[0m"


def show_status(as_json: bool, with_models: bool, watch: bool = False) -> None:
    reader = StatusReader(with_models=with_models)
    if watch and not as_json and _has_screen():
        _watch_on_screen(reader)
        return
    for state in _states(reader):
        if as_json:
            if state.problem:
                warn(state.problem)
            print_json(state.as_dict())
        else:
            width = min(shutil.get_terminal_size((100, 0)).columns, WIDEST)
            lines = describe(state, width, shades=_shades())
            form = ALARM if sys.stdout.isatty() else "{}"
            texts = (form.format(text) if alarm else text for text, alarm in lines)
            print("\n".join(texts) + "\n" * watch, flush=True)
        if not watch:
            return


def _states(reader: StatusReader) -> Iterator[State]:
    while True:
        yield reader.look()
        time.sleep(WATCH_EVERY_S)


def _has_screen() -> bool:
    from rich.console import Console  # Slow to import, and one look does not need it.

    return Console().is_interactive


def _watch_on_screen(reader: StatusReader) -> None:
    from rich.console import Console
    from rich.text import Text

    console = Console()
    with console.screen() as screen:
        for state in _states(reader):
            width, height = console.size
            lines = describe(state, min(width, WIDEST), height, _shades())
            texts = (Text(text, "yellow" if alarm else "") for text, alarm in lines)
            screen.update(Text("\n", no_wrap=True, overflow="crop").join(texts))


def _shades() -> str:
    return SHADES if (sys.stdout.encoding or "").lower().startswith("utf") else PLAIN_SHADES
