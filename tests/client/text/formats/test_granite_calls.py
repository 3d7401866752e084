"""How Granite's tool calls are taken out of its text."""

import json
import pickle

import pytest

from deltafin.client.text.calls.offered import OfferedTools
from deltafin.client.text.calls.reader import CallReader
from deltafin.client.text.calls.syntax import Notation
from deltafin.client.text.chat import ChatRequest, ToolCall
from deltafin.client.text.formats.granite import write_calls

ARGUMENTS = {"s": 'é🙂 "]}\\ <tool_call>', "n": [-1.5e-30, 0], "l": [True, False, None]}
LIST = json.dumps([{"arguments": ARGUMENTS, "name": "f"}, {"name": "g"}], indent=1)
CALLS = [ToolCall("f", json.dumps(ARGUMENTS, ensure_ascii=False)), ToolCall("g", "{}")]


def new_reader():
    return CallReader(OfferedTools(ChatRequest([], [{"name": "h"}])), Notation.MARKED, True)


def read(*pieces):
    reader = new_reader()
    return "".join(map(reader.feed, pieces)) + reader.finish(has_stopped=True), reader.calls


@pytest.mark.parametrize(
    ("reply", "text", "calls"),
    [
        (f"<|tool_call|>{LIST}", "", CALLS),
        (f"a < b<tool_call> {LIST}\n", "a < b", CALLS),
        (f"<tool_call>{LIST}\n</tool_call>\n<|tool_call|>{LIST} Done.", " Done.", CALLS * 2),
        (f"<tool_call><tool_call>{LIST}", "<tool_call>", CALLS),
        ('<tool_call>{"name": "g", "arguments": "{}"}', "", CALLS[1:]),
    ],
    ids=["control", "tag", "twice", "false start", "single"],
)
def test_calls_are_found_however_the_reply_is_split(reply, text, calls):
    assert read(*reply) == (text, calls)
    for place in range(len(reply)):
        assert read(reply[:place], reply[place:]) == (text, calls)


@pytest.mark.parametrize("marker", ["<tool_call> a ", "`<tool_call>` ", "<function="])
def test_what_is_read_again_at_each_marker_does_not_grow_with_its_line(marker):
    reader, sizes = new_reader(), set()
    for _ in range(3):
        for _ in range(300):
            reader.feed(marker)
        sizes.add(len(pickle.dumps(reader)))
    assert len(sizes) == 1


@pytest.mark.parametrize(
    ("before", "is_quoted"),
    [("` {}", True), ("`` {} ` ", True), ("` {} ` ", False), ("```\n{}```\n", False)],
)
def test_a_long_line_still_tells_whether_a_call_is_quoted(before, is_quoted):
    reply = before.format("word " * 200) + f"<tool_call>{LIST} and more"
    assert read(*reply)[1] == read(reply)[1] == ([] if is_quoted else CALLS)


def test_a_call_cut_anywhere_comes_out_as_text():
    reply = f"So<tool_call>{LIST}"
    for end in range(len(reply)):
        assert read(reply[:end]) == (reply[:end], [])


@pytest.mark.parametrize(
    "reply",
    [
        "<b",
        "<tool_call> is",
        "<tool_call>[1",
        "<tool_call>[]",
        "<tool_call>[{'",
        '<tool_call>[{"name": "f"} and',
        '<tool_call>[{"name": 1}]',
        '<tool_call>[{"name": "f", "parameters": {}}] and',
        '<tool_call>[{"name": "f", "arguments": {"x": NaN}}]',
        '<tool_call>[{"name": "\\ud83d"}]',
    ],
)
def test_text_is_released_as_soon_as_it_cannot_be_a_call(reply):
    reader = new_reader()
    assert "".join(map(reader.feed, reply)) == reply
    assert (reader.finish(has_stopped=True), reader.calls) == ("", [])


@pytest.mark.parametrize("controls", [[], ["<|tool_call|>"]])
def test_written_calls_read_back(controls):
    text = write_calls(CALLS, controls)
    assert text.startswith("<|") == bool(controls)
    assert read(text) == ("", CALLS)
