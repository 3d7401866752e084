"""The commands that run a model."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from deltafin.cli.shell.arguments import Json, announced_settings
from deltafin.cli.shell.flags import OPTIONS, SETTINGS, given, with_flags
from deltafin.cli.shell.output import print_json, say
from deltafin.cli.shell.pooling import is_pooled, pooled
from deltafin.tiers.errors import InputError

app = typer.Typer()

Prompt = Annotated[str | None, typer.Argument(help="Read from standard input if that is piped.")]


@app.command()
@with_flags(SETTINGS | OPTIONS)
@pooled
def chat(
    prompt: Prompt = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    go_on: Annotated[
        bool, typer.Option("--continue", help="Go on with the last conversation, or its answer.")
    ] = False,
    json: Json = False,
    **flags: Any,
) -> None:
    """Answer one prompt, or without one hold a conversation."""
    from deltafin.cli.actions.answers import Answers
    from deltafin.client.last_chat import Chat, ChatRecord, read_last_chat
    from deltafin.daemon.settings import load_settings

    is_interactive = prompt is None and sys.stdin and (sys.stdin.isatty() or is_pooled())
    text = None if is_interactive else _prompt(prompt, may_be_absent=go_on)
    flags, options = given(flags, SETTINGS), _options(flags, json)
    past = read_last_chat(load_settings(**flags)) if go_on else ChatRecord()
    if go_on and not (is_interactive or text or past.unfinished):
        raise InputError("The last answer is complete: give a prompt to go on from it.")
    flags = {"model": past.model or None, "effort": past.effort, "spine": past.spine} | flags
    with Answers(json, **flags) as answers:
        held = Chat(answers.model, answers.settings, answers.terminal.warn, past, system, options)
        if is_interactive:
            from deltafin.cli.actions.conversation import converse

            converse(answers, held)
        else:
            answers.show_only(lambda: held.ask(text) if text else held.go_on(), held.note)


@app.command()
@with_flags(SETTINGS | OPTIONS, without=("effort", "think_budget"), max_new=256)
@pooled
def complete(
    prompt: Prompt = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Continue a text, with no chat format."""
    from deltafin.cli.actions.answers import Answers

    text, options = _prompt(prompt, may_be_blank=True), _options(flags, json)
    with Answers(json, **given(flags, SETTINGS)) as answers:
        answers.show_only(lambda: answers.model.complete(text, **options))


@app.command()
@with_flags(SETTINGS | OPTIONS, without=("profile",))
@pooled
def batch(
    source: Annotated[
        Path, typer.Argument(metavar="IN.jsonl", help="A JSON request on each line.")
    ],
    target: Annotated[Path, typer.Argument(metavar="OUT.jsonl", help="Gets a result for each.")],
    parallel: Annotated[
        int, typer.Option(metavar="N", min=1, help="The most requests that share a pass.")
    ] = 8,
    json: Json = False,
    **flags: Any,
) -> None:
    """Answer a file of requests in shared passes. Run it again to go on where it stopped."""
    from deltafin.cli.actions.batch import run_batch

    run_batch(source, target, parallel, given(flags, OPTIONS), given(flags, SETTINGS), json)


@app.command()
def forget(json: Json = False) -> None:
    """Delete the saved state of all conversations, and the last conversation's text."""
    from deltafin.client.last_chat import forget_all
    from deltafin.tiers.sizes import format_size

    size = forget_all(announced_settings().home)
    if json:
        print_json({"bytes": size})
    else:
        say(f"Deleted {format_size(size)} of saved state." if size else "Nothing was saved.")


def _options(flags: dict[str, Any], as_json: bool) -> dict[str, Any]:
    from deltafin.client.decoding.request import Options

    options = given(flags, OPTIONS)
    Options(**options)  # Refused now, and not after the model has loaded.
    if "logprobs" in options and not as_json:
        raise InputError("Only the JSON shows log-probabilities: add --json.")
    return options


def _prompt(text: str | None, may_be_blank: bool = False, may_be_absent: bool = False) -> str:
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
