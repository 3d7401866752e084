"""Gives the file of an image part. A string is only ever a data URL, so no JSON opens a path."""

import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from deltafin.client.images.files import MOST_BYTES, Image, check_bytes, image_in_url, read_image
from deltafin.client.text.image_parts import JSON_TYPES
from deltafin.tiers.errors import InputError

if TYPE_CHECKING:
    import PIL.Image

_PNG_MODES = "1", "L", "LA", "I;16", "P", "RGB", "RGBA"


def image_from(source: object, name: str) -> Image:
    if isinstance(source, Image):
        return source
    if isinstance(source, str):
        return image_in_url(source, name)
    if isinstance(source, bytes | bytearray | memoryview):
        return read_image(bytes(source), name)
    if isinstance(source, Path):
        return read_image(_contents(source), str(source))
    # Whoever has one of Pillow's images has imported it.
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(source, pillow.Image):
        return read_image(_as_png(source, name), name)
    if not isinstance(source, JSON_TYPES):
        kind = type(source).__name__
        raise InputError(f"{name} is of the type {kind}: pass bytes, a Path or a Pillow image.")
    raise InputError(
        f"{name} is not in the part, and no file is stored here: "
        "send the file itself, as data:image/png;base64,..."
    )


def _contents(path: Path) -> bytes:
    try:
        check_bytes(path.stat().st_size, str(path))
        with path.open("rb") as file:
            return file.read(MOST_BYTES + 1)  # A pipe or a device states no size.
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}): check its path.") from error


def _as_png(picture: "PIL.Image.Image", name: str) -> bytes:
    """With its mode and its EXIF tag, so that it gives the rows that its file would."""
    file = io.BytesIO()
    try:
        exif = picture.getexif()
        if picture.mode not in _PNG_MODES:
            picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
        picture.save(file, "PNG", compress_level=1, exif=exif)
    except (OSError, ValueError, SystemError) as error:
        raise InputError(f"{name} cannot be read ({error}): pass its file instead.") from error
    return file.getvalue()
