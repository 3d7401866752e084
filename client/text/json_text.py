"""Reads and writes the JSON inside prompts and replies."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from deltafin.client.text.image_parts import ShownImage
from deltafin.client.text.tokenizers.utf8 import check_text
from deltafin.tiers.errors import InputError

# Far beyond any schema, and far below where serializers and templates run out of stack.
_DEEPEST = 100
# In bits. Python refuses to print integers only a little wider.
_WIDEST_INTEGER = 14_000


def parse(text: str | bytes | bytearray) -> Any:
    """The value of strict JSON, without NaN or lone surrogates. Anything else is a ValueError."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from error


def spaced(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def canonical(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True, separators=(",", ":"))


def checked_copy(value: object, depth: int = 0, check: Callable[[object], str] = check_text) -> Any:
    """A copy of a request's data in JSON's own types, or an InputError if there is none.

    An image that has been read stays as it is.
    """
    if depth > _DEEPEST:
        raise InputError(f"The request nests more than {_DEEPEST} levels deep; flatten it.")
    if isinstance(value, str):
        return check(value)
    if isinstance(value, int) and value.bit_length() > _WIDEST_INTEGER:
        raise InputError("The request holds a number too long to write; send it as a string.")
    if value is None or isinstance(value, int | float | ShownImage):
        return value
    if isinstance(value, Mapping):
        return {check(key): checked_copy(item, depth + 1, check) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, bytes | bytearray):
        return [checked_copy(item, depth + 1, check) for item in value]
    raise InputError(
        f"The request holds a value of type {type(value).__name__}; send only JSON values."
    )
