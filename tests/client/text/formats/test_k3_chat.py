"""How K3's prompts are written, and which requests are refused."""

import pytest

from deltafin.client.text.chat import ChatRequest
from deltafin.client.text.formats.k3 import K3Chat
from deltafin.client.text.tokenizers.base import load_tokenizer
from deltafin.tiers.errors import InputError, ModelError

USER = {"role": "user", "content": "Hi"}
ANSWER = '⟨message role="assistant"⟩⟨response⟩'


def script(k3, *messages, **options):
    return k3.script(k3.chat.encode(ChatRequest(messages, **{"effort": "off"} | options)))


def calling(*names, arguments="{}"):
    calls = [{"id": name, "function": {"name": name, "arguments": arguments}} for name in names]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def result(text, **fields):
    return {"role": "tool", "content": text, **fields}


def test_the_default_is_to_think_at_full_effort(k3):
    prompt = script(k3, USER, effort=None)
    assert "`thinking_effort=max`" in prompt
    assert prompt.endswith('⟨message role="assistant"⟩⟨think⟩')


def test_a_developer_is_the_system_and_its_name_is_escaped(k3):
    prompt = script(k3, {"role": "developer", "name": 'a&"', "content": "<|sep|>"})
    assert prompt == f'⟨message role="system" name="a&amp;&quot;"⟩<|sep|>⟨/message⟩∎{ANSWER}'


def test_content_parts_are_encoded_separately(k3):
    parts = [{"type": "text", "text": "t"}, {"type": "text", "text": "h"}]
    split = k3.chat.encode(ChatRequest([{"role": "user", "content": parts}]))
    joined = k3.chat.encode(ChatRequest([{"role": "user", "content": "th"}]))
    assert k3.script(split) == k3.script(joined)
    assert len(split) == len(joined) + 1


def test_results_with_matching_ids_are_sorted_into_call_order(k3):
    results = result("2", tool_call_id="b", name="old"), result("1", tool_call_id="a")
    assert (
        '⟨message role="tool" tool="a" index="1"⟩1⟨/message⟩∎'
        '⟨message role="tool" tool="b" index="2"⟩2⟨/message⟩∎'
    ) in script(k3, calling("a", "b"), *results)


def test_other_results_keep_their_order_and_are_counted_since_the_assistant(k3):
    results = result("x", tool_call_id="c", tool="own"), result("y"), USER, result("z")
    prompt = script(k3, calling("a", "b", "c"), *results, calling("d"), result("w"))
    for expected in ('own" index="1"⟩x', 'b" index="2"⟩y', 'c" index="3"⟩z', 'd" index="1"⟩w'):
        assert expected in prompt


def test_a_system_message_with_tools_keeps_its_content(k3):
    prompt = script(k3, {"role": "system", "content": "Rules.", "tools": [{"b": "é", "a": 1}]})
    assert '[{"a":1,"b":"é"}]\n```⟨/message⟩∎⟨message role="system"⟩Rules.' in prompt


def nested(depth):
    return {"a": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "no messages"),
        ({"messages": "Hi"}, "messages: Input should be a valid list"),
        ({"messages": [{"role": "robot"}]}, "role: Input should be 'system'"),
        ({"messages": [{"role": ["user"]}]}, "role: Input should be"),
        ({"messages": [USER | {"content": 1}]}, "content: Input should be"),
        ({"messages": [USER | {"content": [{"type": "file"}]}]}, "cannot be read"),
        ({"messages": [USER | {"content": [{"type": "text"}]}]}, "text: it is missing"),
        ({"messages": [USER | {"content": "\udc00"}]}, "surrogate"),
        ({"messages": [USER | {"name": 1}]}, "name: Input should be"),
        ({"messages": [calling("a") | USER]}, "has tool_calls"),
        ({"messages": [USER | {"tools": [{}]}]}, "has tools"),
        ({"continues": True}, "only an assistant's text"),
        ({"effort": "medium"}, "effort cannot be"),
        ({"tools": [{"a": {1}}]}, "JSON values"),
        ({"tools": [{"a": 10**5000}]}, "too long"),
        ({"tools": [nested(200)]}, "levels deep"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(fields, cause, k3):
    with pytest.raises(InputError, match=cause):
        k3.chat.encode(ChatRequest(**{"messages": [USER]} | fields))


def test_a_config_without_the_markers_is_refused(k3):
    (k3.folder / "tokenizer_config.json").write_text('{"added_tokens_decoder": {}}')
    with pytest.raises(ModelError, match="lacks the marker"):
        K3Chat(k3.folder, load_tokenizer(k3.folder))
