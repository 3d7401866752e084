"""`deltafin show`."""

from typing import Annotated

from deltafin.cli.shell.arguments import Json, installed_model


def show(
    model: Annotated[str | None, installed_model("By default, the default model.")] = None,
    json: Json = False,
) -> None:
    """Describe an installed model, without loading it."""
    from deltafin.cli.actions.models import show_model

    show_model(model, json)
