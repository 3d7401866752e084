"""`deltafin remove`."""

from typing import Annotated

from deltafin.cli.shell.arguments import Yes, installed_model


def remove(
    model: Annotated[str, installed_model("A name from `deltafin list`.")], yes: Yes = False
) -> None:
    """Delete what was downloaded of a model. A folder is only forgotten."""
    from deltafin.cli.actions.remove import remove_model

    remove_model(model, yes)
