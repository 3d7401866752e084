"""An image file as a message brings it: its limits, its check, and its data URL."""

import base64
import binascii
import hashlib
import re
import threading
from dataclasses import dataclass, field
from urllib.parse import unquote_to_bytes

from deltafin.tiers.errors import InputError
from deltafin.tiers.sizes import format_need, format_size

MOST_BYTES = 100_000_000
"""Of one file. The limits on its pixels are in `decoders.py`."""
MOST_IMAGES = 500
"""In one request, counting the earlier turns."""

_TAKEN = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/webp": rb"RIFF....WEBPVP8",
    "image/gif": rb"GIF8[79]a(?=.{0,1000}[\x00-\x08])",  # Text may start with those letters.
}
_REFUSED = {
    "an AVIF": rb"\0...ftyp(avi[fs]|m[is]f1....(....){0,6}avi[fs])",
    "a HEIC": rb"\0...ftyp(hei[cxms]|hev[cxms]|m[is]f1)",
    "a TIFF or camera raw": rb"II[*+]\0|MM\0[*+]|\0...ftypcrx |FUJIFILMCCD-RAW",
    "a BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "a JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "a JPEG 2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "a Photoshop": rb"8BPS\0",
    "an icon": rb"\0\0\x01\0[^\0]\0",
}
_SVG = re.compile(rb"(\xef\xbb\xbf)?\s*(<[?!][^>]*>\s*)*<svg[\s>]")
_HEAD_BYTES = 4096
_DATA_URL = re.compile(r"\s{0,100}data:([^,]{0,1000}),", re.IGNORECASE)
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
_REMEMBERED = 4 * MOST_IMAGES

_sizes: dict[bytes, tuple[int, int]] = {}
"""Of the files that passed the check, by digest, since a server gets them again in every turn."""
_sizes_lock = threading.Lock()


@dataclass(frozen=True)
class Image:
    """A file that has passed `read_image`."""

    data: bytes = field(repr=False, compare=False)
    media_type: str
    width: int
    """Once it is turned upright, as is the height."""
    height: int
    digest: bytes
    """The SHA-256 of `data`."""


def is_image(data: bytes) -> bool:
    """Also true of the types that `read_image` refuses by name, except SVG, which is text.

    A file's first 4 KiB are enough.
    """
    return bool(_type_among(_TAKEN, data) or _type_among(_REFUSED, data))


def read_image(data: bytes, name: str) -> Image:
    """Checks the whole file. `name` starts the sentence of the InputError."""
    check_bytes(len(data), name)
    media_type = _type_among(_TAKEN, data)
    if not media_type:
        raise _other_type(data, name)
    digest = hashlib.sha256(data).digest()
    with _sizes_lock:
        size = _sizes.pop(digest, None)
    if size is None:
        from deltafin.client.images.decoders import checked_size  # Text needs no Pillow.

        size = checked_size(data, media_type, name)
    with _sizes_lock:
        _sizes[digest] = size
        if len(_sizes) > _REMEMBERED:
            del _sizes[next(iter(_sizes))]
    return Image(data, media_type, *size, digest)


def image_in_url(url: str, name: str) -> Image:
    """Of a data URL, whatever media type it states. Nothing is ever fetched or opened."""
    start = _DATA_URL.match(url)
    if not start:
        raise InputError(
            f"{name} is not a data URL, and Deltafin neither fetches addresses nor opens paths: "
            "send the file itself, as data:image/png;base64,..."
        )
    if len(url) > 3 * MOST_BYTES + start.end():  # Before any copy. No encoding is wider.
        check_bytes(len(url) * 3 // 4, name)
    data = url[start.end() :].encode(errors="replace")
    if b"%" in data:
        data = _unquoted(data)
    if "base64" in start[1].lower() or not (is_image(data) or _SVG.match(data, 0, _HEAD_BYTES)):
        data = _from_base64(data, name)
    return read_image(data, name)


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{base64.b64encode(image.data).decode()}"


def check_bytes(size: int, name: str) -> None:
    """For a caller that knows a file's size before it reads it."""
    if size > MOST_BYTES:
        raise InputError(
            f"{name} is {format_need(size)}, and an image may be {format_size(MOST_BYTES)}: "
            "scale it down, or save it as a JPEG."
        )


def check_count(count: int) -> None:
    """Call it before the images are read."""
    if count > MOST_IMAGES:
        raise InputError(
            f"The messages have {count:,} images, and a request may have {MOST_IMAGES}: "
            "send fewer, or start a new conversation."
        )


def _type_among(signatures: dict[str, bytes], data: bytes) -> str | None:
    return next((kind for kind, start in signatures.items() if re.match(start, data, re.S)), None)


def _other_type(data: bytes, name: str) -> InputError:
    if not data:
        return InputError(f"{name} is empty: send the image's file again.")
    kind = "an SVG" if _SVG.match(data, 0, _HEAD_BYTES) else _type_among(_REFUSED, data)
    if not kind:
        return InputError(f"{name} is not a PNG, JPEG, WebP or GIF image: send one of those.")
    return InputError(
        f"{name} is {kind} image, which Deltafin does not read: export it as a JPEG or PNG."
    )


def _unquoted(data: bytes) -> bytes:
    """In pieces, cut outside the escapes, since the library holds an object for each."""
    pieces = re.finditer(rb".{1,65536}(?:(?<!%)(?<!%.)|\Z)|.{1,65536}", data, re.S)
    return b"".join(unquote_to_bytes(piece[0]) for piece in pieces)


def _from_base64(text: bytes, name: str) -> bytes:
    text = text.translate(_STANDARD_ALPHABET, b" \t\r\n").rstrip(b"=")
    check_bytes(len(text) * 3 // 4, name)
    try:
        return base64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    except binascii.Error:
        raise InputError(
            f"{name} is not valid base64, or is cut short: encode the whole file again."
        ) from None
