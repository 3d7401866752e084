"""Resizes an image as Moonshot's processor does, and cuts it into the tower's patches."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from deltafin.client.arrays import Array
from deltafin.client.images.files import Image
from deltafin.client.images.settings import pixel_settings, tower_settings
from deltafin.tiers.sizes import MIB, round_up

if TYPE_CHECKING:
    import PIL.Image

_BAND = 64  # Lines that are blended at once, since floats take four times their bytes.
_PILLOW_BYTES = 32 * MIB  # Its code, and its tables for the longest side.


class Processor:
    def __init__(self, config: dict[str, Any], preprocessor_config: dict[str, Any]) -> None:
        """Takes both files whole. A setting that means other mathematics is a ModelError."""
        self.tower = tower_settings(config)
        self._pixels = pixel_settings(preprocessor_config, self.tower)

    def resized(self, image: Image) -> tuple[int, int]:
        """The width and height that the tower sees, before padding."""
        patch, sides = self.tower.patch_size, (image.width, image.height)
        longest = patch * self._pixels.patch_limit_on_one_side
        patches = math.prod(max(1, side // patch) for side in sides)
        scale = min(1.0, math.sqrt(self._pixels.in_patch_limit / patches), longest / max(sides))
        width, height = (min(max(1, int(side * scale)), longest) for side in sides)
        return width, height

    def grid(self, image: Image) -> tuple[int, int]:
        """Its patches down and across."""
        patch, (width, height) = self.tower.patch_size, self.resized(image)
        block = patch * self.tower.merge
        return round_up(height, block) // patch, round_up(width, block) // patch

    def rows(self, image: Image) -> int:
        """How many of the prompt's rows it becomes."""
        return math.prod(self.grid(image)) // self.tower.merge**2

    def memory(self, image: Image) -> int:
        """The most that `patches` takes, with its result."""
        from deltafin.client.images.decoders import DECODERS

        decoding = DECODERS[image.media_type].pixel_bytes * image.width * image.height
        # For each pixel: 12 bytes of floats, 3 of the padded sheet, and Pillow's 4 twice.
        cutting = 23 * math.prod(self.grid(image)) * self.tower.patch_size**2
        return _PILLOW_BYTES + 2 * len(image.data) + max(decoding, cutting)

    def patches(self, image: Image) -> Array:
        """Float32 [down, across, channel, y, x]."""
        from PIL.Image import Resampling

        from deltafin.client.images.decoders import upright

        patch, (down, across) = self.tower.patch_size, self.grid(image)
        width, height = size = self.resized(image)
        picture = upright(image.data, image.media_type).resize(size, Resampling.BICUBIC)
        sheet = np.zeros((down * patch, across * patch, 3), np.uint8)
        self._paint(picture, sheet[:height, :width])
        cut = sheet.reshape(down, patch, across, patch, 3).transpose(0, 2, 4, 1, 3)
        values = cut.astype(np.float32, order="C")
        values /= 255
        values -= np.array(self._pixels.image_mean, np.float32)[:, None, None]
        values /= np.array(self._pixels.image_std, np.float32)[:, None, None]
        return values

    def _paint(self, picture: "PIL.Image.Image", sheet: Array) -> None:
        """In RGB, over a chessboard where it is transparent."""
        board = self._pixels.transparent_bg_config
        shades = np.array([board.chessboard_white_value, board.chessboard_gray_value], np.float32)
        is_opaque = picture.mode == "RGB" or not picture.has_transparency_data
        for top in range(0, picture.height, _BAND):
            band = sheet[top : top + _BAND]
            lines = picture.crop((0, top, picture.width, top + len(band)))
            if is_opaque:
                band[:] = np.asarray(lines.convert("RGB"))
                continue
            rgba = np.asarray(lines.convert("RGBA"), np.float32)
            y, x = np.ogrid[top : top + len(band), : picture.width]
            squares = y // board.chessboard_square_size + x // board.chessboard_square_size
            alpha = rgba[..., 3:] / 255
            band[:] = alpha * rgba[..., :3] + (1 - alpha) * shades[squares % 2, None]  # Truncates.
