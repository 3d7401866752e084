"""What a user can call a model: an alias, a hub repo or a folder."""

import contextlib
import re
from dataclasses import dataclass, field
from pathlib import Path

from deltafin.tiers.errors import GGUF, ModelError, gguf_error

ALIASES = {
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "kimi-k3": "moonshotai/Kimi-K3",
    "kimi-k3.1": "moonshotai/Kimi-K3.1-Pro",
}
REVISIONS = {
    "moonshotai/Kimi-K3": "c5d1dd4c428bd1ce8b88c5044f3b6ccde9e3b721",
    "moonshotai/Kimi-K3.1-Pro": "d9e99b0792a5e93b78ea9bea62a68167e36ddd9e",
}
"""Their chat formats are written into Deltafin, and later revisions of K3 changed theirs."""

_REPO = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)


@dataclass(frozen=True)
class Origin:
    """A folder's absolute path, or a repo's name."""

    name: str

    @property
    def is_folder(self) -> bool:
        return self.name.startswith("/")


@dataclass(frozen=True)
class Hub:
    """Where a user's repos come from."""

    endpoint: str = "https://huggingface.co"
    token: str | None = field(default=None, repr=False)
    path: str | None = None
    """Where a mirror has the repo's files, if not where the hub has them."""


def find_origin(model: str) -> Origin:
    """An alias wins over a folder of its name, which `./granite` still reaches."""
    if model.lower() in ALIASES:
        return Origin(ALIASES[model.lower()])
    try:
        path = Path(model).expanduser()
        is_folder, is_file = bool(model) and path.is_dir(), path.is_file()
    except (OSError, RuntimeError) as error:
        raise ModelError(f"Cannot look for the model {model} ({error}).") from error
    if is_folder:
        name = str(path.resolve())
        if name != name.encode(errors="replace").decode():
            raise ModelError(f"The path {name!r} is not valid UTF-8: rename the folder.")
        return Origin(name)
    if model.lower().endswith(GGUF) or (is_file and _starts_as_gguf(path)):
        raise gguf_error(model)
    if is_file:
        raise ModelError(f"{model} is a file: name the folder that holds the checkpoint.")
    if is_repo(model):
        return Origin(model)
    raise ModelError(
        f"The model {model!r} was not found: name one from `deltafin list`, a checkpoint folder, "
        f"a hub repo (owner/name) or an alias ({', '.join(ALIASES)})."
    )


def _starts_as_gguf(path: Path) -> bool:
    """Ollama keeps them under their hashes."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"GGUF"
    return False


def is_repo(name: str) -> bool:
    return bool(_REPO.fullmatch(name))


def is_commit(revision: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}", revision))


def short_name(name: str) -> str:
    """The alias of a repo, if it has one."""
    return next((alias for alias, repo in ALIASES.items() if repo == name), name)
