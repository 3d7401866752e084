"""`deltafin chat`."""

import sys
from typing import Annotated, Any

import typer

from deltafin.cli.shell.arguments import Json, option, switch
from deltafin.cli.shell.flags import OPTIONS, SETTINGS, given, with_flags
from deltafin.cli.shell.pooling import is_pooled, pooled
from deltafin.tiers.errors import InputError

Prompt = Annotated[str | None, typer.Argument(help="Read from standard input if that is piped.")]


@with_flags(SETTINGS | OPTIONS)
@pooled
def chat(
    prompt: Prompt = None,
    system: Annotated[str | None, option("TEXT", "The system message.")] = None,
    go_on: Annotated[
        bool, switch("--continue", "Go on with the last conversation, or its answer.")
    ] = False,
    json: Json = False,
    **flags: Any,
) -> None:
    """Answer one prompt, or without one hold a conversation."""
    from deltafin.cli.actions.answers import Answers
    from deltafin.client.last_chat import Chat, ChatRecord, read_last_chat
    from deltafin.daemon.settings import load_settings

    is_interactive = prompt is None and sys.stdin and (sys.stdin.isatty() or is_pooled())
    text = None if is_interactive else read_prompt(prompt, may_be_absent=go_on)
    flags, options = given(flags, SETTINGS), checked_options(flags, json)
    past = read_last_chat(load_settings(**flags)) if go_on else ChatRecord()
    if go_on and not (is_interactive or text or past.unfinished):
        raise InputError("The last answer is complete: give a prompt to go on from it.")
    flags = {"model": past.model or None, "effort": past.effort, "spine": past.spine} | flags
    with Answers(json, **flags) as answers:
        held = Chat(answers.model, past, system, options)
        if is_interactive:
            from deltafin.cli.actions.conversation import converse

            converse(answers, held)
        else:
            answers.show_only(lambda: held.ask(text) if text else held.go_on(), held.note)


def checked_options(flags: dict[str, Any], as_json: bool) -> dict[str, Any]:
    from deltafin.client.requests.openai_fields import text_spec

    options = given(flags, OPTIONS)
    text_spec((), **options)  # Refused now, and not after the model has loaded.
    if "logprobs" in options and not as_json:
        raise InputError("Only the JSON shows log-probabilities: add --json.")
    return options


def read_prompt(text: str | None, may_be_blank: bool = False, may_be_absent: bool = False) -> str:
    if text is None and is_pooled():
        raise InputError("`mlx.launch` never ends standard input: give the prompt as an argument.")
    if text is None and sys.stdin and not sys.stdin.isatty():
        from deltafin.tiers.system.files import decode_text

        # The last line break belongs to `echo` or the editor, not to the prompt.
        text = decode_text(sys.stdin.buffer.read(), "Standard input").removesuffix("\n")
    if not text and may_be_absent:
        return ""
    if not text or (text.isspace() and not may_be_blank):
        raise InputError("The prompt is empty: give one as an argument or on standard input.")
    return text
