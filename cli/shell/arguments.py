"""What both commands take from the shell: their arguments, settings and input."""

import fcntl
import os
import sys
import termios
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperGroup

from deltafin.cli.shell.completion import choices_in, installed_names, model_names
from deltafin.cli.shell.output import warn
from deltafin.tiers.errors import InputError

if TYPE_CHECKING:
    from deltafin.daemon.settings import Settings


def option(metavar: str, summary: str, **limits: Any) -> Any:
    """A flag that takes a value."""
    limits.setdefault("autocompletion", choices_in(metavar))
    return typer.Option(metavar=metavar, help=summary, **limits)


def installed_model(summary: str) -> Any:
    """An argument that names one."""
    return typer.Argument(help=summary, autocompletion=installed_names)


def switch(flag: str, summary: str) -> Any:
    return typer.Option(flag, help=summary)


Json = Annotated[bool, switch("--json", "Print one JSON object.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Delete without asking.")]
ModelName = Annotated[
    str | None,
    typer.Option(
        "--model",
        metavar="M",
        help="A name from `deltafin list`, an alias (granite, kimi-k3, kimi-k3.1), hub repo or "
        "folder.",
        autocompletion=model_names,
    ),
]
Memory = Annotated[
    str | None, option("SIZE", "The daemon's cache, such as 8GB. By default, what is free.")
]


def new_app(summary: str, other_names: Mapping[str, str] | None = None) -> typer.Typer:
    """`other_names` has the command to suggest for each word that another program uses."""

    class Commands(TyperGroup):
        def resolve_command(self, ctx: Any, args: list[str]) -> Any:
            if other_names and args[0] in other_names and not ctx.resilient_parsing:
                ctx.fail(f"No such command {args[0]!r}. Did you mean `{other_names[args[0]]}`?")
            return super().resolve_command(ctx, args)

    app = typer.Typer(
        cls=Commands,
        help=summary,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )

    @app.callback()
    def options(
        version: Annotated[
            bool, typer.Option("--version", help="Print the version.", callback=_print_version)
        ] = False,
    ) -> None:
        pass

    return app


def announced_settings(**flags: object) -> "Settings":
    """The settings, with a warning for each that has no effect."""
    from deltafin.daemon.settings import load_settings  # `--help` does not need it.

    settings = load_settings(**flags)
    for warning in settings.warnings:
        warn(warning)
    return settings


def confirm(question: str) -> None:
    """Returns only if the answer is yes."""
    if not (sys.stdin and sys.stdin.isatty()):
        raise InputError(f"{question} There is no terminal to ask on: pass --yes.")
    typer.confirm(question, abort=True, err=True)


def has_unread_input() -> bool:
    """Whether a pipe or a file on standard input holds data now."""
    try:
        waiting = fcntl.ioctl(0, termios.FIONREAD, bytes(4))
    except OSError:
        return False
    return any(waiting) and not os.isatty(0)


def _print_version(context: typer.Context, asked: bool) -> None:
    if asked and not context.resilient_parsing:  # As it is during completion.
        from importlib.metadata import version

        print(version("deltafin"))
        raise typer.Exit
