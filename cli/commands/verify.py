"""`deltafin verify`."""

from typing import Annotated

from deltafin.cli.shell.arguments import installed_model, switch


def verify(
    model: Annotated[str | None, installed_model("By default, every model.")] = None,
    repair: Annotated[bool, switch("--repair", "Fetch what is damaged.")] = False,
    refetch: Annotated[
        bool, switch("--refetch", "Also download what no hash covers, to compare it.")
    ] = False,
) -> None:
    """Read and check all that is stored."""
    from deltafin.cli.actions.verify import verify_models

    verify_models(model, repair or refetch, refetch)
