"""Text files that go with a question, and how the model is shown them."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from deltafin.client.conversations.records import Attachment, Turn
from deltafin.tiers.errors import InputError
from deltafin.tiers.sizes import format_size
from deltafin.tiers.system.files import decode_text

MOST_BYTES = 16_000_000
"""Of one question's files together: several times the longest context."""
MOST_FILES = 200
LONGEST_FILE_NAME = 300


def attached(files: Sequence[Attachment], name: str, data: bytes) -> tuple[Attachment, ...]:
    """Those files and one more."""
    name = "".join(c if c.isprintable() else " " for c in name[-LONGEST_FILE_NAME:]).strip()
    if len(files) >= MOST_FILES:
        raise InputError(f"A question takes at most {MOST_FILES} files: attach fewer.")
    if len(data) + sum(file.size for file in files) > MOST_BYTES:
        raise InputError(
            f"With {name}, the files have more than {format_size(MOST_BYTES)}: attach only the "
            "part that matters."
        )
    return *files, Attachment(name, len(data), decode_text(data, name))


def attached_stream(
    files: Sequence[Attachment], name: str, stream: BinaryIO
) -> tuple[Attachment, ...]:
    return attached(files, name, stream.read(MOST_BYTES + 1))


def attached_path(files: Sequence[Attachment], path: str) -> tuple[Attachment, ...]:
    try:
        with Path(path).expanduser().open("rb") as stream:
            return attached_stream(files, path, stream)
    except IsADirectoryError:
        raise InputError(f"{path} is a folder: attach the files in it one by one.") from None
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path} ({cause}): check the path.") from None


def content_of(turn: Turn) -> str:
    """The files come first, so that an edited question reuses their saved state."""
    parts = [f"{file.name}:\n{fenced(file.text)}" for file in turn.files]
    return "\n\n".join([*parts, turn.question] if turn.question else parts)


def fenced(text: str) -> str:
    """As a block of Markdown that nothing in it can close."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    body = text.removesuffix("\n")
    return f"{fence}\n{body}\n{fence}"
