"""`deltafin serve`."""

from pathlib import Path
from typing import Annotated

import typer

from deltafin.cli.shell.arguments import option, switch
from deltafin.cli.shell.flags import SETTINGS, with_flags


@with_flags(SETTINGS, without=("trace", "trace_path", "profile"))
def serve(
    host: Annotated[
        str | None, option("H", "127.0.0.1 unless set. 0.0.0.0, for the LAN, needs an API key.")
    ] = None,
    port: Annotated[
        int | None, option("P", "8000 unless set. 0 takes any free one.", min=0, max=65535)
    ] = None,
    api_key: Annotated[
        str | None, option("KEY", "What clients must show. DELTAFIN_API_KEY is safer.")
    ] = None,
    parallel: Annotated[int, option("N", "The most answers that share a pass.", min=1)] = 8,
    queue: Annotated[int, option("N", "The most that wait beside them.", min=0)] = 64,
    parked_memory: Annotated[
        str, option("SIZE", "For the work of clients that have hung up.")
    ] = "auto",
    think_budget: Annotated[
        int | None, option("N", "The most tokens that any answer thinks for.", min=0)
    ] = None,
    detach: Annotated[bool, switch("--detach", "Run in the background.")] = False,
    stop: Annotated[bool, switch("--stop", "Stop the server that runs in the background.")] = False,
    detached: Annotated[bool, typer.Option("--detached", hidden=True)] = False,
    service_log: Annotated[Path | None, typer.Option(hidden=True)] = None,
    **flags: object,
) -> None:
    """Serve a chat page, and OpenAI's and Anthropic's APIs for front ends, SDKs and agents."""
    if detach and stop:
        raise typer.BadParameter("to restart, give --stop first, and --detach in a second command.")

    from deltafin.cli.actions import serve as action

    flags |= {"host": host, "port": port, "api_key": api_key}
    own = action.LimitFlags(parallel, queue, parked_memory, think_budget)
    if stop:
        action.stop()
    elif detach:
        action.detach(own, flags)
    elif service_log:
        action.run_as_service(service_log, own, flags)
    elif detached:
        action.run_detached(own, flags)
    else:
        action.run_here(own, flags)
