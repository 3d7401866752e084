"""`deltafin bench` and `bench replay`."""

from typing import Annotated, Any

import typer

from deltafin.cli.shell.arguments import Json, ModelName, option
from deltafin.cli.shell.flags import SETTINGS, given, with_flags
from deltafin.tiers.errors import InputError

app = typer.Typer(subcommand_metavar="[replay ...]")


@app.callback(invoke_without_command=True)
@with_flags({name: SETTINGS[name] for name in ("model", "store", "memory", "backend", "spine")})
def measure(
    context: typer.Context,
    tokens: Annotated[
        int | None, option("N", "How many to time. By default, ten seconds' worth.", min=1)
    ] = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Measure the drives, the memory and decoding, and say what limits the speed."""
    flags = given(flags, SETTINGS)
    if context.invoked_subcommand is None:
        from deltafin.cli.actions.bench import show_bench

        show_bench(flags, tokens, json)
    elif json or tokens or flags:
        raise InputError("Options before `replay` do not reach it: put its own after it.")


@app.command()
def replay(
    trace: Annotated[str, typer.Argument(help="A router trace: .jsonl, gzipped or not, or .npz.")],
    slots: Annotated[
        list[int] | None, option("N", "A cache's size in experts. May be repeated.", min=0)
    ] = None,
    size: Annotated[
        list[str] | None,
        typer.Option("--size", metavar="SIZE", help="The same in bytes, without the spine."),
    ] = None,
    model: ModelName = None,
    json: Json = False,
) -> None:
    """Run the daemon's cache policy over a trace, beside per-layer LRU and Belady."""
    from deltafin.cli.actions.bench_replay import show_replay

    show_replay(trace, slots or [], size or [], model, json)
