"""The commands that run a model."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from deltafin.cli.shell import Json, Memory, ModelName, announced_settings, print_json, say
from deltafin.tiers.errors import InputError

app = typer.Typer()

MaxNew = Annotated[int | None, typer.Option(metavar="N", min=1, help="The most tokens to make.")]
Backend = Annotated[str | None, typer.Option(metavar="auto|mlx|native", help="What computes.")]
Spine = Annotated[
    str | None,
    typer.Option(
        metavar="auto|int8|original", help="The lossy int8 spine, or the unchanged weights."
    ),
]
Draft = Annotated[
    str | None,
    typer.Option(
        metavar="auto|off|ngram|MODEL",
        help="What guesses tokens, such as a small model (alias, repo or folder).",
    ),
]
Trace = Annotated[bool, typer.Option("--trace", help="Write the routers' choices to a file.")]
TracePath = Annotated[str | None, typer.Option(metavar="FILE", help="Where that trace goes.")]
Profile = Annotated[bool, typer.Option("--profile", help="Show where the time and bytes went.")]
Prompt = Annotated[str | None, typer.Argument(help="Read from standard input if that is piped.")]
Effort = Annotated[str | None, typer.Option(metavar="low|high|max|off", help="How much K3 thinks.")]
ThinkBudget = Annotated[
    int | None, typer.Option(metavar="N", min=0, help="End the thinking after N tokens.")
]
Temperature = Annotated[
    float | None, typer.Option(metavar="T", min=0, help="Sample. Without it, decoding is greedy.")
]
TopP = Annotated[
    float | None,
    typer.Option(metavar="P", min=0, max=1, help="Sample among the likeliest tokens that have P."),
]
Seed = Annotated[int | None, typer.Option(metavar="N", help="The same seed gives the same sample.")]
Stop = Annotated[
    list[str] | None, typer.Option(metavar="TEXT", help="End before this text. It may be repeated.")
]
Logprobs = Annotated[
    int | None,
    typer.Option(
        metavar="N", min=0, help="Add log-probabilities to the JSON, with N alternatives."
    ),
]

_SETTINGS = (
    "model",
    "memory",
    "backend",
    "spine",
    "draft",
    "effort",
    "trace_path",
    "trace",
    "profile",
)
_OPTIONS = "max_new", "think_budget", "temperature", "top_p", "seed", "stop", "logprobs"


@app.command()
def chat(
    context: typer.Context,
    prompt: Prompt = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    go_on: Annotated[
        bool, typer.Option("--continue", help="Go on with the last conversation, or its answer.")
    ] = False,
    model: ModelName = None,
    max_new: MaxNew = None,
    effort: Effort = None,
    think_budget: ThinkBudget = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    seed: Seed = None,
    stop: Stop = None,
    logprobs: Logprobs = None,
    memory: Memory = None,
    backend: Backend = None,
    spine: Spine = None,
    draft: Draft = None,
    trace: Trace = False,
    trace_path: TracePath = None,
    profile: Profile = False,
    json: Json = False,
) -> None:
    """Answer one prompt, or without one hold a conversation."""
    from deltafin.cli.answers import Answers
    from deltafin.client.decoding.last_chat import Chat, Record, read_last_chat
    from deltafin.daemon.settings import load_settings

    is_interactive = prompt is None and sys.stdin and sys.stdin.isatty()
    text = None if is_interactive else _prompt(prompt, may_be_absent=go_on)
    flags, options = _given(context, _SETTINGS), _options(context, json)
    past = read_last_chat(load_settings(**flags)) if go_on else Record()
    if go_on and not (is_interactive or text or past.unfinished):
        raise InputError("The last answer is complete: give a prompt to go on from it.")
    flags = {"model": past.model or None, "effort": past.effort, "spine": past.spine} | flags
    with Answers(json, **flags) as answers:
        held = Chat(answers.model, answers.settings, answers.terminal.warn, past, system, options)
        if is_interactive:
            from deltafin.cli.conversation import converse

            converse(answers, held)
        else:
            answers.show_only(lambda: held.ask(text) if text else held.go_on(), held.note)


@app.command()
def complete(
    context: typer.Context,
    prompt: Prompt = None,
    model: ModelName = None,
    max_new: MaxNew = 256,
    temperature: Temperature = None,
    top_p: TopP = None,
    seed: Seed = None,
    stop: Stop = None,
    logprobs: Logprobs = None,
    memory: Memory = None,
    backend: Backend = None,
    spine: Spine = None,
    draft: Draft = None,
    trace: Trace = False,
    trace_path: TracePath = None,
    profile: Profile = False,
    json: Json = False,
) -> None:
    """Continue a text, with no chat format."""
    from deltafin.cli.answers import Answers

    text, options = _prompt(prompt, may_be_blank=True), _options(context, json)
    with Answers(json, **_given(context, _SETTINGS)) as answers:
        answers.show_only(lambda: answers.model.complete(text, **options))


@app.command()
def batch(
    context: typer.Context,
    source: Annotated[
        Path, typer.Argument(metavar="IN.jsonl", help="A JSON request on each line.")
    ],
    target: Annotated[Path, typer.Argument(metavar="OUT.jsonl", help="Gets a result for each.")],
    parallel: Annotated[
        int, typer.Option(metavar="N", min=1, help="The most requests that share a pass.")
    ] = 8,
    model: ModelName = None,
    max_new: MaxNew = None,
    effort: Effort = None,
    think_budget: ThinkBudget = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    seed: Seed = None,
    stop: Stop = None,
    logprobs: Logprobs = None,
    memory: Memory = None,
    backend: Backend = None,
    spine: Spine = None,
    draft: Draft = None,
    trace: Trace = False,
    trace_path: TracePath = None,
    json: Json = False,
) -> None:
    """Answer a file of requests in shared passes. Run it again to go on where it stopped."""
    from deltafin.cli.batch import run_batch

    run_batch(source, target, parallel, _given(context, _OPTIONS), _given(context, _SETTINGS), json)


@app.command()
def forget(json: Json = False) -> None:
    """Delete the saved state of all conversations, and the last conversation's text."""
    from deltafin.client.decoding.last_chat import forget_all
    from deltafin.tiers.sizes import format_size

    size = forget_all(announced_settings().home)
    if json:
        print_json({"bytes": size})
    else:
        say(f"Deleted {format_size(size)} of saved state." if size else "Nothing was saved.")


def _given(context: typer.Context, names: tuple[str, ...]) -> dict[str, Any]:
    """Those of the command's flags that were given."""
    values = {name: context.params.get(name) for name in names}
    return {name: v for name, v in values.items() if v is not None and v is not False and v != ()}


def _options(context: typer.Context, as_json: bool) -> dict[str, Any]:
    from deltafin.client.decoding.request import Options

    options = _given(context, _OPTIONS)
    Options(**options)  # Refused now, and not after the model has loaded.
    if "logprobs" in options and not as_json:
        raise InputError("Only the JSON shows log-probabilities: add --json.")
    return options


def _prompt(given: str | None, may_be_blank: bool = False, may_be_absent: bool = False) -> str:
    if given is None and sys.stdin and not sys.stdin.isatty():
        from deltafin.tiers.text_files import decode_text

        # The last line break belongs to `echo` or the editor, not to the prompt.
        given = decode_text(sys.stdin.buffer.read(), "Standard input").removesuffix("\n")
    if not given and may_be_absent:
        return ""
    if not given or (given.isspace() and not may_be_blank):
        raise InputError("The prompt is empty: give one as an argument or on standard input.")
    return given
