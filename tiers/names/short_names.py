"""What installed models are called for short."""

import re
from collections import Counter
from collections.abc import Iterable

import xxhash

from deltafin.tiers.errors import ModelError
from deltafin.tiers.names.addresses import plain_name
from deltafin.tiers.names.origin import ALIASES, Origin, short_name

# The last four are words of `--draft`.
_TAKEN = frozenset((*ALIASES, "auto", "off", "ngram", "dspark"))


def short_names(sources: Iterable[str]) -> dict[str, str]:
    """By the full name. Folders whose names clash are all tagged, so none takes another's."""
    names = {source: short_name(source) for source in sources}
    stems = {source: _stem(source) for source in names if Origin(source).is_folder}
    uses = Counter([*_TAKEN, *stems.values(), *map(_tagged, stems)])
    return names | {
        path: stem if uses[stem] == 1 else _tagged(path) for path, stem in stems.items()
    }


def folder_called(word: str, sources: Iterable[str]) -> str | None:
    """A tagged name holds even when the clash is over."""
    folders = sorted({source for source in sources if Origin(source).is_folder})
    found = [path for path in folders if _tagged(path) == word.lower()]
    found = found or [path for path in folders if _stem(path) == word.lower()]
    if len(found) > 1:
        choices = " or ".join(f"{_tagged(path)} ({path})" for path in found)
        raise ModelError(f"Several installed folders are called {word}: name {choices}.")
    return found[0] if found else None


def _stem(path: str) -> str:
    """One word that needs no quotes, and is taken for neither a flag, a path nor a repo."""
    own = plain_name(path).rpartition("/")[2].lower()
    return re.sub(r"[^\w.-]+", "-", own).strip("-.") or "model"


def _tagged(path: str) -> str:
    return f"{_stem(path)}-{xxhash.xxh3_64_hexdigest(path.encode())[:6]}"
