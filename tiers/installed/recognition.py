"""Tells from a folder's looks what it holds, and of which repo."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from deltafin.tiers.catalog.safetensors import other_format
from deltafin.tiers.errors import ModelError
from deltafin.tiers.folders.folder import Folder
from deltafin.tiers.folders.upstream import is_upstream
from deltafin.tiers.installed.registry import parse_config
from deltafin.tiers.names.origin import ALIASES, REVISIONS, find_origin, is_commit, is_repo

_LIKELIEST = {
    "granitemoe": ALIASES["granite"],
    "kimi_k3": ALIASES["kimi-k3"],
    "kimi_k31": ALIASES["kimi-k3.1"],
}


@dataclass(frozen=True)
class Recognised:
    folder: Path
    kind: Literal["shards", "upstream"]
    repo: str | None
    revision: str | None = None
    is_guess: bool = False
    """Only its family suggests the repo."""


def recognise(path: str, model: str | None) -> Recognised:
    """`model` is the alias or repo that the user says it is."""
    repo = None if model is None else find_origin(model).name
    if repo and not is_repo(repo):
        raise ModelError(f"--model {model}: name an alias or a hub repo, not a folder.")
    folder = Path(path).expanduser().absolute()
    if not folder.exists():
        raise ModelError(f"{folder} does not exist: mount its drive, or check the path.")
    folder = _snapshot(Path(find_origin(str(folder)).name))
    if is_upstream(folder):
        return Recognised(folder, "upstream", repo or ALIASES["kimi-k3"])
    if folder.parent.name == "snapshots" and is_commit(folder.name):
        cached = _cached_repo(folder.parent.parent)
        if cached and repo in (None, cached):
            return Recognised(folder, "shards", cached, folder.name)
    if repo:
        return Recognised(folder, "shards", repo)
    config = Folder(folder).small_file("config.json")
    if config is None:
        raise other_format(Folder(folder)) or ModelError(
            f"{folder} is neither a checkpoint with a config.json, nor in the hub's cache, nor "
            "upstream Deltafin's folder: check the path, or name the repo with --model."
        )
    family = parse_config(config, str(folder / "config.json")).get("model_type")
    return Recognised(folder, "shards", _LIKELIEST.get(str(family)), is_guess=True)


def _cached_repo(folder: Path) -> str | None:
    prefix, _, name = folder.name.partition("--")
    repo = name.replace("--", "/", 1)
    return repo if prefix == "models" and is_repo(repo) else None


def _snapshot(folder: Path) -> Path:
    """For a repo's folder in the hub's cache, the snapshot that is meant."""
    repo = _cached_repo(folder)
    found = {p.name: p for p in folder.glob("snapshots/*") if is_commit(p.name)}
    if not repo or not found:
        return folder
    main = (Folder(folder).small_file("refs/main") or b"").decode(errors="replace").strip()
    for revision in (REVISIONS.get(repo), main, *(found if len(found) == 1 else ())):
        if revision in found:
            return found[revision]
    raise ModelError(f"{folder} has several snapshots: name one of them.")
