"""`deltafin use`."""

from typing import Annotated

from deltafin.cli.shell.arguments import installed_model


def use(
    model: Annotated[str | None, installed_model("Without one, print the default.")] = None,
) -> None:
    """Make an installed model the default."""
    from deltafin.cli.actions.models import print_default, use_model

    print_default() if model is None else use_model(model)
