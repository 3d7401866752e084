"""One conversation, as `deltafin chat` adds to it."""

import contextlib
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from deltafin.cli.actions.answers import Answers
from deltafin.cli.shell.hangup import HangUp
from deltafin.cli.shell.output import say, warn
from deltafin.cli.shell.pooling import is_pooled
from deltafin.client.conversations.answering import Answering
from deltafin.client.conversations.history import UnknownConversationError, history_for
from deltafin.client.conversations.records import Attachment, Conversation, Terms, checked_name
from deltafin.client.text.tokenizers.utf8 import mended_text
from deltafin.daemon.settings import load_settings
from deltafin.tiers.errors import DeltafinError, InputError, StoreError

if TYPE_CHECKING:
    from deltafin.client.decoding.reply import Reply


class Chat:
    def __init__(
        self,
        name: str | None,
        go_on: bool,
        system: str | None,
        flags: dict[str, Any],
        options: dict[str, Any],
    ) -> None:
        """What is given replaces what the conversation had. Settings count only for a new one."""
        settings = load_settings(**flags)
        self.history = history_for(settings, warn)
        self.conversation = self._chosen(name, go_on)
        self.max_new: int | None = options.pop("max_new", None)
        self.logprobs: int | None = options.pop("logprobs", None)
        options |= {"stop": list(map(mended_text, options["stop"]))} if "stop" in options else {}
        past = self.conversation.terms
        if not self.conversation.revision:
            if note := settings.sampling_note(options):
                say(note)
            past = Terms(system=settings.system, options=settings.with_sampling(options))
        self.flags = {"model": past.model or None, "effort": past.effort, "spine": past.spine}
        self.flags |= flags
        self.settings = settings = load_settings(**self.flags)
        self.terms = Terms(
            model=past.model,
            system=past.system if system is None else mended_text(system),
            effort=settings.effort,
            spine="original" if settings.spine == "original" else None,
            options=past.options | options,
        )

    @property
    def command(self) -> str:
        """That comes back to it."""
        return f"`deltafin chat --name {shlex.quote(self.conversation.name)}`"

    def refresh(self) -> None:
        """The page and other commands may have started it, added to it, or deleted it."""
        old = self.conversation
        if old.revision or old.given_name:
            found = self.history.find(old.id if old.revision else old.name)
            if old.turns and not found:
                warn("The conversation has been deleted, so a new one starts.")
            self.conversation = found or Conversation(given_name=old.given_name)

    def ask(
        self, question: str, files: tuple[Attachment, ...], is_watched: bool = True
    ) -> Answering:
        text = mended_text(question)
        return self._begin(lambda it: it.ask(self.terms, text, files, self.max_new), is_watched)

    def retry(self) -> Answering:
        last = self.conversation.turns - 1
        return self._begin(lambda it: it.ask(self.terms, None, None, self.max_new, last))

    def resume(self, is_watched: bool = True) -> Answering:
        return self._begin(lambda it: it.resume(self.terms, self.max_new), is_watched)

    def clear(self) -> None:
        """It goes on in a new one, which is stored so that `--continue` finds no history."""
        try:
            self.conversation = self.history.add_empty(self.terms)
        except StoreError as error:
            self.conversation = Conversation()
            warn(f"--continue will still find the old conversation. {error}")

    def outliving_terminal(self) -> contextlib.AbstractContextManager[None]:
        """Only an answer that is stored can be found again, and a pool ends with its launcher."""
        outlives = self.history.is_kept and not is_pooled()
        return HangUp.survived() if outlives else contextlib.nullcontext()

    def show(self, answers: Answers, answering: Answering, is_only: bool = False) -> None:
        """Makes the answer here."""
        self.terms = replace(self.terms, model=answers.model.info.name)
        failure = None

        def start() -> "Reply":
            reply = answers.model.reply_to(answering.request(answers.model, logprobs=self.logprobs))
            answering.keep()
            answering.record(lambda: reply, reply.close)
            self.conversation = answering.conversation
            return reply

        with answering, self.outliving_terminal():
            try:
                answers.show_only(start) if is_only else answers.show(start())
            except DeltafinError as error:
                failure = str(error)
                raise
            finally:
                was_stopped = answering.lock.is_stop_asked
                answering.end("failed" if failure else None, failure, is_unseen=HangUp.has_come)
                self.history = answering.history
                if was_stopped:
                    answers.terminal.inform("Another command, or the page, stopped or deleted it.")

    def _begin(self, begin: Callable[[Answering], object], is_watched: bool = True) -> Answering:
        answering = Answering(self.history, self.conversation, warn, may_go_unkept=is_watched)
        with contextlib.ExitStack() as stack:
            begin(stack.enter_context(answering))
            stack.pop_all()
        return answering

    def _chosen(self, name: str | None, go_on: bool) -> Conversation:
        if name is not None:
            if not self.history.is_kept:
                raise not_kept("--name")
            found = self.history.find(name)
            if go_on and not found:
                raise UnknownConversationError(name)
            return found or Conversation(given_name=checked_name(name))
        if not go_on:
            return Conversation()
        if not self.history.is_kept:
            raise InputError("There is nothing to continue while saved_state is off: turn it on.")
        self.history.migrate()  # Its failure is no mere warning here, since it may be the latest.
        for latest in self.history.all():
            return latest
        raise InputError("There is no conversation to continue: leave out --continue.")


def not_kept(flag: str) -> InputError:
    return InputError(
        f"Nothing is kept while saved_state is off, and {flag} needs that: turn it on, or leave "
        f"out {flag}."
    )
