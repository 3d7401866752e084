"""`deltafin forget`."""

from deltafin.cli.shell.arguments import Json, announced_settings
from deltafin.cli.shell.output import print_json, say


def forget(json: Json = False) -> None:
    """Delete the saved state of all conversations, and the last conversation's text."""
    from deltafin.client.last_chat import forget_all
    from deltafin.tiers.sizes import format_size

    size = forget_all(announced_settings().home)
    if json:
        print_json({"bytes": size})
    else:
        say(f"Deleted {format_size(size)} of saved state." if size else "Nothing was saved.")
