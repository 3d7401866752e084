"""Which files and data URLs are taken, and the sentence for those that are not."""

import base64
import random
import struct
import subprocess
import sys
import tracemalloc
import zlib
from urllib.parse import quote, quote_from_bytes

import PIL.Image
import pytest

from deltafin.client.images import decoders, files
from deltafin.client.images.files import check_count, data_url, image_in_url, is_image, read_image
from deltafin.tiers.errors import InputError
from support.vision import HEIC, image_file, picture, png_chunk, saved, url_of

pytestmark = pytest.mark.filterwarnings("error")
FORMATS = "PNG", "JPEG", "WEBP", "GIF"
SVG = b'<?xml version="1.0"?>\n<!-- A logo -->\n<svg xmlns="http://www.w3.org/2000/svg"/>'


def claiming(format, width, height):
    """A small file whose header states that size."""
    data = bytearray(saved(picture(mode="RGBA" if format == "WEBP" else "RGB"), format))
    if format == "PNG":
        data[8:33] = png_chunk(b"IHDR", struct.pack(">II", width, height) + data[24:29])
    elif format == "JPEG":
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, height, width)
    elif format == "GIF":
        struct.pack_into("<HH", data, 6, width, height)
    else:
        data = bytearray(saved(picture(), format, save_all=True, append_images=[picture(seed=1)]))
        data[24:30] = (width - 1).to_bytes(3, "little") + (height - 1).to_bytes(3, "little")
    return bytes(data)


@pytest.mark.parametrize("format", FORMATS)
def test_a_file_is_known_by_its_content_and_survives_its_data_url(format):
    data = image_file(format=format)
    image = read_image(data, "It")
    assert (image.media_type, image.width, image.height) == (f"image/{format.lower()}", 61, 45)
    assert is_image(data[:4096])
    assert image_in_url(data_url(image), "It").data == data
    assert image.digest != read_image(image_file(seed=1, format=format), "It").digest


@pytest.mark.parametrize(
    "write",
    [
        lambda data: url_of(data, "image/jpeg"),
        lambda data: url_of(data, ""),
        lambda data: url_of(data, "application/octet-stream;name=a.png;charset=utf-8"),
        lambda data: url_of(data).rstrip("="),
        lambda data: f" DATA:image/png;BASE64, {base64.encodebytes(data).decode()}\r\n",
        lambda data: f"data:image/png;base64,{base64.urlsafe_b64encode(data).decode()}",
        lambda data: f"data:image/png;base64,{quote(base64.b64encode(data), safe='')}",
        lambda data: f"data:image/png,{base64.b64encode(data).decode()}",
        lambda data: f"data:image/png,{quote_from_bytes(data)}",
    ],
)
def test_data_urls_are_read_as_clients_write_them(write):
    data = image_file() + random.Random(0).randbytes(100_000)
    for end in range(3):  # Each length of padding.
        assert image_in_url(write(data + bytes(end)), "It").data == data + bytes(end)


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("https://example.invalid/cat.png", "neither fetches.*send the file itself"),
        ("file:///photos/cat.png", "nor opens paths"),
        ("cat.png", "nor opens paths"),
        (base64.b64encode(b"bare").decode(), "not a data URL"),
        ("data:image/png;base64,", "is empty"),
        ("data:image/png;base64,b'iVBOR'", "not valid base64"),
        ("data:image/png;base64,iVBOR", "not valid base64"),
        ("data:image/png;base64,\ud800é", "not valid base64"),
        (f"data:image/svg+xml,{quote_from_bytes(SVG)}", "an SVG image"),
        (url_of(b"%PDF-1.7"), "not a PNG, JPEG, WebP or GIF"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_other_urls_get_a_sentence(url, said):
    with pytest.raises(InputError, match=f"^The image .*{said}"):
        image_in_url(url, "The image")


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (HEIC, "HEIC"),
        (b"\0\0\0\x1cftypavif\0\0\0\0avifmif1miaf", "AVIF"),
        (b"\0\0\0\x1cftypmif1\0\0\0\0mif1avifmiaf", "AVIF"),
        (image_file(format="TIFF"), "TIFF"),
        (image_file(format="BMP"), "BMP"),
        (image_file(format="ICO"), "icon"),
        (SVG, "SVG"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_image_types_are_refused_by_name(data, kind):
    assert is_image(data) == (kind != "SVG")
    with pytest.raises(InputError, match=f"^a.img is an? {kind}.*export it as a JPEG or PNG"):
        read_image(data, "a.img")


@pytest.mark.parametrize(
    "text", [b"", b"BMW sales rose by a tenth in May.", b"GIF89a is a format.\n", b"MM", b"RIFF"]
)
def test_text_that_starts_like_an_image_is_none(text):
    assert not is_image(text)


@pytest.mark.parametrize("options", [{}, {"progressive": True, "lossless": True}])
@pytest.mark.parametrize("format", FORMATS)
def test_a_file_that_is_cut_short_is_refused(format, options):
    data = saved(picture(), format, **options)
    for length in range(20, len(data) - 8, len(data) // 25):
        with pytest.raises(InputError, match=r"cut short.*export it again"):
            read_image(data[:length], "It")


def test_a_png_with_a_changed_pixel_fails_its_checksum():
    data = bytearray(saved(picture(), compress_level=0))
    data[-30] ^= 1
    with pytest.raises(InputError, match="damaged"):
        read_image(bytes(data), "It")


@pytest.mark.parametrize("format", FORMATS)
def test_a_damaged_file_is_refused_or_else_decodes_to_the_size_that_was_told(format):
    exif, rng, refused = PIL.Image.Exif(), random.Random(0), 0
    exif[274], exif[282], exif[296] = 6, 72.0, 2
    sound = saved(picture((20, 12)), format, exif=exif)
    for _ in range(150):
        data = bytearray(sound)
        for _ in range(2):
            data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        try:
            image = read_image(bytes(data), "It")
        except InputError:
            refused += 1
        else:
            size = decoders.upright(image.data, image.media_type).size
            assert size == (image.width, image.height)
    assert refused


@pytest.mark.parametrize(
    ("format", "size", "megapixels"),
    [
        ("JPEG", (20_000, 12_501), 250),
        ("PNG", (10_000, 8_001), 80),
        ("PNG", (2**31 - 1, 2**31 - 1), 80),
        ("PNG", (1, 100_001), 80),
        ("WEBP", (10_000, 8_001), 80),
        ("WEBP", (16_383, 16_383), 80),
        ("GIF", (65_535, 65_535), 80),
    ],
)
def test_too_many_pixels_are_refused_from_the_header(format, size, megapixels, monkeypatch):
    data = claiming(format, *size)
    monkeypatch.delattr(PIL.Image.core, "new")  # No pixel is allocated.
    with pytest.raises(InputError, match=f"may have {megapixels} megapixels.*scale it down"):
        read_image(data, "It")


@pytest.mark.slow
def test_a_photo_of_200_megapixels_is_taken_and_pillow_keeps_its_own_limit():
    before = PIL.Image.MAX_IMAGE_PIXELS
    image = read_image(saved(PIL.Image.new("L", (16_320, 12_240)), "JPEG"), "It")
    assert decoders.upright(image.data, image.media_type).size == (16_320, 12_240)
    assert before == PIL.Image.MAX_IMAGE_PIXELS < image.width * image.height / 2


def test_too_many_bytes_are_refused_without_a_copy(monkeypatch):
    data = image_file()
    monkeypatch.setattr(files, "MOST_BYTES", len(data))
    assert image_in_url(url_of(data), "It").data == data
    for read, given in (read_image, data + b"\0"), (image_in_url, url_of(data + b"\0")):
        with pytest.raises(InputError, match=r"an image may be .*: scale it down"):
            read(given, "It")
    url = url_of(data * 1000)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="an image may be"):
            image_in_url(url, "It")
        assert tracemalloc.get_traced_memory()[1] < len(url) / 10
    finally:
        tracemalloc.stop()


def test_too_many_images_are_refused():
    check_count(500)
    with pytest.raises(InputError, match="501 images, and a request may have 500"):
        check_count(501)


def test_a_file_that_comes_again_is_not_decoded_again_and_few_are_remembered(monkeypatch):
    decoded, check = [], decoders.checked_size
    monkeypatch.setattr(decoders, "checked_size", lambda *given: decoded.append(1) or check(*given))
    monkeypatch.setattr(files, "_sizes", {})
    monkeypatch.setattr(files, "_REMEMBERED", 2)
    counts = []
    for seed in 0, 1, 0, 2, 0, 1:
        read_image(image_file(seed=seed), "It")
        counts.append(len(decoded))
    assert counts == [1, 2, 2, 3, 3, 4]


def test_large_or_damaged_metadata_does_not_spoil_a_png():
    data = image_file()
    large = png_chunk(b"zTXt", b"XMP\0\0" + zlib.compress(bytes(3_000_000)))
    damaged = png_chunk(b"tEXt", b"Author\0me")[:-1] + b"?"
    image = read_image(data[:33] + large + damaged + data[33:], "It")
    assert decoders.upright(image.data, image.media_type).tobytes() == picture().tobytes()


def test_neither_pillow_nor_mlx_is_imported_before_an_image_comes():
    program = "import sys, deltafin.client.images.patches; print({'PIL', 'mlx'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
