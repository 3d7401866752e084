"""`deltafin remove`."""

from deltafin.cli.shell.arguments import Yes


def remove(model: str, yes: Yes = False) -> None:
    """Delete what was downloaded of a model. A folder is only forgotten."""
    from deltafin.cli.actions.remove import remove_model

    remove_model(model, yes)
