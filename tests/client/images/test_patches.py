"""From a file to its patches: the reference's, and the picture that a user sees."""

import json
import struct
import zlib

import numpy as np
import PIL.Image
import pytest

from deltafin.client.images.files import Image, read_image
from deltafin.client.images.patches import Processor
from deltafin.tiers.errors import ModelError
from support.vision import REAL_TOWER, picture, png_chunk, preprocessor_config, saved

pytestmark = pytest.mark.filterwarnings("error")
CONFIG = {"vision_config": REAL_TOWER}
REAL = Processor(CONFIG, preprocessor_config())
SHRINKING = Processor(CONFIG, preprocessor_config(in_patch_limit=5))
AS_STORED = {
    1: lambda upright: upright,
    2: lambda upright: upright[:, ::-1],
    3: lambda upright: upright[::-1, ::-1],
    4: lambda upright: upright[::-1],
    5: lambda upright: upright.swapaxes(0, 1),
    6: lambda upright: upright.swapaxes(0, 1)[::-1],
    7: lambda upright: upright.swapaxes(0, 1)[::-1, ::-1],
    8: lambda upright: upright.swapaxes(0, 1)[:, ::-1],
}
"""By EXIF's definition: 6, for one, has the picture's right side in its first line."""


def seen(data, processor=REAL):
    """The bytes [y, x, channel] that the tower gets, without the padding."""
    image = read_image(data, "It")
    patches, (width, height) = processor.patches(image), processor.resized(image)
    sheet = patches.transpose(0, 3, 1, 4, 2).reshape(14 * len(patches), -1, 3)
    return np.rint((sheet[:height, :width] + 1) * 127.5)


def exif_of(orientation):
    exif = PIL.Image.Exif()
    exif[274] = orientation
    return exif.tobytes()


def board(height, width):
    return np.where((np.indices((height, width, 3))[:2] // 8).sum(0) % 2, 180, 255)


@pytest.mark.shared
def test_the_reference_images_give_their_patches(shared):
    folder = shared / "vision"
    names = "tiny/config.json", "tiny/preprocessor_config.json", "tiny-golden.json"
    *configs, described = (json.loads((folder / name).read_text()) for name in names)
    processor = Processor(*configs)
    with np.load(folder / "tiny-golden.npz") as expected:
        for entry in described["images"]:
            image = read_image((folder / entry["file"]).read_bytes(), "It")
            patches = processor.patches(image)
            assert [image.width, image.height] == entry["size"]
            assert list(processor.resized(image)) == entry["resized"]
            assert list(patches.shape[:2]) == entry["grid"]
            np.testing.assert_allclose(
                patches.reshape(-1, 3, 14, 14),
                expected[f"{entry['name']}_patches"],
                rtol=0,
                atol=described["patch_atol"],
                strict=True,
            )


@pytest.mark.shared
def test_the_real_config_is_taken(shared):
    config = json.loads((shared / "k3" / "config.json").read_text())
    assert Processor(config, preprocessor_config()).tower == REAL.tower


@pytest.mark.parametrize(
    ("size", "rows"),
    [
        ((1, 1), 1),
        ((448, 448), 256),
        ((1000, 700), 900),
        ((1920, 1080), 2691),
        ((4032, 3024), 15552),
        ((16320, 12240), 16428),
        ((3590, 3590), 16641),  # Padding goes past the limit on patches.
        ((100_000, 1), 256),
    ],
)
def test_an_image_costs_a_row_for_each_28_by_28_pixels_up_to_the_limits(size, rows):
    assert REAL.rows(Image(b"", "image/jpeg", *size, b"")) == rows


@pytest.mark.parametrize("orientation", AS_STORED)
def test_a_photo_is_turned_upright_before_all_else(orientation):
    upright, exif = picture(), exif_of(orientation)
    stored = PIL.Image.fromarray(AS_STORED[orientation](np.asarray(upright)))
    expected = seen(saved(upright), SHRINKING)
    late = saved(stored)[:-12] + png_chunk(b"eXIf", exif[6:]) + png_chunk(b"IEND", b"")
    for data in saved(stored, exif=exif), late, saved(stored, "WEBP", exif=exif, lossless=True):
        assert np.array_equal(seen(data, SHRINKING), expected)
    photo = saved(stored, "JPEG", exif=exif, quality=95)
    image = read_image(photo, "It")
    assert (image.width, image.height) == upright.size
    assert np.abs(seen(photo, SHRINKING) - expected).mean() < 3


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_damaged_exif_turns_nothing(format):
    sound, expected = exif_of(6), seen(saved(picture(), format))
    as_text = sound.replace(b"\x01\x12\x00\x03", b"\x01\x12\x00\x02")
    for exif in sound[:9], sound[:20], sound[:6] + bytes(30), as_text, exif_of(0), exif_of(9):
        assert np.array_equal(seen(saved(picture(), format, exif=exif)), expected)


@pytest.mark.parametrize(
    ("format", "mode", "options"),
    [
        ("JPEG", "CMYK", {"quality": 95}),
        ("JPEG", "RGB", {"quality": 95, "progressive": True}),
        ("MPO", "RGB", {"quality": 95, "save_all": True}),
        ("PNG", "RGB", {"save_all": True}),
        ("WEBP", "RGB", {"save_all": True, "lossless": True}),
        ("GIF", "RGB", {"save_all": True, "disposal": 2}),
    ],
)
def test_files_of_several_pictures_and_other_jpegs_show_their_first(format, mode, options):
    data = saved(picture(mode=mode), format, append_images=[picture(seed=1)], **options)
    assert np.abs(seen(data) - np.asarray(picture())).mean() < 8


@pytest.mark.parametrize("processor", [REAL, SHRINKING])
def test_greys_of_16_bits_or_one_are_as_those_of_8(processor):
    grey = picture(mode="L")
    deep = PIL.Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert np.array_equal(seen(saved(deep), processor), seen(saved(grey), processor))
    dots = grey.convert("1")
    assert np.array_equal(seen(saved(dots), processor), seen(saved(dots.convert("L")), processor))


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        *((mode, "PNG") for mode in ("RGBA", "LA", "P", "L", "1", "I;16")),
        ("P", "GIF"),
        ("L", "GIF"),
        ("RGBA", "WEBP"),
    ],
)
def test_what_is_transparent_shows_the_chessboard(mode, format):
    is_white = np.random.default_rng(0).random((150, 21)) < 0.5
    mask = PIL.Image.fromarray(is_white).convert("L")
    if "A" in mode:
        data = saved(PIL.Image.merge(mode, [mask] * len(mode)), format, lossless=True)
    elif mode == "I;16":
        data = saved(PIL.Image.fromarray(is_white * np.uint16(65530) + 5), transparency=5)
    else:
        data = saved(mask.convert(mode), format, transparency=0)
    assert np.array_equal(seen(data), np.where(is_white[..., None], 255, board(150, 21)))


def test_a_transparent_grey_of_two_bits_shows_the_chessboard():
    chunks = {
        b"IHDR": struct.pack(">II5B", 4, 1, 2, 0, 0, 0, 0),
        b"tRNS": b"\0\1",
        b"IDAT": zlib.compress(bytes([0, 0b00_01_10_01])),
        b"IEND": b"",
    }
    data = b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*chunk) for chunk in chunks.items())
    assert seen(data)[0, :, 0].tolist() == [0, 255, 170, 255]


def test_a_palette_with_degrees_of_transparency_is_as_its_colours():
    few = picture(mode="RGBA").quantize(16)
    assert np.array_equal(seen(saved(few)), seen(saved(few.convert("RGBA"))))


def test_each_channel_has_its_own_mean_and_deviation():
    config = preprocessor_config(image_mean=[0, 0.5, 1], image_std=[1, 0.25, 2])
    image = read_image(saved(PIL.Image.new("RGB", (1, 1), "white")), "It")
    patch = Processor(CONFIG, config).patches(image)[0, 0]
    assert patch[:, 0, :2].tolist() == [[1, 0], [2, -2], [0, -0.5]]


BOARD = preprocessor_config()["media_proc_cfg"]["transparent_bg_config"]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("patch_size", 16),
        ("merge_kernel_size", 3),
        ("fixed_output_tokens", 256),
        ("in_patch_limit", 0),
        ("image_std", [0.5, 0.5, 0]),
        ("transparent_bg_fill_stage", "before_resize"),
        ("transparent_bg_config", None),
        ("pattern", "white"),
        ("chessboard_square_on_top_left", False),
    ],
)
def test_a_processor_of_other_mathematics_is_refused_by_its_setting(key, value):
    changes = {"transparent_bg_config": BOARD | {key: value}} if key in BOARD else {key: value}
    with pytest.raises(ModelError, match=f"preprocessor_config.json.*{key}.*send only text"):
        Processor(CONFIG, preprocessor_config(**changes))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("activation_func", "gelu"),
        ("attn_bias", True),
        ("linear_bias", True),
        ("patch_embed_proj_bias", True),
        ("merge_kernel_size", [2, 1]),
        ("merge_type", "sd2"),
        ("mlp_type", "swiglu"),
        ("mm_hidden_size", 512),
        ("mm_projector_type", "patchmerger"),
        ("norm_type", "layernorm"),
        ("pos_emb_interpolation_mode", "bicubic"),
        ("pos_emb_type", "learned"),
        ("projector_hidden_act", "silu"),
        ("qkv_hidden_size", 1512),
        ("text_hidden_size", 64),
        ("vt_hidden_size", "wide"),
    ],
)
def test_a_tower_of_other_mathematics_is_refused_by_its_setting(key, value):
    config = {"vision_config": REAL_TOWER | {key: value}, "text_config": {"hidden_size": 7168}}
    with pytest.raises(ModelError, match=f"vision_config.*{key}.*send only text"):
        Processor(config, preprocessor_config())
