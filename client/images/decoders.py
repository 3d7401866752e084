"""Decodes an image file with one of four of Pillow's decoders, and turns it upright."""

import contextlib
import io
import struct
import threading
import warnings
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image
from PIL.GifImagePlugin import GifImageFile
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from deltafin.tiers.errors import InputError

LONGEST_SIDE = 100_000
"""Pillow keeps tables for each row and column, which for a mere line would outweigh its pixels."""


class ImageDecoder(NamedTuple):
    """`Image.open` is not used: its limit on pixels is a global, and below a phone's photo."""

    name: str
    open: Callable[[io.BytesIO], ImageFile]
    most_pixels: int
    pixel_bytes: int
    """The most that it takes to decode, turn and resize, for each of the file's pixels."""


DECODERS = {
    # A progressive file in CMYK holds 8 bytes of coefficients beside each pixel's 4.
    "image/jpeg": ImageDecoder("JPEG", JpegImageFile, 250_000_000, 12),
    # With alpha: the pixels, a premultiplied copy, and the two passes of the resize.
    "image/png": ImageDecoder("PNG", PngImageFile, 80_000_000, 16),
    # libwebp's two canvases, its own pixels if they are lossless, and Pillow's two copies.
    "image/webp": ImageDecoder("WebP", WebPImageFile, 80_000_000, 20),
    "image/gif": ImageDecoder("GIF", GifImageFile, 80_000_000, 4),
}

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PNG_PICTURE = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"}
_PNG_DEPTH_AT = 24
_FAULTS = OSError, SyntaxError, ValueError, EOFError, IndexError, struct.error

_one_at_a_time = threading.Lock()
"""Bounds the memory, and the filters of warnings belong to the process."""


def checked_size(data: bytes, media_type: str, name: str) -> tuple[int, int]:
    """The upright size of a file that decodes to its end and is within the limits."""
    decoder = DECODERS[media_type]
    try:
        with _opened(data, decoder) as picture:
            width, height = picture.size
            if width * height > decoder.most_pixels or max(width, height) > LONGEST_SIDE:
                raise _too_large(f"{name} is {width:,} by {height:,} pixels", decoder)
            picture.draft(None, (1, 1))  # A JPEG is still read whole, into 1/64 of the pixels.
            picture.load()
            return (height, width) if _orientation(picture) > 4 else (width, height)
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise _too_large(f"{name} has too many pixels", decoder) from None
    except _FAULTS as error:
        raise InputError(
            f"{name} is a {decoder.name} file that is damaged, cut short or of a rare kind: "
            "copy or export it again."
        ) from error


def upright(data: bytes, media_type: str) -> Image.Image:
    """The first frame of a checked file, in the file's own mode unless Pillow would spoil that."""
    with _opened(data, DECODERS[media_type]) as file:
        file.load()
        turn = _TURNS.get(_orientation(file))
        picture = file.copy() if turn is None else file.transpose(turn)
    if media_type == "image/png" and picture.mode in ("1", "L") and "transparency" in picture.info:
        # Pillow scales greys of 2 and 4 bits to 8, but not the one that is transparent.
        white = (1 << data[_PNG_DEPTH_AT]) - 1
        picture.info["transparency"] = (picture.info["transparency"] & white) * (255 // white)
    if picture.mode == "1":  # It would be resized by dropping pixels, and with them thin lines.
        return picture.convert("LA" if "transparency" in picture.info else "L")
    return _in_eight_bits(picture) if picture.mode == "I;16" else picture


@contextlib.contextmanager
def _opened(data: bytes, decoder: ImageDecoder) -> Iterator[ImageFile]:
    with _one_at_a_time, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")  # Of metadata that is of no use here.
        file = io.BytesIO(_bare_png(data) if decoder.open is PngImageFile else data)
        with contextlib.closing(decoder.open(file)) as picture:
            yield picture


def _bare_png(data: bytes) -> bytes:
    """Only the picture's chunks and EXIF.

    Pillow does not check the pixels' checksums, yet refuses a file for large or damaged metadata.
    """
    view, bare, start, kind = memoryview(data), bytearray(data[:8]), 8, b""
    while kind != b"IEND":
        length, kind = struct.unpack_from(">I4s", data, start)
        end = start + 8 + length
        is_sound = (zlib.crc32(view[start + 4 : end]),) == struct.unpack_from(">I", data, end)
        if not kind.isalpha() or (kind in _PNG_PICTURE and not is_sound):
            raise ValueError("a chunk fails its checksum")
        if is_sound and (kind in _PNG_PICTURE or kind == b"eXIf"):
            bare += view[start : end + 4]
        start = end + 4
    return bytes(bare)


def _orientation(picture: ImageFile) -> int:
    """EXIF's, from 1 to 8. As in browsers, one that cannot be read turns nothing."""
    with contextlib.suppress(*_FAULTS, TypeError, KeyError):
        exif = Image.Exif()
        exif.load(picture.info["exif"])
        if (orientation := exif[ExifTags.Base.Orientation]) in _TURNS:
            return int(orientation)
    return 1


def _in_eight_bits(picture: Image.Image) -> Image.Image:
    """Pillow would clip the greys at 255 of 65,535, which leaves a white sheet."""
    values = np.asarray(picture)
    grey = Image.fromarray((values >> 8).astype(np.uint8))
    if "transparency" in picture.info:
        grey.putalpha(Image.fromarray(values != picture.info["transparency"]))
    return grey


def _too_large(fact: str, decoder: ImageDecoder) -> InputError:
    return InputError(
        f"{fact}, and a {decoder.name} may have {decoder.most_pixels // 10**6} megapixels, "
        f"with {LONGEST_SIDE:,} on a side: scale it down or crop it."
    )
