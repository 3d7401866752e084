"""`deltafin chats`."""

from typing import Annotated

import typer

from deltafin.cli.shell.arguments import Json, Yes

app = typer.Typer(invoke_without_command=True)

Name = Annotated[str | None, typer.Argument(help="As the list has it. By default, the latest.")]


@app.callback()
def chats(context: typer.Context, json: Json = False) -> None:
    """List the conversations, the latest first."""
    from deltafin.cli.actions.chatting.chats import list_chats

    if not context.invoked_subcommand:
        list_chats(json)
    elif json:
        raise typer.BadParameter("put it after the command's name.", param_hint="--json")


@app.command()
def show(name: Name = None, json: Json = False) -> None:
    """Print a conversation's questions and answers."""
    from deltafin.cli.actions.chatting.chats import show_chat

    show_chat(name, json, is_whole=False)


@app.command()
def export(name: Name = None, json: Json = False) -> None:
    """Print all of a conversation, with its files and reasoning, as Markdown or JSON."""
    from deltafin.cli.actions.chatting.chats import show_chat

    show_chat(name, json, is_whole=True)


@app.command()
def rename(name: str, new_name: str) -> None:
    """Name a conversation, so that `deltafin forget` spares it."""
    from deltafin.cli.actions.chatting.chats import rename_chat

    rename_chat(name, new_name)


@app.command()
def stop(name: Annotated[str | None, typer.Argument(help="Needed if several run.")] = None) -> None:
    """Stop an answer that another process is making, and keep what it has."""
    from deltafin.cli.actions.chatting.chats import stop_chat

    stop_chat(name)


@app.command()
def delete(names: list[str], yes: Yes = False) -> None:
    """Delete conversations. On a terminal it asks first."""
    from deltafin.cli.actions.chatting.chats import delete_chats

    delete_chats(names, yes)
