"""Kimi K3.1's chat format: K3's, but for past arguments that come as a string."""

import json
import re

from deltafin.client.text.conversation import PastCall
from deltafin.client.text.formats.k3 import Argument, K3Chat
from deltafin.client.text.tokenizers.utf8 import mended_text

# A number's value only gives its type, and `int` refuses very long ones.
_DECODER = json.JSONDecoder(strict=False, parse_int=float)
_OPENING, _COLON, _AFTER, _EMPTY = (
    re.compile(rf"[ \t\n\r]*({mark})[ \t\n\r]*") for mark in (r"\{", ":", "[,}]", r"\}")
)


class K31Chat(K3Chat):
    """Values that are not strings keep their spelling, and a key may stand twice."""

    def _spelled(self, call: PastCall) -> list[Argument] | str:
        if not isinstance(call.sent, str):
            return super()._spelled(call)
        try:
            return _members(call.sent) if call.sent else []
        except (ValueError, RecursionError):
            return call.sent


def _members(text: str) -> list[Argument]:
    """Of the object that the text begins with, or a ValueError."""
    members: list[Argument] = []
    mark = _expect(_OPENING, text, 0)
    if _EMPTY.match(text, mark.end()):
        return members
    while mark[1] != "}":
        key, end = _DECODER.raw_decode(text, mark.end())
        if not isinstance(key, str):
            raise ValueError("a key is no string")
        start = _expect(_COLON, text, end).end()
        value, end = _DECODER.raw_decode(text, start)
        spelled = mended_text(value) if isinstance(value, str) else text[start:end]
        members.append(Argument(mended_text(key), value, spelled))
        mark = _expect(_AFTER, text, end)
    return members


def _expect(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    if not (found := pattern.match(text, at)):
        raise ValueError("it is no object")
    return found
