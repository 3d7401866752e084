"""The `deltafin` command. Each subcommand imports what it needs, so that the others stay quick."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from deltafin.cli.shell import Json, Memory, new_app, run
from deltafin.tiers.errors import InputError

if TYPE_CHECKING:
    from deltafin.client.decoding.reply import Reply

app = new_app("Runs mixture-of-experts models far larger than memory.")

ModelName = Annotated[
    str | None,
    typer.Option("--model", metavar="M", help="An alias (granite, kimi-k3), hub repo or folder."),
]
MaxNew = Annotated[int | None, typer.Option(metavar="N", min=1, help="The most tokens to make.")]
Backend = Annotated[str | None, typer.Option(metavar="auto|mlx|native", help="What computes.")]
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
    profile: Profile = False,
    json: Json = False,
) -> None:
    """Answer one prompt, or without one hold a conversation."""
    from deltafin.cli.answers import Answers

    text = None if prompt is None and sys.stdin and sys.stdin.isatty() else _prompt(prompt)
    flags = {"model": model, "memory": memory, "backend": backend, "effort": effort}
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
    profile: Profile = False,
    json: Json = False,
) -> None:
    """Continue a text, with no chat format."""
    from deltafin.cli.answers import Answers

    text = _prompt(prompt, may_be_blank=True)
    flags = {"model": model, "memory": memory, "backend": backend}
    with Answers(json, profile=profile or None, **flags) as answers:
        answers.show_only(lambda: answers.model.complete(text, max_new=max_new))


@app.command()
def setup(
    model: Annotated[str, typer.Argument(help="An alias, hub repo or folder.")],
    full: Annotated[bool, typer.Option("--full", help="Fetch everything.")] = False,
    stream: Annotated[
        bool, typer.Option("--stream", help="Fetch the spine, and experts when they are needed.")
    ] = False,
    layers: Annotated[
        str | None, typer.Option(metavar="A-B", help="Fetch only these layers' experts.")
    ] = None,
    rate_limit: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The most to fetch in a second.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what it takes.")] = False,
    json: Json = False,
) -> None:
    """Install a model, whole if it fits, and make it the default. Run it again to resume."""
    from deltafin.cli import store

    store.set_up(model, full, stream, layers, rate_limit, dry_run, json)


@app.command()
def verify(
    model: Annotated[str | None, typer.Argument(help="By default, every model.")] = None,
    repair: Annotated[bool, typer.Option("--repair", help="Fetch what is damaged.")] = False,
) -> None:
    """Read and check all that is stored."""
    from deltafin.cli import store

    store.verify(model, repair)


@app.command()
def remove(
    model: str,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
) -> None:
    """Delete what was downloaded of a model. A folder is only forgotten."""
    from deltafin.cli import store

    store.remove(model, yes)


@app.command()
def status(json: Json = False) -> None:
    """Show the daemon, and what is held of each model."""
    from deltafin.cli.status import show_status

    show_status(json, with_models=True)


def _prompt(given: str | None, may_be_blank: bool = False) -> str:
    if given is None and sys.stdin and not sys.stdin.isatty():
        from deltafin.tiers.text_files import decode_text

        # The last line break belongs to `echo` or the editor, not to the prompt.
        given = decode_text(sys.stdin.buffer.read(), "Standard input").removesuffix("\n")
    if not given or (given.isspace() and not may_be_blank):
        raise InputError("The prompt is empty: give one as an argument or on standard input.")
    return given


def main() -> None:
    run(app, "deltafin")


if __name__ == "__main__":
    main()
