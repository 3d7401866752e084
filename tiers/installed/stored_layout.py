"""An installed model's config and layout, for readers that no daemon may have mended them for."""

import glob
from pathlib import Path

from deltafin.tiers.catalog.layouts import is_tuned, layout_for
from deltafin.tiers.catalog.layouts.layout import Layout
from deltafin.tiers.catalog.layouts.surveyed import LAYOUT
from deltafin.tiers.errors import attempt
from deltafin.tiers.installed.manifest import read_manifests
from deltafin.tiers.installed.registry import CONFIG, checksum_of, parse_config
from deltafin.tiers.system.files import twice
from deltafin.tiers.system.records import DamagedError

_REMEDY = "run `deltafin verify`."


def read_checked(model_folder: Path, file: str) -> bytes:
    """Compared with the manifest's checksum, if there is one: a flipped digit is still JSON."""
    path = model_folder / file
    with attempt(f"read {path}", _REMEDY):
        data = twice(path.read_bytes)
    for manifest in read_manifests(model_folder.parent, glob.escape(model_folder.name)):
        if manifest.files.get(file) not in (None, checksum_of(data)):
            raise DamagedError(f"{path} is damaged: {_REMEDY}")
    return data


def read_layout(model_folder: Path, name: str) -> Layout:
    config = parse_config(read_checked(model_folder, CONFIG), str(model_folder / CONFIG))
    surveyed = None if is_tuned(config) else read_checked(model_folder, LAYOUT)
    return layout_for(config, name, surveyed)
