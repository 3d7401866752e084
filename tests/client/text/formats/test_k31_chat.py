"""How K3.1's prompts differ from K3's: in past arguments that come as a string."""

import pytest

from deltafin.client.text.chat import ChatRequest
from deltafin.client.text.formats.k31 import K31Chat
from deltafin.client.text.tokenizers.base import load_tokenizer


def shown(k3, chat, arguments):
    call = {"id": "a", "function": {"name": "f", "arguments": arguments}}
    ids = chat.encode(ChatRequest([{"role": "assistant", "tool_calls": [call]}], effort="off"))
    return k3.script(ids).partition('index="1"⟩')[2].partition("⟨/call⟩")[0]


def argument(key, kind, text):
    return f'⟨argument key="{key}" type="{kind}"⟩{text}⟨/argument⟩'


@pytest.fixture
def k31(k3):
    return K31Chat(k3.folder, load_tokenizer(k3.folder))


@pytest.mark.parametrize(
    ("sent", "members"),
    [
        ('{"a":1e2, "b" : [1,2] }', [("a", "number", "1e2"), ("b", "array", "[1,2]")]),
        ('{"a":{"b":"\\u00e9"}}', [("a", "object", '{"b":"\\u00e9"}')]),
        ('{"a":true,"b":null}', [("a", "boolean", "true"), ("b", "null", "null")]),
        ('{"\\u00e9":"\\u00e9\\n}"}', [("é", "string", "é\n}")]),
        ('{"a":1,"a":2}', [("a", "number", "1"), ("a", "number", "2")]),
        ('{"a":"x\n\ty"}', [("a", "string", "x\n\ty")]),
        (' {"a":-0.50} and {"b":2}', [("a", "number", "-0.50")]),
        ('{"a":"\\ud83d"}', [("a", "string", "\ufffd")]),
        pytest.param('{"a":' + "9" * 5000 + "}", [("a", "number", "9" * 5000)], id="long"),
        ("{ }", []),
        ("", []),
        ({"a": [1, 2], "b": 100.0}, [("a", "array", "[1, 2]"), ("b", "number", "100.0")]),
    ],
)
def test_an_objects_members_keep_their_spelling(k3, k31, sent, members):
    assert shown(k3, k31, sent) == "".join(argument(*each) for each in members)


@pytest.mark.parametrize(
    "sent",
    [
        *("[1]", " ", "null", '"{}"', '{"a":1', '{"a":1,}', "{1:2}", '{"a" 1}', '{"a":1 "b":2}'),
        pytest.param('{"a":' + "[" * 20_000, id="deep"),
    ],
)
def test_anything_else_is_shown_as_it_came(k3, k31, sent):
    assert shown(k3, k31, sent) == f'⟨json type="object"⟩{sent}⟨/json⟩'


def test_k3_still_writes_values_in_its_own_way(k3):
    assert shown(k3, k3.chat, '{"a":1e2,"a":[1,2]}') == argument("a", "array", "[1, 2]")
    assert shown(k3, k3.chat, " ") == ""
