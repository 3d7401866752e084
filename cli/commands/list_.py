"""`deltafin list`."""

from deltafin.cli.shell.arguments import Json


def list_(json: Json = False) -> None:
    """List the installed models. A star marks the default."""
    from deltafin.cli.actions.models import list_models

    list_models(json)
