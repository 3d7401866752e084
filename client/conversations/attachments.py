"""Text files and images that go with a question, and how the model is shown them."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace

from deltafin.client.conversations.records import AttachedImage, Attachment, Turn
from deltafin.client.images import files as image_files
from deltafin.client.images.files import Image, is_image, read_image
from deltafin.tiers.errors import InputError
from deltafin.tiers.sizes import format_size
from deltafin.tiers.system.files import decode_text

MOST_BYTES = 16_000_000
"""Of one question's text files together: several times the longest context."""
MOST_IMAGE_BYTES = 150_000_000
"""Of its images together. In base64 they still fit in one request of the page."""
MOST_FILES = 200
LONGEST_FILE_NAME = 300


def attached(files: Sequence[Attachment], name: str, data: bytes) -> tuple[Attachment, ...]:
    """Those files and one more, which is an image or a text by its content."""
    name = "".join(c if c.isprintable() else " " for c in name[-LONGEST_FILE_NAME:]).strip()
    if len(files) >= MOST_FILES:
        raise InputError(f"A question takes at most {MOST_FILES} files: attach fewer.")
    return *files, (_image if is_image(data) else _text)(files, name, data)


def attached_stream(
    files: Sequence[Attachment], name: str, stream: BinaryIO, size: int = 0
) -> tuple[Attachment, ...]:
    """`size` is the file's, where it states one."""
    data = stream.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES and is_image(data):
        image_files.check_bytes(size, name)
        data += stream.read(image_files.MOST_BYTES + 1 - len(data))
    return attached(files, name, data)


def attached_path(files: Sequence[Attachment], path: str) -> tuple[Attachment, ...]:
    try:
        with Path(path).expanduser().open("rb") as stream:
            return attached_stream(files, path, stream, os.fstat(stream.fileno()).st_size)
    except IsADirectoryError:
        raise InputError(f"{path} is a folder: attach the files in it one by one.") from None
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path} ({cause}): check the path.") from None


def images_in(files: Iterable[Attachment]) -> list[Image]:
    """But for those whose file is not there."""
    return [image for file in files if (image := image_of(file))]


def image_of(file: Attachment) -> Image | None:
    if not ((known := file.image) and file.data):
        return None
    digest = bytes.fromhex(known.digest)
    return Image(file.data, known.media_type, known.width, known.height, digest)


def with_rows(files: Sequence[Attachment], rows: Iterable[int]) -> tuple[Attachment, ...]:
    """`rows` are those of `images_in(files)`."""
    counts = iter(rows)
    return tuple(
        replace(file, image=replace(file.image, rows=next(counts)))
        if file.image and file.data
        else file
        for file in files
    )


def described(file: Attachment) -> str:
    if not (image := file.image):
        return f"{file.name} ({format_size(file.size)})"
    rows = f", {image.rows:,} row{'s' * (image.rows != 1)} of the prompt" if image.rows else ""
    return f"{file.name} ({image.width:,} by {image.height:,} pixels{rows})"


def content_of(turn: Turn) -> str:
    """All but its images. The files come first, so that an edited question reuses their state."""
    parts = [
        f"[The image {file.name} is left out.]"
        if file.image
        else f"{file.name}:\n{fenced(file.text)}"
        for file in turn.files
        if not file.data
    ]
    return "\n\n".join([*parts, turn.question] if turn.question else parts)


def fenced(text: str) -> str:
    """As a block of Markdown that nothing in it can close."""
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    body = text.removesuffix("\n")
    return f"{fence}\n{body}\n{fence}"


def _text(files: Sequence[Attachment], name: str, data: bytes) -> Attachment:
    if len(data) + sum(file.size for file in files if not file.image) > MOST_BYTES:
        raise InputError(
            f"With {name}, the files have more than {format_size(MOST_BYTES)} of text: attach only "
            "the part that matters."
        )
    try:
        return Attachment(name, len(data), decode_text(data, name))
    except InputError as error:
        other = "If it is no text, attach it as a PNG, JPEG, WebP or GIF image."
        raise InputError(f"{error} {other}") from error


def _image(files: Sequence[Attachment], name: str, data: bytes) -> Attachment:
    image = read_image(data, name)
    if len(data) + sum(file.size for file in files if file.image) > MOST_IMAGE_BYTES:
        raise InputError(
            f"With {name}, the images have more than {format_size(MOST_IMAGE_BYTES)}: attach "
            "fewer, or scale them down."
        )
    known = AttachedImage(image.digest.hex(), image.media_type, image.width, image.height)
    return Attachment(name, len(data), image=known, data=data)
