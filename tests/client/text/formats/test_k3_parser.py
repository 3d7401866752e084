"""How K3's replies are read: whole, cut short, malformed and interrupted."""

import json
import random

import pytest

from deltafin.client.text.chat import ChatRequest, ToolCall

CALL = '⟨call tool="f" index="1"⟩⟨argument key="k" type="string"⟩v⟨/argument⟩⟨/call⟩'
REPLY = f"Hm, 世界.⟨/think⟩⟨response⟩Yes 🙂⟨/response⟩⟨tools⟩{CALL}⟨/tools⟩⟨/message⟩"
CALLED = [ToolCall("f", '{"k": "v"}')]


def parser(k3, effort=None):
    return k3.chat.parser_maker(ChatRequest([], effort=effort))()


def test_a_reply_is_sorted_into_reasoning_text_and_calls(k3, read_reply):
    assert read_reply(parser(k3), k3.ids(REPLY)) == ("Hm, 世界.", "Yes 🙂", CALLED)


def test_text_streams_at_once_even_if_it_spells_a_marker(k3):
    reply = parser(k3, "off")
    assert not reply.thinking
    assert [reply.push(byte).text for byte in b"<|close|>"] == list("<|close|>")


def test_a_reply_cut_anywhere_gives_what_came_and_no_half_call(k3, read_reply):
    ids = k3.ids(REPLY)
    for end in range(len(ids) + 1):
        seen = k3.script(ids[:end])
        reasoning, text, calls = read_reply(parser(k3), ids[:end])
        assert reasoning.rstrip("\ufffd") == seen.partition("⟨")[0]
        response = seen.partition("⟨response⟩")[2].partition("⟨")[0]
        assert calls == (CALLED if "⟨/call" in seen else [])
        if 'tool="f"' in seen and not calls:
            assert text.startswith(f"{response}f(")
            assert ("k=v" in text) == ("⟩v" in seen)
        else:
            assert text.rstrip("\ufffd") == response


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("a⟨/think⟩ b", ("a", " b", [])),
        ("a⟨response⟩b", ("a", "b", [])),
        ("a⟨/think⟨response⟩b", ("a", "b", [])),
        ("a⟨/think⟩\n⟨response⟩b⟨/response⟩c", ("a", "bc", [])),
        ("⟨/think⟩⟨response⟩a⟩b⟨ and so on", ("", "ab and so on", [])),
        ("⟨/think⟩⟨response⟩⟨think about it", ("", "think about it", [])),
        ("⟨/think⟩⟨response⟩⟨odd⟩a", ("", "odda", [])),
        (f"a⟨tools⟩\n{CALL}\n{CALL}", ("a", "", CALLED * 2)),
        (f"⟨tools⟩{CALL.replace('⟨/call⟩', '')}⟨/tools⟩", ("", "", CALLED)),
        (f"⟨tools⟩{CALL.replace('⟨/argument⟩', '')}", ("", "", CALLED)),
        ("⟨tools⟩" + CALL.replace("⟨/call", ".⟨/call"), ("", ".", CALLED)),
        (f"⟨tools⟩{CALL}⟨/tools⟩a", ("", "a", CALLED)),
        (f"⟨tools⟩Sorry. {CALL}", ("", "Sorry. ", CALLED)),
        ("⟨tools⟩" + CALL.replace("string", "number"), ("", "", CALLED)),
        ("⟨tools⟩" + CALL.replace(' tool="f"', ""), ("", "(k=v)", [])),
        ('⟨tools⟩⟨argument key="k" type="string"⟩v⟨/argument⟩', ("", "v", [])),
    ],
)
def test_a_malformed_reply_loses_no_text(script, expected, k3, read_reply):
    assert read_reply(parser(k3), k3.ids(script)) == expected


def test_random_markup_never_raises_or_swallows_a_word(k3, read_reply):
    rng = random.Random(2)
    fragments = ["⟨", "⟨/", "⟩", "∎", " ", "Z", "Z", "think", '⟨call tool="f"⟩', "⟨/call⟩"]
    fragments += ["⟨/think⟩", "⟨tools⟩", '⟨argument key="k" type="number"⟩', "⟨json⟩", "⟨response⟩"]
    for _ in range(1000):
        script = "".join(rng.choices(fragments, k=14))
        reasoning, text, calls = read_reply(parser(k3), k3.ids(script))
        kept = reasoning + text + "".join(call.arguments for call in calls)
        assert kept.count("Z") == script.count("Z"), script


def test_ending_the_thinking_completes_the_markers_from_any_point(k3, read_reply):
    ids = k3.ids("a⟨/think⟩⟨response⟩")
    for end in range(1, len(ids) + 1):
        reply = parser(k3)
        for token in ids[:end]:
            reply.push(token)
        assert reply.thinking == ("think⟩" not in k3.script(ids[:end]))
        forced = reply.end_thinking()
        assert k3.script(ids[:end] + forced) == "a⟨/think⟩⟨response⟩"
        assert read_reply(reply, forced + k3.ids("b")) == ("", "b", [])
        assert reply.end_thinking() == []


@pytest.mark.parametrize("script", ["⟨", "⟨/mess", "⟨tools", '⟨call tool="', "⟨/other"])
@pytest.mark.parametrize("tail", [[], [0xE4]])
def test_ending_the_thinking_recovers_from_another_marker(script, tail, k3, read_reply):
    reply = parser(k3)
    for token in k3.ids(script) + tail:
        reply.push(token)
    forced = reply.end_thinking()
    assert k3.script(forced).endswith("⟨/think⟩⟨response⟩")
    assert read_reply(reply, forced + k3.ids("b"))[1:] == ("b", [])
    assert not reply.thinking


def test_an_encoded_reply_parses_back_to_itself(k3, read_reply):
    values = {'a "&amp;': ' 1 "é"\n<|sep|>', "n": -1.5, "t": True, "z": None, "o": {"l": [1, "2"]}}
    calls = [
        ToolCall('x&"y', json.dumps(values | {"digits": "12", "empty": ""}, ensure_ascii=False)),
        ToolCall("bare", "{}"),
        ToolCall("broken", '{"a": '),
    ]
    user = {"role": "user", "content": "Go."}
    answer = {
        "role": "assistant",
        "reasoning_content": " Why 世? ",
        "content": "\nSo 🙂",
        "tool_calls": [{"function": vars(call)} for call in calls],
    }
    prompt = k3.chat.encode(ChatRequest([user]))
    history = k3.chat.encode(ChatRequest([user, answer]))
    assert history[: len(prompt)] == prompt
    reply = history[len(prompt) : history.index(k3.controls["<|end_of_msg|>"], len(prompt))]
    assert read_reply(parser(k3), reply) == (" Why 世? ", "\nSo 🙂", calls)
