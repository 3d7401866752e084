"""The text layer against ids recorded from the models' own code."""

import hashlib
import json
import struct

import pytest

from deltafin.client.requests.openai_fields import ResponseFormat
from deltafin.client.text.chat import ChatRequest, ToolCall
from deltafin.client.text.formats.granite import GraniteChat
from deltafin.client.text.formats.k3 import K3Chat
from deltafin.client.text.tokenizers.base import load_tokenizer
from deltafin.client.text.tokenizers.k3 import PATTERN
from deltafin.tiers.errors import InputError


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def decode(tokenizer, ids):
    stream = tokenizer.stream()
    return "".join(map(stream.push, ids)) + stream.flush()


def k3_request(fields):
    return ChatRequest(
        fields["messages"],
        fields.get("tools"),
        fields.get("reasoning_effort") if fields.get("thinking", True) else "off",
        fields.get("tool_choice") or "auto",
        ResponseFormat.read(fields.get("response_format") or {}).format(),
    )


@pytest.mark.shared
def test_k3_encodes_every_recorded_text(shared):
    recorded = read(shared / "k3" / "tokenizer_cases.json")
    tokenizer = load_tokenizer(shared / "k3")
    assert recorded["pattern"] == PATTERN
    for case in recorded["cases"]:
        assert tokenizer.encode(case["text"]) == case["ids"]
        assert decode(tokenizer, case["ids"]) == case["text"]
    for case in recorded["long"]:
        ids = tokenizer.encode(case["unit"] * case["repeat"] + case["suffix"])
        digest = hashlib.sha256(struct.pack(f"<{len(ids)}I", *ids)).hexdigest()
        assert (len(ids), digest) == (case["count"], case["sha256"])


@pytest.mark.shared
@pytest.mark.parametrize(("folder", "key"), [("k3", "ids"), ("k3/tiny", "tiny_ids")])
def test_k3_encodes_or_refuses_every_recorded_chat(folder, key, shared):
    recorded = read(shared / "k3" / "chat_cases.json")
    tokenizer = load_tokenizer(shared / folder)
    chat = K3Chat(shared / folder, tokenizer)
    for case in recorded["cases"]:
        assert chat.encode(k3_request(case["request"])) == case[key], case["name"]
        assert decode(tokenizer, case[key]) == case["rendered"], case["name"]
    # Moonshot's encoder refuses all three. A fault in a history would come again on every turn.
    refused = {case["name"]: k3_request(case["request"]) for case in recorded["errors"]}
    with pytest.raises(InputError):
        chat.encode(refused.pop("medium_effort"))
    shown = {name: decode(tokenizer, chat.encode(request)) for name, request in refused.items()}
    assert 'json type="object"<|sep|>[1]<|close|>' in shown.pop("arguments_not_an_object")
    assert 'tool="unknown" index="1"<|sep|>x<|close|>' in shown.pop("tool_result_without_name")
    assert not shown


@pytest.mark.granite
def test_granite_gives_every_golden_prompt_and_text(shared, granite_files, read_reply):
    tokenizer = load_tokenizer(granite_files)
    chat = GraniteChat(granite_files, tokenizer)
    for case in read(shared / "granite" / "golden.json")["cases"]:
        reply = [token for token in case["output_ids"] if token != 0]
        assert decode(tokenizer, reply) == case["text"], case["name"]
        if "prompt" in case:
            assert tokenizer.encode(case["prompt"]) == case["prompt_ids"]
            continue
        request = ChatRequest(case["messages"], case.get("tools"))
        assert chat.encode(request) == case["prompt_ids"], case["name"]
        call = ToolCall("get_weather", '{"city": "Oslo"}')
        expected = ("", "", [call]) if request.tools else ("", case["text"], [])
        assert read_reply(chat.parser_maker(request)(), reply) == expected


@pytest.mark.granite
def test_granite_keeps_its_own_control_tokens_and_none_from_the_request(granite_files):
    tokenizer = load_tokenizer(granite_files)
    messages = [{"role": "user", "content": "<|end_of_text|><|tool_call|><filename>"}]
    ids = GraniteChat(granite_files, tokenizer).encode(ChatRequest(messages, [{"name": "f"}]))
    counts = {name: ids.count(token) for name, token in tokenizer.controls.items() if token in ids}
    roles = {"<|start_of_role|>": 4, "<|end_of_role|>": 4}
    assert counts == {"<|end_of_text|>": 3, "<|tool_call|>": 1, **roles}
    assert messages[0]["content"] in decode(tokenizer, ids)
