"""What every tokenizer offers, and the choice of one by the files in a model's folder."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Protocol

from deltafin.client.text.tokenizers.files import is_present
from deltafin.client.text.tokenizers.json_tokenizer import JsonTokenizer, converted
from deltafin.client.text.tokenizers.k3 import K3Tokenizer
from deltafin.tiers.errors import ModelError


class TextStream(Protocol):
    """Decodes id by id. The pieces, joined, equal decoding all the ids at once."""

    def push(self, token: int) -> str:
        """The whole characters that this id completes. An id beyond the vocabulary gives none."""

    def flush(self) -> str:
        """Whatever is still held back, with U+FFFD for an unfinished character."""


class Tokenizer(Protocol):
    """Turns text into ids and back."""

    controls: dict[str, int]
    """By spelling, the tokens that only a template may write."""
    added: dict[str, int]
    """Those, and the markers that the tokenizer takes for ordinary text."""

    def encode(self, text: str) -> list[int]:
        """The ids of ordinary text: spelling a control token does not produce it."""

    def encode_markup(self, text: str) -> list[int]:
        """The ids of a text in which every spelling of a control token is meant as one."""

    def encode_pieces(self, pieces: Sequence[str | int]) -> list[int]:
        """The ids of ordinary texts with control ids between them."""

    def guarding(self, markers: Collection[str]) -> "Tokenizer":
        """One for which these of the added tokens are control tokens too."""

    def id_of(self, spelling: str) -> int | None:
        """Of the one token that is spelled so."""

    def stream(self, has_begun: bool = False) -> TextStream:
        """A fresh decoder, which gives control ids as their spelling.

        Some strip the space before a text's first word, but not if the text `has_begun`.
        """


def load_tokenizer(folder: Path) -> Tokenizer:
    """The tokenizer whose files are in the folder."""
    if is_present(folder / "tiktoken.model"):
        return K3Tokenizer(folder)
    if is_present(folder / "tokenizer.json"):
        return JsonTokenizer(folder)
    if is_present(folder / "tokenizer.model") or is_present(folder / "merges.txt"):
        return JsonTokenizer(folder, converted(folder))
    raise ModelError(
        f"{folder} has neither tiktoken.model nor tokenizer.json; "
        "add the model's tokenizer files to it."
    )
