"""One conversation, as `deltafin chat` adds to it."""

import contextlib
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from deltafin.cli.actions.answers import Answers
from deltafin.cli.shell.flags import NO_BUDGET
from deltafin.cli.shell.hangup import HangUp
from deltafin.cli.shell.output import say, warn
from deltafin.cli.shell.pooling import is_pooled
from deltafin.client.conversations.answering import Answering
from deltafin.client.conversations.history import UnknownConversationError, history_for
from deltafin.client.conversations.records import Attachment, Conversation, Terms, checked_name
from deltafin.client.text.tokenizers.utf8 import mended_text
from deltafin.daemon.settings import load_settings
from deltafin.tiers.errors import InputError, StoreError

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
        # The first release's conversation may be the latest, so to miss it is no mere warning.
        self.history = history_for(settings, None if go_on and name is None else warn)
        self.conversation = self._chosen(name, go_on)
        self.max_new: int | None = options.pop("max_new", None)
        self.logprobs: int | None = options.pop("logprobs", None)
        # Whose it is, the conversation's or one answer's, shows when the first answer begins.
        self._think_budget: int | None = options.pop("think_budget", None)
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

    def source(self) -> str:
        """Of the model that it starts with."""
        return self.settings.origin().name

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
        self._keep_think_budget()
        return self._begin(lambda it: it.ask(self.terms, text, files, self.max_new), is_watched)

    def retry(self) -> Answering:
        last = self.conversation.turns - 1
        self._keep_think_budget()
        return self._begin(lambda it: it.ask(self.terms, None, None, self.max_new, last))

    def resume(self, is_watched: bool = True) -> Answering:
        """A thinking budget that is given to resume an answer holds for that one alone."""
        if (budget := self._think_budget) == NO_BUDGET:
            self._keep_think_budget()
        answering = self._begin(lambda it: it.resume(self.terms, self.max_new, budget), is_watched)
        self._think_budget = None
        return answering

    def clear(self) -> None:
        """It goes on in a new one, which is stored so that `--continue` finds no history."""
        self._keep_think_budget()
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

        def start() -> "Reply":
            reply = answering.start(answers.model, self.logprobs)
            self.conversation = answering.conversation
            return reply

        with answering, self.outliving_terminal():
            try:
                with answering.ending("stopped", is_unseen=lambda: HangUp.has_come):
                    answers.show_only(start) if is_only else answers.show(start())
            finally:
                self.history = answering.history
                if answering.lock.is_stop_asked:
                    answers.terminal.inform("Another command, or the page, stopped or deleted it.")

    def _keep_think_budget(self) -> None:
        budget, self._think_budget = self._think_budget, None
        if budget is not None:
            options = self.terms.options | {"think_budget": budget}
            if budget == NO_BUDGET:
                del options["think_budget"]
            self.terms = replace(self.terms, options=options)

    def _begin(self, begin: Callable[[Answering], object], is_watched: bool = True) -> Answering:
        return Answering(self.history, self.conversation, warn, is_watched).begun(begin)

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
        for latest in self.history.all():
            return latest
        raise InputError("There is no conversation to continue: leave out --continue.")


def not_kept(flag: str) -> InputError:
    return InputError(
        f"Nothing is kept while saved_state is off, and {flag} needs that: turn it on, or leave "
        f"out {flag}."
    )
