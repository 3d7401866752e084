"""The command that serves a model over HTTP."""

import typer

app = typer.Typer()
