"""`deltafin bench` and `bench replay`."""

from typing import Annotated, Any

import typer

from deltafin.cli.shell.arguments import Json, ModelName, option
from deltafin.cli.shell.flags import SETTINGS, given, with_flags
from deltafin.tiers.errors import InputError

MINUTES, MOST_MINUTES = 5, 600

app = typer.Typer(subcommand_metavar="[replay ...]")


@app.callback(invoke_without_command=True)
@with_flags({name: SETTINGS[name] for name in ("model", "store", "memory", "backend", "spine")})
def measure(
    context: typer.Context,
    tokens: Annotated[
        int | None, option("N", "How many to time. By default, ten seconds' worth.", min=1)
    ] = None,
    tune: Annotated[
        bool, typer.Option("--tune", help="Try the settings that depend on the machine.")
    ] = False,
    minutes: Annotated[
        float | None, option("N", f"The most that --tune takes. By default, {MINUTES}.")
    ] = None,
    save: Annotated[
        bool, typer.Option("--save", help="Write the winners of --tune into config.toml.")
    ] = False,
    json: Json = False,
    **flags: Any,
) -> None:
    """Measure the drives, the memory and decoding, and say what limits the speed."""
    flags = given(flags, SETTINGS)
    if context.invoked_subcommand:
        if json or tokens or flags or tune or save or minutes is not None:
            raise InputError("Options before `replay` do not reach it: put its own after it.")
    elif tune:
        if minutes is not None and not 0 < minutes <= MOST_MINUTES:
            raise InputError(f"--minutes must be more than 0, and at most {MOST_MINUTES}.")
        from deltafin.cli.actions.bench_tune import show_tuning

        show_tuning(flags, tokens, minutes or MINUTES, save, json)
    elif save or minutes is not None:
        raise InputError("--save and --minutes belong to --tune: add that.")
    else:
        from deltafin.cli.actions.bench import show_bench

        show_bench(flags, tokens, json)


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
