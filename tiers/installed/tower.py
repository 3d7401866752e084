"""Describes a model's vision tower, which is installed beside the model when an image comes."""

import shlex
from pathlib import Path

from deltafin.tiers.catalog import safetensors
from deltafin.tiers.catalog.cutting import SMALLEST_UNIT, Tables, fill_units
from deltafin.tiers.catalog.layouts import is_tuned
from deltafin.tiers.catalog.layouts.kimi_k3 import TOWER_PARTS
from deltafin.tiers.catalog.layouts.layout import Config
from deltafin.tiers.catalog.units import Catalog, Kind
from deltafin.tiers.errors import ModelError
from deltafin.tiers.installed.registry import CONFIG, Description, OnHeader, parse_config
from deltafin.tiers.names.origin import short_name
from deltafin.tiers.sizes import MIB

PREPROCESSOR = "preprocessor_config.json"
UNITS = 64
LARGEST_UNIT = 16 * MIB
"""A client reads the tower through one slot of the cache, beside its model's reserve."""


def has_tower(config: Config) -> bool:
    """Whether it has one that is supported."""
    return "vision_config" in config and is_tuned(config)


def check_has_tower(folder: Path, name: str) -> None:
    """By the config in the model's folder, so that it costs no request."""
    config = parse_config((folder / CONFIG).read_bytes(), CONFIG)
    if not has_tower(config):
        is_seeing = "vision_config" in config
        lack = " has a vision tower that is not supported" if is_seeing else " has no vision tower"
        raise ModelError(
            f"{short_name(name)}{lack}: send it only text, or use a model that can see, "
            "such as kimi-k3."
        )


def setup_command(name: str) -> str:
    return f"`deltafin setup {shlex.quote(short_name(name))} --images`"


def describe_tower(checkpoint: safetensors.Checkpoint, on_header: OnHeader) -> Description:
    files = {}
    for name in (CONFIG, PREPROCESSOR):
        if (data := checkpoint.small_file(name)) is None:
            raise _lacks(checkpoint, name)
        parse_config(data, f"{name} in {checkpoint.name}")
        files[name] = data
    shards = safetensors.list_shards(checkpoint, lambda name: name.startswith(TOWER_PARTS))
    used: list[str] = []
    tensors: dict[str, safetensors.Stored] = {}
    for done, shard in enumerate(shards, start=1):
        header = safetensors.read_header(checkpoint, shard, len(used))
        on_header(done, len(shards))
        if own := [each for each in header if each.name.startswith(TOWER_PARTS) and each.length]:
            used.append(shard)
            tensors |= {each.name: each for each in own}
    for part in TOWER_PARTS:
        if not any(name.startswith(part) for name in tensors):
            raise _lacks(checkpoint, f"the weights {part}*")
    if odd := next((t for t in tensors.values() if t.dtype not in safetensors.ITEM_SIZES), None):
        raise ModelError(
            f"{checkpoint.name} stores {odd.name} as {odd.dtype}, which is not supported: use the "
            "original checkpoint."
        )
    family = parse_config(files[CONFIG], CONFIG).get("model_type")
    return Description(str(family), files, _cut(used, list(tensors.values())))


def _cut(shards: list[str], tensors: list[safetensors.Stored]) -> Catalog:
    """Stored units are named by it, so it must not change."""
    size = min(max(sum(each.length for each in tensors) // UNITS, SMALLEST_UNIT), LARGEST_UNIT)
    tables = Tables()
    for number in range(len(shards)):
        # No unit spans two shards, since an import may have only one of them.
        own = [each for each in tensors if each.file == number]
        tables.add_all(Kind.RESIDENT, number, fill_units(own, size))
    return tables.catalog(shards)


def _lacks(checkpoint: safetensors.Checkpoint, what: str) -> ModelError:
    return ModelError(
        f"{checkpoint.name} lacks {what}, which images need: use a checkpoint with all of the "
        "publisher's files, or send only text."
    )
