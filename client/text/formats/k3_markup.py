"""The tags in which Kimi K3's conversations are written, as ids."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from deltafin.client.text.image_parts import PlacedImage, ShownImage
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
        self.tokenizer, self._folder = tokenizer, folder

    def text(self, *pieces: str) -> list[int]:
        return [token for piece in pieces for token in self.tokenizer.encode(piece)]

    def content(self, parts: Iterable[str | ShownImage]) -> list[int]:
        pieces = (self.text(part) if isinstance(part, str) else self._image(part) for part in parts)
        return [token for ids in pieces for token in ids]

    def placed(self, images: Iterable[ShownImage], prompt: list[int]) -> Iterator[PlacedImage]:
        """No text gives a marker, so the prompt has those of these images alone."""
        start = 0
        for image in images:
            opening = prompt.index(self._media("begin"), start)
            start = prompt.index(self._media("pad"), opening)
            yield PlacedImage(image, opening, start)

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

    def _image(self, image: ShownImage) -> list[int]:
        begin, content, pad, end = map(self._media, ("begin", "content", "pad", "end"))
        size = self.text(f"image {image.file.width}x{image.file.height}")
        return [begin, *size, content, *[pad] * image.rows, end]

    def _media(self, name: str) -> int:
        if (token := self.tokenizer.id_of(marker := f"<|media_{name}|>")) is None:
            raise malformed(self._folder / CONFIG, f"it lacks the marker {marker}")
        return token


def escape(value: str) -> str:
    return value.replace("&", "&amp;").replace('"', "&quot;")


def unescape(value: str) -> str:
    return value.replace("&quot;", '"').replace("&amp;", "&")
