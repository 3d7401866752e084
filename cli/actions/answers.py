"""Loads a model for a command, and prints its replies as they come."""

import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, TextIO

import typer

from deltafin.cli.shell.arguments import has_unread_input
from deltafin.cli.shell.interrupts import INTERRUPTED, exit_on_interrupt
from deltafin.cli.shell.output import is_output_unseen, print_json
from deltafin.cli.shell.progress import Terminal
from deltafin.client.decoding.answer import Answer
from deltafin.client.decoding.reply import result_of
from deltafin.daemon.protocol.activity import describe_activity
from deltafin.tiers.errors import DeltafinError
from deltafin.tiers.sizes import format_size

if TYPE_CHECKING:
    from deltafin.client.decoding.reply import Reply
    from deltafin.client.model import Model

# A model must not be able to drive the terminal.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")

Note = Callable[[bool], None]
"""Called as a reply grows, and with True when it is over."""


class Answers(AbstractContextManager["Answers"]):
    def __init__(self, as_json: bool, **flags: object) -> None:
        self.terminal = Terminal(estimates=True)
        self._as_json = as_json
        self._reply: Reply | Answer = Answer()
        with exit_on_interrupt(self._last_words, at_once=True):
            from deltafin.client.model import load_with
            from deltafin.daemon.settings import load_settings

            self.settings = load_settings(**flags)
            with self.terminal:
                self.model: Model = load_with(self.settings, self.terminal)

    def __exit__(self, *_: object) -> None:
        self.model.close()

    def show_only(self, ask: Callable[[], "Reply"], note: Note = lambda _: None) -> None:
        """For a command that gives one reply."""
        if has_unread_input():
            self.terminal.warn("Standard input is not read when a prompt is given: pipe all of it.")
        with exit_on_interrupt(self._last_words, at_once=True):
            self._reply = reply = ask()
        with exit_on_interrupt(self._last_words, at_once=False):
            self.show(reply, note)
        if reply.finish_reason == "interrupt":
            raise typer.Exit(INTERRUPTED)

    def show(self, reply: "Reply", note: Note) -> None:
        """Ctrl-C ends the reply, and keeps what it has."""
        reasoning = _Lines(sys.stderr, self.terminal, is_dim=True)
        text = _Lines(sys.stdout, self.terminal)
        is_followed = self._as_json or is_output_unseen()
        try:
            for piece in reply:
                note(False)
                if not self._as_json:
                    if piece.reasoning:
                        self.terminal.end_progress()
                    reasoning.write(piece.reasoning)
                    if piece.text:
                        reasoning.end(gap=True)
                    text.write(piece.text)
                if is_followed and not (reasoning.is_open or reply.finish_reason):
                    self.terminal.follow(lambda: describe_activity(reply.activity))
        except KeyboardInterrupt:
            pass
        except DeltafinError as error:
            # Tokens that took minutes are worth keeping.
            if self._as_json and reply.output_ids:
                print_json(result_of(reply) | {"finish_reason": "interrupt", "error": str(error)})
            raise
        finally:
            reply.close()
            note(True)
            self.terminal.end_progress()
            reasoning.end()
            text.end()
        result = result_of(reply)
        if not self._as_json:
            self.terminal.inform(_summary(reply))
        if self.settings.profile:
            from deltafin.cli.views.profile import profile_text

            result |= {"profile": reply.profile, "machine": self.model.description}
            self.terminal.console.print(profile_text(self.model, reply), soft_wrap=True)
        if self._as_json:
            print_json(result)

    def _last_words(self) -> None:
        if self._as_json:
            print_json(result_of(self._reply) | {"finish_reason": "interrupt"})


class _Lines:
    """A stream of model text, which ends with a line break."""

    def __init__(self, stream: TextIO, terminal: Terminal, is_dim: bool = False) -> None:
        self._stream = stream
        self._terminal = terminal
        self._is_terminal = stream.isatty()
        self._is_dim = is_dim and terminal.console.color_system is not None
        self._last = ""

    @property
    def is_open(self) -> bool:
        return bool(self._last)

    def write(self, text: str) -> None:
        if not text:
            return
        self._last = text
        shown = _CONTROLS.sub("\ufffd", text) if self._is_terminal else text
        self._stream.write(f"\x1b[2m{shown}\x1b[0m" if self._is_dim else shown)
        self._stream.flush()
        if self._stream is sys.stderr or (self._is_terminal and sys.stderr.isatty()):
            self._terminal.is_mid_line = not text.endswith("\n")

    def end(self, gap: bool = False) -> None:
        if self._last:
            self.write("\n" * (gap + (not self._last.endswith("\n"))))
            self._last = ""


def _summary(reply: "Reply") -> str:
    stats, count = reply.stats, len(reply.output_ids)
    ending = {"length": ", stopped at the limit", "interrupt": ", interrupted"}
    parts = [f"{count:,} token{'s' * (count != 1)}{ending.get(reply.finish_reason or '', '')}"]
    if count:
        parts.append(f"first after {stats.prefill_s:.1f} s")
    # Not the count, which may have tokens that were resumed or forced.
    decoded = stats.passes + stats.accepted
    if decoded and stats.decode_s:
        rate = decoded / stats.decode_s
        parts.append(f"then {rate:.1f} a second" if rate >= 1 else f"then {1 / rate:.1f} s each")
    if stats.accepted:
        parts.append(f"{decoded / stats.passes:.1f} a pass")
    if stats.cached_tokens:
        parts.append(f"{stats.cached_tokens:,} of the prompt's {len(reply.prompt_ids):,} reused")
    if reply.seed is not None:
        parts.append(f"seed {reply.seed}")
    for tier, verb in (("drive", "read"), ("remote", "downloaded")):
        if stats.bytes[tier]:
            parts.append(f"{format_size(stats.bytes[tier])} {verb}")
    return f"[{', '.join(parts)}]"
