"""`deltafin status`."""

from typing import Annotated

from deltafin.cli.shell.arguments import Json, switch


def status(
    json: Json = False,
    watch: Annotated[bool, switch("--watch", "Show it anew every second.")] = False,
) -> None:
    """Show the daemon, the drives, and what is where of each model."""
    from deltafin.cli.actions.status import show_status

    show_status(json, with_models=True, watch=watch)
