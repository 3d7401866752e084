"""`deltafin perplexity`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from deltafin.cli.shell.arguments import Json, option
from deltafin.cli.shell.flags import SETTINGS, given, with_flags
from deltafin.cli.shell.output import print_json
from deltafin.cli.shell.pooling import pooled
from deltafin.tiers.errors import InputError
from deltafin.tiers.sizes import format_size

MOST_BYTES = 20_000_000
"""Tokenizing takes a hundred times a text's size in memory."""


@with_flags(SETTINGS, without=("effort", "draft", "profile"))
@pooled
def perplexity(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A text.")],
    window: Annotated[
        int | None, option("N", "The tokens that are read together; 4,096 by default.", min=2)
    ] = None,
    json: Json = False,
    **flags: Any,
) -> None:
    """Measure how well the model foretells a text."""
    from deltafin.cli.actions.answers import Answers
    from deltafin.cli.shell.interrupts import exit_on_interrupt
    from deltafin.client.perplexity import measure
    from deltafin.tiers.system.files import decode_text

    with file.open("rb") as opened:
        data = opened.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise InputError(f"{file} is larger than {format_size(MOST_BYTES)}: give a part of it.")
    if not (text := decode_text(data, str(file))):
        raise InputError(f"{file} is empty: give a file with some text.")
    with (
        Answers(False, **given(flags, SETTINGS), draft="off") as answers,
        answers.terminal,
        exit_on_interrupt(lambda: None, at_once=False),
    ):
        found = measure(answers.model, text, window)
    if json:
        print_json(
            vars(found) | {"perplexity": found.perplexity, "bits_per_byte": found.bits_per_byte}
        )
    else:
        print(
            f"Perplexity {found.perplexity:.4f} over {found.tokens:,} tokens, "
            f"or {found.bits_per_byte:.4f} bits a byte."
        )
