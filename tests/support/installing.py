"""Puts checkpoint folders into a home as the daemon does, without starting one."""

from pathlib import Path

from deltafin.tiers.folders.folder import Folder
from deltafin.tiers.installed.manifest import VERSION, Manifest
from deltafin.tiers.installed.registry import Registry, describe


def install_folder(home, path: Path) -> Manifest:
    folder = Folder(path.resolve())
    description = describe(folder, lambda *_: None)
    manifest = Manifest(VERSION, folder.name, description.family, stamps=folder.stamps)
    home.prepare()
    Registry(home.models).add(manifest, description)
    return manifest


def install_copy(home, checkpoint: Path, path: Path) -> Manifest:
    """A folder of links, which costs nothing."""
    path.mkdir(parents=True)
    for file in checkpoint.iterdir():
        (path / file.name).symlink_to(file)
    return install_folder(home, path)
