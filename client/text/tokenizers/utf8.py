"""Keeps text valid UTF-8 on its way into a tokenizer and out of one."""

import codecs
from collections.abc import Callable

from deltafin.tiers.errors import InputError


def check_text(text: object) -> str:
    """The text itself, if a tokenizer can take it unaltered."""
    if not isinstance(text, str):
        raise InputError(f"Text cannot be of type {type(text).__name__}; pass a string.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The text holds the lone surrogate U+{ord(text[error.start]):04X}, "
            "which is not a character; remove it or send valid Unicode."
        ) from None
    return text


def mended_text(text: object) -> str:
    """With U+FFFD for each lone surrogate, as is left where a client cuts a text short."""
    if isinstance(text, str) and not text.isascii():
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return check_text(text)


class ByteStream:
    """A text stream for vocabularies in which each id stands for fixed bytes."""

    def __init__(self, bytes_of: Callable[[int], bytes]) -> None:
        self._bytes_of = bytes_of
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        return self._decoder.decode(self._bytes_of(token))

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)
