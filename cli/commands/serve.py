"""`deltafin serve`."""

import signal
from typing import Annotated

from deltafin.cli.shell.arguments import option
from deltafin.cli.shell.flags import SETTINGS, with_flags
from deltafin.cli.shell.output import Log
from deltafin.cli.shell.pooling import pooled
from deltafin.tiers.errors import InputError


@with_flags(SETTINGS, without=("trace", "trace_path", "profile"))
@pooled
def serve(
    host: Annotated[str, option("H", "Any but a loopback address needs an API key.")] = "127.0.0.1",
    port: Annotated[int, option("P", "0 takes any free one.", min=0, max=65535)] = 8000,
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
    **flags: object,
) -> None:
    """Answer OpenAI's and Anthropic's APIs, for chat front ends, SDKs and coding agents."""
    from deltafin.cli.shell.interrupts import exit_on_interrupt
    from deltafin.cli.shell.progress import Terminal

    Log.may_stall = False  # Or a reader that stops reading would stop every answer.
    terminal = Terminal(estimates=True)
    with exit_on_interrupt(terminal.end_progress, at_once=True), terminal:
        from deltafin.client.server.limits import Limits
        from deltafin.daemon.settings import load_settings

        limits = Limits(parallel, queue, _parked_memory(parked_memory), think_budget=think_budget)
        settings = load_settings(api_key=api_key, **flags)

        from deltafin.client.server.lifecycle import Server

        server = Server(settings, host, port, limits, terminal)
    # As an exception, so that the unfinished work is saved on the way out.
    signal.signal(signal.SIGTERM, _leave)
    with terminal, server:
        guard = "with the API key" if settings.api_key else "to this machine only"
        terminal.inform(f"Serving {server.default_name} at {server.url}/v1, {guard}.")
        server.answer()


def _parked_memory(text: str) -> int | None:
    from deltafin.daemon.setting_parsers import size_or_off

    try:
        return size_or_off(text)
    except InputError as error:
        raise InputError(f"--parked-memory: {error}") from None


def _leave(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second must not break off the saving.
    raise SystemExit(0)
