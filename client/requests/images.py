"""Reads the images of a chat's messages, and makes the keys of a prompt that has them."""

import functools
import hashlib
import itertools
import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from deltafin.client.engine.vision import Vision
from deltafin.client.images.files import check_count
from deltafin.client.requests.image_sources import image_from
from deltafin.client.requests.spec import RequestSpec
from deltafin.client.text.conversation import new_message_index
from deltafin.client.text.image_parts import (
    PlacedImage,
    SentImage,
    ShownImage,
    count_in_messages,
    holds_image,
    is_image_part,
    source_of,
)
from deltafin.client.text.json_objects import ParameterError, unsupported
from deltafin.client.text.mending import Note, left_out
from deltafin.client.text.turns import joined
from deltafin.tiers.errors import InputError, ModelError

_RESULT_ROLES = "tool", "function"
_SEEN_ROLES = "user", *_RESULT_ROLES
_BLIND = "this model reads only text; remove the image, or use one that sees, such as kimi-k3."
_UNREAD = "[An image was left out here, since it could not be read.]"
_NO_ID = 1 << 31
"""A word with this bit is no token's id."""

Part = dict[str, Any]


def with_images_read(spec: RequestSpec, vision: Vision | None, note: Note) -> RequestSpec:
    """Each image becomes a `ShownImage`, or else a sentence, and perhaps the `last_fault`.

    Whatever is malformed in other ways stays so, for `read_conversation` to refuse.
    """
    messages = spec.messages or ()
    if not (count := count_in_messages(messages)):
        return spec
    if vision:
        check_count(count)
    reader, read = _ImageReader(vision, note, spec.joins_texts), list(messages)
    last = new_message_index(len(messages), spec.continues)
    for n, message in enumerate(messages):
        if count_in_messages([message]):
            read[n] = reader.message(message, f"messages[{n}].content", n == last)
    return replace(spec, messages=read, last_fault=spec.last_fault or reader.last_fault)


def keys_of(prompt: list[int], images: Sequence[PlacedImage]) -> list[int]:
    """The ids, with words of each image's key in place of all that opens it.

    A position's state depends only on the keys up to it. Two markers and `image WxH` are at least
    seven tokens, so 217 bits or more must match before the first of an image's rows is reused.
    """
    keys = list(prompt) if images else prompt
    for image, opening, start in images:
        stream = hashlib.shake_256(image.key).digest(4 * (start - opening))
        keys[opening:start] = [word | _NO_ID for (word,) in struct.iter_unpack("<I", stream)]
    return keys


class _ImageReader:
    def __init__(self, vision: Vision | None, note: Note, joins_texts: bool) -> None:
        self.last_fault: ParameterError | None = None
        self._vision, self._note, self._joins_texts = vision, note, joins_texts

    def message(self, message: Mapping[str, Any], place: str, is_last: bool) -> dict[str, Any]:
        content, parts = message["content"], []
        if message.get("role") in _RESULT_ROLES and not holds_image(content):
            return dict(message)
        for index, part in enumerate(content if isinstance(content, list | tuple) else [content]):
            if is_image_part(part):
                if not isinstance(sent := part.get("image"), SentImage):
                    sent = SentImage(source_of(part), f"{place}[{index}]", is_last)
                part = self._part(sent, part["type"], message.get("role"))
            parts.append(part)
        return {**message, "content": _in_paragraphs(parts) if self._joins_texts else parts}

    def _part(self, sent: SentImage, kind: str, role: object) -> Part:
        if not self._vision:
            return self._instead(sent, unsupported(sent.place, _BLIND), left_out(kind, self._note))
        if role not in _SEEN_ROLES:
            self._note("An image is left out, since only a user or a tool can show one.")
            return _text("[An image was left out here.]")
        try:
            file = image_from(sent.source, "The image")
            rows, edition = self._vision.rows(file), self._vision.edition
        # Not a failure that may pass, such as the network's, or the answer would lack the image.
        except (InputError, ModelError) as error:
            self._note(f"An image is left out of a history. {error}")
            return self._instead(sent, ParameterError(sent.place, str(error)), _UNREAD)
        # Another release of Pillow may decode or resize a little differently.
        key = hashlib.sha256(file.digest + f"{edition} {_pillow()}".encode()).digest()
        return {"type": "image", "image": ShownImage(file, rows, key)}

    def _instead(self, sent: SentImage, fault: ParameterError, sentence: str) -> Part:
        if sent.is_last and not self.last_fault:
            self.last_fault = fault
        return _text(sentence)


@functools.cache
def _pillow() -> str:
    return version("pillow")


def _text(text: str) -> Part:
    return {"type": "text", "text": text}


def _in_paragraphs(parts: list[Part]) -> list[Part]:
    """Texts that stand together become one."""
    found: list[Part] = []
    for is_image, run in itertools.groupby(parts, is_image_part):
        same = list(run)
        found += same if is_image else [_text(joined([part["text"] for part in same]))]
    return found
