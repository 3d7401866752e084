"""`deltafin chat`."""

import shlex
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from deltafin.cli.shell.arguments import Json, has_unread_input, option, switch
from deltafin.cli.shell.flags import CHAT_OPTIONS, NO_BUDGET, OPTIONS, SETTINGS, given, with_flags
from deltafin.cli.shell.output import say, warn
from deltafin.cli.shell.pooling import is_pooled, pooled
from deltafin.tiers.errors import InputError

if TYPE_CHECKING:
    from deltafin.client.conversations.records import Attachment
    from deltafin.tiers.home import Home

Prompt = Annotated[str | None, typer.Argument(help="Read from standard input if that is piped.")]


@with_flags(SETTINGS | CHAT_OPTIONS)
@pooled
def chat(
    prompt: Prompt = None,
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="NAME", help="Start or continue that conversation."),
    ] = None,
    go_on: Annotated[
        bool, switch("--continue", "Go on with the last conversation, or its answer.")
    ] = False,
    file: Annotated[
        list[str] | None,
        option("PATH", "Attach text or an image; - is standard input. Repeatable."),
    ] = None,
    detach: Annotated[bool, switch("--detach", "Leave the question running, and return.")] = False,
    system: Annotated[str | None, option("TEXT", "The system message.")] = None,
    json: Json = False,
    inherited_lock: Annotated[int | None, typer.Option(hidden=True)] = None,
    **flags: Any,
) -> None:
    """Answer one prompt, or without one hold a conversation."""
    from deltafin.cli.actions.answers import Answers
    from deltafin.cli.actions.chatting import detached
    from deltafin.cli.actions.chatting.chat import Chat, not_kept

    held = Chat(name, go_on, system, given(flags, SETTINGS), checked_options(flags, json))
    if inherited_lock is not None:
        detached.answer_unwatched(held, inherited_lock)
        return
    if detach and not held.history.is_kept:
        raise not_kept("--detach")
    if detach and is_pooled():
        raise InputError("A pool ends with `mlx.launch`: leave out --detach.")
    paths, last = file or [], held.conversation
    files = read_files(paths)
    has_keyboard = sys.stdin and (sys.stdin.isatty() or is_pooled()) and "-" not in paths
    if prompt is None and has_keyboard and not detach:
        from deltafin.cli.actions.chatting.interactive import converse

        converse(held, files, go_on, json)
        return
    may_be_absent = bool(files or go_on or last.turns)
    text = read_prompt(prompt, "attach it with `--file -`", may_be_absent=may_be_absent)
    if not files and not last.turns and "model" not in given(flags, SETTINGS):
        _hint_at_model(held.settings.home, text)
    is_only_shown = last.is_to_be_followed or (last.state == "done" and not go_on)
    if not (text or files or detach) and is_only_shown:
        detached.follow(held, json)
        return
    with held.ask(text, files, not detach) if text or files else held.resume(not detach) as begun:
        begun.check_images(held.settings.home, held.source)
        if detach:
            detached.detach(held, begun, json)
            return
        with held.outliving_terminal(), Answers(json, **held.flags) as answers:
            held.show(answers, begun, is_only=True)


def read_files(paths: list[str]) -> "tuple[Attachment, ...]":
    from deltafin.client.conversations.attachments import attached_path, attached_stream

    if paths.count("-") > 1:
        raise InputError("Standard input can be read only once: give `--file -` once.")
    if "-" in paths and (is_pooled() or not sys.stdin):
        raise InputError("Standard input cannot be read here: give --file a path.")
    files: tuple[Attachment, ...] = ()
    for path in paths:
        if path != "-":
            files = attached_path(files, path)
            if not (files[-1].text or files[-1].image):
                warn(f"{path} is empty, and is attached as it is.")
            continue
        files = attached_stream(files, "Standard input", sys.stdin.buffer)
        if not (files[-1].text or files[-1].image):
            raise InputError("Standard input is empty: pipe something, or leave out `--file -`.")
    return files


def _hint_at_model(home: "Home", prompt: str) -> None:
    """Ollama's `run` takes the model there."""
    from deltafin.tiers.installed.names import names_a_model

    if len(prompt.split()) == 1 and names_a_model(home, prompt):
        say(
            f"{prompt!r} is taken as the question. To talk to that model, run "
            f"`deltafin chat --model {shlex.quote(prompt)}`."
        )


def checked_options(flags: dict[str, Any], as_json: bool) -> dict[str, Any]:
    from deltafin.client.requests.openai_fields import text_spec

    options = given(flags, OPTIONS)
    unlimited = {"think_budget": None} if options.get("think_budget") == NO_BUDGET else {}
    text_spec((), **options | unlimited)  # Refused now, and not after the model has loaded.
    if "logprobs" in options and not as_json:
        raise InputError("Only the JSON shows log-probabilities: add --json.")
    return options


def read_prompt(
    text: str | None, remedy: str, may_be_blank: bool = False, may_be_absent: bool = False
) -> str:
    """`remedy` is for piped text beside a prompt."""
    if text is not None and has_unread_input():
        warn(f"Standard input is not read when a prompt is given: {remedy}.")
    if text is None and is_pooled():
        raise InputError("`mlx.launch` never ends standard input: give the prompt as an argument.")
    if text is None and sys.stdin and not sys.stdin.isatty():
        from deltafin.client.images.files import is_image
        from deltafin.tiers.system.files import decode_text

        if is_image(data := sys.stdin.buffer.read()):
            raise InputError(
                'Standard input is an image: ask about it with `deltafin chat --file - "QUESTION"`.'
            )
        # The last line break belongs to `echo` or the editor, not to the prompt.
        text = decode_text(data, "Standard input").removesuffix("\n")
    if not text and may_be_absent:
        return ""
    if not text or (text.isspace() and not may_be_blank):
        raise InputError("The prompt is empty: give one as an argument or on standard input.")
    return text
