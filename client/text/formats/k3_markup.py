"""The tags in which Kimi K3's conversations are written, as ids."""

from pathlib import Path

from deltafin.client.text.tokenizers.base import Tokenizer
from deltafin.client.text.tokenizers.files import CONFIG, malformed


class Markup:
    """Writes tags. Each piece is encoded alone, as in training: joined, they give other ids."""

    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        ids = tokenizer.controls
        try:
            self.open = ids["<|open|>"]
            self.close = ids["<|close|>"]
            self.sep = ids["<|sep|>"]
            self.end_of_msg = ids["<|end_of_msg|>"]
        except KeyError as error:
            raise malformed(folder / CONFIG, f"it lacks the marker {error}") from error
        self.tokenizer = tokenizer

    def text(self, *pieces: str) -> list[int]:
        return [token for piece in pieces for token in self.tokenizer.encode(piece)]

    def opening(self, tag: str, **attributes: str | None) -> list[int]:
        """An opening tag, without the attributes that are None."""
        pieces = [tag]
        for key, value in attributes.items():
            if value is not None:
                pieces += [f" {key}", '="', escape(value), '"']
        return [self.open, *self.text(*pieces), self.sep]

    def closing(self, tag: str) -> list[int]:
        return [self.close, *self.text(tag), self.sep]

    def element(self, tag: str, body: list[int], **attributes: str | None) -> list[int]:
        return self.opening(tag, **attributes) + body + self.closing(tag)

    def message(self, role: str, body: list[int], **attributes: str | None) -> list[int]:
        return [*self.element("message", body, role=role, **attributes), self.end_of_msg]


def escape(value: str) -> str:
    return value.replace("&", "&amp;").replace('"', "&quot;")


def unescape(value: str) -> str:
    return value.replace("&quot;", '"').replace("&amp;", "&")
