"""An image on its way from a message to a prompt: as it was sent, read, and placed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from deltafin.client.images.files import Image

IMAGES = "image_url", "image", "input_image"
"""The types of the parts that hold one."""
JSON_TYPES = type(None), int, float, list, dict


@dataclass(frozen=True)
class SentImage:
    """Not yet read. A dialect makes one where its places are not those of the chat's messages."""

    source: object = field(repr=False)
    place: str
    """In the request, for an error."""
    is_last: bool
    """Whether it came in the request's last message, not counting a prefill."""


@dataclass(frozen=True)
class ShownImage:
    """One that the model can see."""

    file: Image = field(repr=False)
    rows: int
    key: bytes
    """A cryptographic digest of all that decides its rows."""


class PlacedImage(NamedTuple):
    image: ShownImage
    opening: int
    """The position of its first marker."""
    start: int
    """Of its first row."""

    @property
    def end(self) -> int:
        return self.start + self.image.rows


def is_image_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGES


def count_images(content: object) -> int:
    return sum(map(is_image_part, content if isinstance(content, list | tuple) else [content]))


def count_in_messages(messages: object) -> int:
    """They may be of any shape, since nothing has checked them yet."""
    listed = messages if isinstance(messages, Sequence) else ()
    return sum(count_images(each.get("content")) for each in listed if isinstance(each, Mapping))


def source_of(part: Mapping[str, Any]) -> object:
    """Its URL, or what a program has put there. None if it has neither."""
    if isinstance(source := part.get("source"), Mapping):  # Anthropic's.
        part = source
    if isinstance(data := part.get("data"), str):  # And MCP's. The content tells the type.
        return data if data.startswith("data:") else f"data:image/png;base64,{data}"
    given = (part.get(name) for name in ("image_url", "image", "url"))
    found = next((each for each in given if each is not None), None)
    return found.get("url") if isinstance(found, Mapping) else found


def holds_image(content: object) -> bool:
    """Whether a file comes with it. A tool's own data may well have entries of the type `image`."""
    parts: Any = content if isinstance(content, list | tuple) else [content]
    return any(
        source.startswith("data:")
        if isinstance(source, str)
        else not isinstance(source, JSON_TYPES)
        for source in map(source_of, filter(is_image_part, parts))
    )


def sent_part(part: Mapping[str, Any], place: str, is_last: bool) -> dict[str, Any]:
    """The part of a chat's message that stands for a dialect's."""
    return {"type": part["type"], "image": SentImage(source_of(part), place, is_last)}
