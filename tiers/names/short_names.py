"""What installed models are called for short."""

from collections import Counter
from collections.abc import Mapping

import xxhash

from deltafin.tiers.errors import ModelError
from deltafin.tiers.names.addresses import one_word, plain_name
from deltafin.tiers.names.origin import ALIASES, Origin, short_name

# The last four are words of `--draft`.
_TAKEN = frozenset((*ALIASES, "auto", "off", "ngram", "dspark"))

Sources = Mapping[str, bool]
"""The installed models' full names, each with whether its short name has a tag."""


def needs_tag(source: str, installed: Sources) -> bool:
    """The first folder of a name keeps it, and a later one keeps its tag."""
    if source in installed or not Origin(source).is_folder:
        return installed.get(source, False)
    return _stem(source) in _stems(installed).values()


def short_names(installed: Sources) -> dict[str, str]:
    """By the full name. An earlier release tagged nothing, so its folders may still clash."""
    tagged = {source: _tagged(source) for source in installed if Origin(source).is_folder}
    stems = _stems(installed)
    uses = Counter([*_TAKEN, *stems.values(), *tagged.values()])
    plain = {path: stem for path, stem in stems.items() if uses[stem] == 1}
    return {source: short_name(source) for source in installed} | tagged | plain


def folder_called(word: str, installed: Sources) -> str | None:
    """Every folder also answers to its tagged name."""
    folders = (source for source in installed if Origin(source).is_folder)
    found = [path for path in folders if _tagged(path) == word.lower()]
    found = found or [path for path, stem in _stems(installed).items() if stem == word.lower()]
    if len(found) > 1:
        choices = " or ".join(f"{_tagged(path)} ({path})" for path in sorted(found))
        raise ModelError(f"Several installed folders are called {word}: name {choices}.")
    return found[0] if found else None


def _stems(installed: Sources) -> dict[str, str]:
    """Of the folders without a tag."""
    untagged = (source for source, is_tagged in installed.items() if not is_tagged)
    return {source: _stem(source) for source in untagged if Origin(source).is_folder}


def _stem(path: str) -> str:
    return one_word(plain_name(path))


def _tagged(path: str) -> str:
    return f"{_stem(path)}-{xxhash.xxh3_64_hexdigest(path.encode())[:6]}"
