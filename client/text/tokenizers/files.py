"""Reads the tokenizer files in a model's folder, turning every failure into a ModelError."""

import json
from pathlib import Path
from typing import Any

from deltafin.tiers.errors import ModelError, remedy_for

CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"


def malformed(path: Path, cause: object) -> ModelError:
    """The error for a file that can be read but not used."""
    detail = " ".join(str(cause).split()).rstrip(".")
    return ModelError(f"{path} is malformed ({detail}); replace it with the model's original.")


def is_present(path: Path) -> bool:
    try:
        return path.exists()
    except OSError as error:
        raise _unreadable(path, error) from error


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except OSError as error:
        raise _unreadable(path, error) from error
    except UnicodeDecodeError as error:
        raise malformed(path, "it is not UTF-8") from error


def read_object(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    try:
        value = json.loads(read_text(path).removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise malformed(path, "it is not JSON") from error
    if not isinstance(value, dict):
        raise malformed(path, "it is not a JSON object")
    return value


def read_control_names(folder: Path) -> dict[int, str]:
    """The spelling of each id that the tokenizer's config names."""
    path = folder / CONFIG
    try:
        entries = read_object(path)["added_tokens_decoder"]
        names = {int(token): entry["content"] for token, entry in entries.items()}
        for name in names.values():
            name.encode()
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise malformed(path, "added_tokens_decoder does not name the control tokens") from error
    return names


def special_tokens(folder: Path) -> dict[str, str]:
    """The spelling of each, by names such as `eos_token`, as transformers finds them."""
    config = read_object(folder / CONFIG) if is_present(folder / CONFIG) else {}
    if "added_tokens_decoder" not in config and is_present(folder / SPECIAL_TOKENS):
        config |= read_object(folder / SPECIAL_TOKENS)
    named = {key: value for key, value in config.items() if key.endswith("_token")}
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        named |= extra
    spellings = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in named.items()
    }
    return {key: value for key, value in spellings.items() if isinstance(value, str)}


def _unreadable(path: Path, error: OSError) -> ModelError:
    return ModelError(f"{path} cannot be read ({error.strerror}): {remedy_for(error)}")
