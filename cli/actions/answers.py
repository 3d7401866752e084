"""Loads a model for a command, and prints its replies as they come."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import typer

from deltafin.cli.shell.interrupts import INTERRUPTED, exit_on_interrupt
from deltafin.cli.shell.model_text import ReplyPrinter
from deltafin.cli.shell.output import is_output_unseen, print_json
from deltafin.cli.shell.progress import Terminal
from deltafin.client.decoding.answer import Answer, Piece
from deltafin.client.decoding.reply import result_of
from deltafin.daemon.protocol.activity import describe_activity
from deltafin.daemon.settings import load_settings
from deltafin.tiers.errors import DeltafinError
from deltafin.tiers.sizes import format_size

if TYPE_CHECKING:
    from deltafin.client.decoding.reply import Reply
    from deltafin.client.model import Model


class Answers(AbstractContextManager["Answers"]):
    def __init__(self, as_json: bool, **flags: object) -> None:
        self.terminal = Terminal(estimates=True)
        self.as_json = as_json
        self._reply: Reply | Answer = Answer()
        self._flags = flags
        self._load(flags)

    def __exit__(self, *_: object) -> None:
        self.model.close()

    def change_model(self, name: str) -> None:
        """The two need not fit together. If the new one fails, the old one is loaded again."""
        flags = self._flags | {"model": name}
        load_settings(**flags).origin()
        self.model.close()
        try:
            self._load(flags)
        except DeltafinError:
            self._load(self._flags)
            raise
        self._flags = flags

    def show_only(self, ask: Callable[[], "Reply"]) -> None:
        """For a command that gives one reply."""
        with exit_on_interrupt(self._last_words, at_once=True):
            self._reply = reply = ask()
        with exit_on_interrupt(self._last_words, at_once=False):
            self.show(reply)
        if reply.finish_reason == "interrupt":
            raise typer.Exit(INTERRUPTED)

    def show(self, reply: "Reply") -> None:
        """Ctrl-C ends the reply, and keeps what it has."""
        printer = ReplyPrinter(self.terminal)
        is_followed = self.as_json or is_output_unseen()
        held, is_reading = deque[Piece](), True

        def print_held() -> None:
            while held:
                piece = held.popleft()
                if not self.as_json:
                    printer.write(piece.reasoning, piece.text)

        try:
            for piece in reply:
                # A resumed answer's pieces come first, and its prompt's progress would cut them.
                held.append(piece)
                if is_reading := is_reading and reply.activity.phase in ("queued", "prompt"):
                    continue
                print_held()
                if is_followed and not (printer.is_reasoning or reply.finish_reason):
                    self.terminal.follow(lambda: describe_activity(reply.activity))
        except KeyboardInterrupt:
            pass
        except DeltafinError as error:
            # Tokens that took minutes are worth keeping.
            if self.as_json and reply.output_ids:
                print_json(result_of(reply) | {"finish_reason": "interrupt", "error": str(error)})
            raise
        finally:
            reply.close()
            self.terminal.end_progress()
            print_held()
            printer.end()
        result = result_of(reply)
        if not self.as_json:
            self.terminal.inform(_summary(reply))
        if self.settings.profile:
            from deltafin.cli.views.profile import profile_text

            result |= {"profile": reply.profile, "machine": self.model.description}
            self.terminal.console.print(profile_text(self.model, reply), soft_wrap=True)
        if self.as_json:
            print_json(result)

    def _load(self, flags: dict[str, object]) -> None:
        with exit_on_interrupt(self._last_words, at_once=True):
            from deltafin.client.model import load_with

            self.settings = load_settings(**flags)
            with self.terminal:
                self.model: Model = load_with(self.settings, self.terminal)

    def _last_words(self) -> None:
        if self.as_json:
            print_json(result_of(self._reply) | {"finish_reason": "interrupt"})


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
