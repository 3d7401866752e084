"""`deltafin doctor`."""

from typing import Annotated

import typer

from deltafin.cli.shell.arguments import Json


def doctor(
    checks: Annotated[
        list[str] | None, typer.Argument(metavar="[CHECK]...", help="By default, all.")
    ] = None,
    json: Json = False,
) -> None:
    """Check that this machine can run Deltafin, and say how to mend what fails."""
    from deltafin.cli.actions.doctor import run_doctor

    run_doctor(checks or [], json)
