"""The commands that run a model."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from deltafin.cli.shell import Json, Memory, ModelName
from deltafin.tiers.errors import InputError

if TYPE_CHECKING:
    from deltafin.client.decoding.reply import Reply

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
        metavar="auto|off|ngram|MODEL", help="What guesses tokens. It changes only speed."
    ),
]
Trace = Annotated[bool, typer.Option("--trace", help="Write the routers' choices to a file.")]
TracePath = Annotated[str | None, typer.Option(metavar="FILE", help="Where that trace goes.")]
Profile = Annotated[bool, typer.Option("--profile", help="Show where the time and bytes went.")]
Prompt = Annotated[str | None, typer.Argument(help="Read from standard input if that is piped.")]


@app.command()
def chat(
    prompt: Prompt = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    model: ModelName = None,
    max_new: MaxNew = None,
    effort: Annotated[
        str | None, typer.Option(metavar="low|high|max|off", help="How much K3 thinks.")
    ] = None,
    think_budget: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="End the thinking after N tokens.")
    ] = None,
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

    text = None if prompt is None and sys.stdin and sys.stdin.isatty() else _prompt(prompt)
    flags = {"model": model, "memory": memory, "backend": backend, "effort": effort, "draft": draft}
    flags |= {"spine": spine, "trace": "buffered" if trace else None, "trace_path": trace_path}
    opening = [] if system is None else [{"role": "system", "content": system}]
    with Answers(json, profile=profile or None, **flags) as answers:

        def ask(messages: list[dict[str, str]]) -> "Reply":
            return answers.model.chat(
                opening + messages, max_new=max_new, think_budget=think_budget
            )

        if text is None:
            from deltafin.cli.conversation import converse

            converse(answers, ask)
        else:
            answers.show_only(lambda: ask([{"role": "user", "content": text}]))


@app.command()
def complete(
    prompt: Prompt = None,
    model: ModelName = None,
    max_new: MaxNew = 256,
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

    text = _prompt(prompt, may_be_blank=True)
    flags = {"model": model, "memory": memory, "backend": backend, "draft": draft}
    flags |= {"spine": spine, "trace": "buffered" if trace else None, "trace_path": trace_path}
    with Answers(json, profile=profile or None, **flags) as answers:
        answers.show_only(lambda: answers.model.complete(text, max_new=max_new))


def _prompt(given: str | None, may_be_blank: bool = False) -> str:
    if given is None and sys.stdin and not sys.stdin.isatty():
        from deltafin.tiers.text_files import decode_text

        # The last line break belongs to `echo` or the editor, not to the prompt.
        given = decode_text(sys.stdin.buffer.read(), "Standard input").removesuffix("\n")
    if not given or (given.isspace() and not may_be_blank):
        raise InputError("The prompt is empty: give one as an argument or on standard input.")
    return given
