"""Reads the tower's and the processor's settings, and refuses those of other mathematics."""

import json
from typing import Annotated, Any, TypeVar

import msgspec

from deltafin.tiers.errors import ModelError

_Size = Annotated[int, msgspec.Meta(gt=0)]
_Positive = Annotated[float, msgspec.Meta(gt=0)]
_Shade = Annotated[int, msgspec.Meta(ge=0, le=255)]
_Settings = TypeVar("_Settings")

REMEDY = "use Moonshot's own checkpoint for images, or send only text."
_TOWER, _PIXELS = "vision_config", "preprocessor_config.json"
_TOWER_MATHEMATICS = {
    "activation_func": "gelu_pytorch_tanh",
    "attn_bias": False,
    "linear_bias": False,
    "merge_type": "sd2_tpool",
    "mlp_type": "mlp2",
    "mm_projector_type": "patchmergerv2",
    "norm_type": "rmsnorm",
    "patch_embed_proj_bias": False,
    "pos_emb_interpolation_mode": "bilinear",
    "pos_emb_type": "divided_fixed",
    "projector_hidden_act": "gelu",
}


class TowerSettings(msgspec.Struct, frozen=True):
    """Of `vision_config`."""

    patch_size: _Size
    merge_kernel_size: tuple[_Size, _Size]
    table_height: _Size = msgspec.field(name="init_pos_emb_height")
    table_width: _Size = msgspec.field(name="init_pos_emb_width")
    layers: _Size = msgspec.field(name="vt_num_hidden_layers")
    width: _Size = msgspec.field(name="vt_hidden_size")
    heads: _Size = msgspec.field(name="vt_num_attention_heads")
    attention_width: _Size = msgspec.field(name="qkv_hidden_size")
    mlp_width: _Size = msgspec.field(name="vt_intermediate_size")
    text_width: _Size = msgspec.field(name="text_hidden_size")
    projector_ln_eps: _Positive = 1e-5

    @property
    def merge(self) -> int:
        """A row stands for this many patches down, and as many across."""
        return self.merge_kernel_size[0]


class Chessboard(msgspec.Struct, frozen=True):
    pattern: str
    chessboard_square_size: _Size
    chessboard_square_on_top_left: bool
    chessboard_white_value: _Shade
    chessboard_gray_value: _Shade


class PixelSettings(msgspec.Struct, frozen=True):
    """Of `media_proc_cfg`. A key that is left out means other mathematics, so none may be."""

    in_patch_limit: _Size
    patch_limit_on_one_side: _Size
    patch_size: _Size
    merge_kernel_size: _Size
    image_mean: tuple[float, float, float]
    image_std: tuple[_Positive, _Positive, _Positive]
    transparent_bg_config: Chessboard
    transparent_bg_fill_stage: str


def tower_settings(config: dict[str, Any]) -> TowerSettings:
    given = config.get(_TOWER)
    tower = _parsed(_TOWER, given, TowerSettings)
    _require(
        _TOWER,
        config[_TOWER],
        **_TOWER_MATHEMATICS,
        merge_kernel_size=[tower.merge] * 2,
        mm_hidden_size=tower.width,
        text_hidden_size=(config.get("text_config") or {}).get("hidden_size", tower.text_width),
    )
    if tower.attention_width % (4 * tower.heads):  # The rotation takes two pairs at a time.
        raise _unsupported(_TOWER, f"qkv_hidden_size {tower.attention_width} for its heads")
    return tower


def pixel_settings(preprocessor_config: dict[str, Any], tower: TowerSettings) -> PixelSettings:
    given: Any = preprocessor_config.get("media_proc_cfg")
    pixels = _parsed(f"media_proc_cfg in {_PIXELS}", given, PixelSettings)
    _require(
        _PIXELS,
        given | given["transparent_bg_config"],
        patch_size=tower.patch_size,
        merge_kernel_size=tower.merge,
        fixed_output_tokens=None,
        transparent_bg_fill_stage="after_resize",
        pattern="chessboard",
        chessboard_square_on_top_left=True,
    )
    return pixels


def _parsed(place: str, given: object, kind: type[_Settings]) -> _Settings:
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise ModelError(
            f"This model's {place} is not one that Deltafin can use ({error}): {REMEDY}"
        ) from None


def _require(place: str, given: dict[str, Any], **supported: object) -> None:
    for key, value in supported.items():
        if given.get(key) not in (None, value):
            raise _unsupported(place, f"{key} {json.dumps(given[key])}")


def _unsupported(place: str, setting: str) -> ModelError:
    return ModelError(
        f"This model's {place} has {setting}, which Deltafin does not compute: {REMEDY}"
    )
