"""Checkpoints with a vision tower, and small images to show them."""

import base64
import io
import json
import shutil
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from support.checkpoints import make_k3
from support.shards import Shard, Tensor, centred, draw, encode, matrix, norm, write_json

PREFIXES = "vision_tower.", "mm_projector."

REAL_TOWER = {
    "patch_size": 14,
    "merge_kernel_size": [2, 2],
    "init_pos_emb_height": 64,
    "init_pos_emb_width": 64,
    "vt_num_hidden_layers": 27,
    "vt_hidden_size": 1024,
    "vt_num_attention_heads": 12,
    "qkv_hidden_size": 1536,
    "vt_intermediate_size": 4096,
    "text_hidden_size": 7168,
}
TINY_TOWER = REAL_TOWER | {
    "init_pos_emb_height": 3,
    "init_pos_emb_width": 7,
    "vt_num_hidden_layers": 2,
    "vt_hidden_size": 24,
    "vt_num_attention_heads": 2,
    "qkv_hidden_size": 40,
    "vt_intermediate_size": 56,
    "text_hidden_size": 64,
}


def preprocessor_config(tower: dict = REAL_TOWER, **changes) -> dict:
    """With the real limits. Keywords override keys of its `media_proc_cfg`."""
    settings = {
        "in_patch_limit": 65536,
        "patch_limit_on_one_side": 512,
        "patch_size": tower["patch_size"],
        "merge_kernel_size": tower["merge_kernel_size"][0],
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "fixed_output_tokens": None,
        "transparent_bg_fill_stage": "after_resize",
        "transparent_bg_config": {
            "pattern": "chessboard",
            "chessboard_square_size": 8,
            "chessboard_square_on_top_left": True,
            "chessboard_white_value": 255,
            "chessboard_gray_value": 180,
        },
    }
    return {"media_proc_cfg": settings | changes}


def plan_tower(tower: dict) -> list[Tensor]:
    """The tensors of the tower and the projector."""
    width, inner, mlp = (
        tower[f"{key}_size"] for key in ("vt_hidden", "qkv_hidden", "vt_intermediate")
    )
    patch, text = tower["patch_size"], tower["text_hidden_size"]
    table = tower["init_pos_emb_height"], tower["init_pos_emb_width"], width
    joined = width * tower["merge_kernel_size"][0] ** 2
    embed = "vision_tower.patch_embed"
    tensors = [
        centred(f"{embed}.proj.weight", "BF16", (width, 3, patch, patch), 1 / patch),
        centred(f"{embed}.pos_emb.weight", "BF16", table, 0.5),
        norm("vision_tower.encoder.final_layernorm.weight", "BF16", width),
        matrix("mm_projector.proj.0.weight", "BF16", (joined, joined)),
        matrix("mm_projector.proj.2.weight", "BF16", (text, joined)),
        norm("mm_projector.post_norm.weight", "BF16", text),
    ]
    for layer in range(tower["vt_num_hidden_layers"]):
        block = f"vision_tower.encoder.blocks.{layer}"
        tensors += [
            norm(f"{block}.norm0.weight", "BF16", width),
            norm(f"{block}.norm1.weight", "BF16", width),
            matrix(f"{block}.wqkv.weight", "BF16", (3 * inner, width), 1.5),
            matrix(f"{block}.wo.weight", "BF16", (width, inner)),
            matrix(f"{block}.mlp.fc0.weight", "BF16", (mlp, width)),
            matrix(f"{block}.mlp.fc1.weight", "BF16", (width, mlp)),
        ]
    return tensors


def random_tower(tower: dict, seed: int = 0) -> dict[str, np.ndarray]:
    """Its tensors as the store gives them, with BF16 as uint16."""
    rng = np.random.default_rng(seed)
    return {
        each.name: np.frombuffer(encode(draw(rng, each), "BF16"), np.uint16).reshape(each.shape)
        for each in plan_tower(tower)
    }


def finished(steps, on_step=lambda done: None):
    """What an encoding returns."""
    while True:
        try:
            on_step(next(steps))
        except StopIteration as end:
            return end.value


def add_tower(folder: Path, *, seed: int = 0, pixels: dict | None = None, **tower) -> Path:
    """Gives a random K3 or K3.1 a real tower in place of its two stand-in shards.

    Keywords override keys of its `vision_config`, and `pixels` those of its `media_proc_cfg`.
    """
    config = json.loads((folder / "config.json").read_text())
    tower = TINY_TOWER | {"text_hidden_size": config["text_config"]["hidden_size"]} | tower
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    files, rng = index["weight_map"], np.random.default_rng(seed)
    for prefix in PREFIXES:
        (file,) = {files.pop(name) for name in list(files) if name.startswith(prefix)}
        shard = Shard(file, [each for each in plan_tower(tower) if each.name.startswith(prefix)])
        index["metadata"]["total_size"] += shard.data_bytes - _data_bytes(folder / file)
        with (folder / file).open("wb") as out:
            out.write(shard.preamble)
            out.writelines(encode(draw(rng, each), each.dtype) for each in shard.tensors)
        files |= {each.name: file for each in shard.tensors}
    write_json(folder / "model.safetensors.index.json", index)
    write_json(folder / "config.json", config | {"vision_config": tower})
    write_json(folder / "preprocessor_config.json", preprocessor_config(tower, **pixels or {}))
    return folder


def make_seeing_k3(folder: Path | str, *, seed: int = 0, tower: dict | None = None, **text) -> Path:
    """`make_k3` with `add_tower`, whose keywords `tower` has."""
    return add_tower(make_k3(folder, seed=seed, **text), seed=seed, **tower or {})


def golden_checkpoint(shared: Path, folder: Path) -> Path:
    """The reference data's tiny K3 with its tower, copied into `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    files = {
        file.name: file for part in ("k3", "vision") for file in (shared / part / "tiny").iterdir()
    }
    used = set(json.loads(files["model.safetensors.index.json"].read_text())["weight_map"].values())
    for name, file in files.items():
        if name in used or file.suffix != ".safetensors":
            shutil.copyfile(file, folder / name)
    return folder


def golden_cases(shared: Path) -> list[dict]:
    """The reference cases, with data URLs in their requests."""
    cases = json.loads((shared / "vision" / "tiny-golden.json").read_text())["cases"]
    for message in (message for case in cases for message in case["request"]["messages"]):
        for part in message["content"]:
            if isinstance(part, dict) and "image_url" in part:
                part |= image_part((shared / "vision" / part["image_url"]["url"]).read_bytes())
    return cases


def picture(size: tuple[int, int] = (61, 45), seed: int = 0, mode: str = "RGB") -> Image.Image:
    """Smooth random colours, which differ for each seed."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 7, 4), np.uint8)
    bands = [Image.fromarray(coarse[..., band]).resize(size) for band in range(4)]
    whole = Image.merge("RGBA", bands)
    return whole.convert(mode) if "A" in mode else whole.convert("RGB").convert(mode)


def saved(image: Image.Image, format: str = "PNG", **options) -> bytes:
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def image_file(size: tuple[int, int] = (61, 45), seed: int = 0, format: str = "PNG") -> bytes:
    """At the default size it takes 6 rows."""
    return saved(picture(size, seed), format)


def png_chunk(kind: bytes, data: bytes) -> bytes:
    return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)


def url_of(data: bytes, media_type: str = "image/png") -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def image_part(data: bytes) -> dict:
    """A part of a message's content, in OpenAI's form."""
    return {"type": "image_url", "image_url": {"url": url_of(data)}}


HEIC = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(64)
"""As an iPhone's photo starts."""


def _data_bytes(shard: Path) -> int:
    data = shard.read_bytes()
    return len(data) - 8 - int.from_bytes(data[:8], "little")
