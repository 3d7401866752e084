"""Tool calls and enforced JSON over HTTP, for the families that differ from Granite and K3."""

import json

import pytest

from deltafin.client.decoding import token_picker
from support.checkpoints import make_family
from support.serving import CHAT, serving, user
from support.tool_schemas import FORMAT, SCHEMA, VALID, tool

TOOLS = [tool(parameters=SCHEMA, strict=True)]

# The reasoning, and then a call.
SCRIPTS = {
    "qwen3_moe": (
        "<think>\nHm\n</think>\n\n",
        '<tool_call>\n{"name": "f", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>',
    ),
    "gpt_oss": (
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant",
        '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"city":"Oslo"}<|call|>',
    ),
    "kimi_linear": (
        "",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>"
        '{"city": "Oslo"}<|tool_call_end|><|tool_calls_section_end|><|im_end|>',
    ),
    "mixtral": ("", None),
}


@pytest.fixture(scope="module", params=SCRIPTS)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def server(family, tmp_path_factory, server_home):
    with serving(make_family(tmp_path_factory.mktemp(family), family), server_home) as running:
        yield running


@pytest.fixture
def answer(server, monkeypatch):
    """The reply of a model that says `script` where it may, and elsewhere what it likes."""
    sample = token_picker.sample

    def ask(script, **body):
        ids = server.engine.tokenizer.encode_markup(script)

        def scripted(logits, temperature, top_p, seed, place):
            if place < len(ids) and logits[ids[place]] > -1e30:
                return ids[place]
            return sample(logits, temperature, top_p, seed, place)

        monkeypatch.setattr(token_picker, "sample", scripted)
        (choice,) = server.ask(CHAT, **{"messages": user("Go"), "max_tokens": 150} | body)[
            "choices"
        ]
        return choice["message"], choice["finish_reason"]

    return ask


def test_json_is_enforced_after_the_reasoning_and_without_it(answer, family):
    thought = SCRIPTS[family][0]
    for script, effort in ((thought, None), ("", "none")):
        message, reason = answer(script, response_format=FORMAT, reasoning_effort=effort)
        assert (json.loads(message["content"]) in VALID, reason) == (True, "stop")
        assert (message.get("reasoning_content") or "") == "Hm" * bool(script)


def test_calls_are_read_and_can_be_required_or_else_are_refused(answer, server, family):
    thought, call = SCRIPTS[family]
    if call is None:
        response = server.post(CHAT, messages=user("Go"), tools=TOOLS)
        assert response.status_code == 400 and "Tool calls are not supported" in response.text
        return
    loose = [{"type": "function", "function": {"name": "f"}}]
    required = {"tool_choice": "required", "parallel_tool_calls": False}
    for script, tools, options in ((call, loose, {}), (call, TOOLS, {}), ("", TOOLS, required)):
        message, reason = answer(thought + script, tools=tools, **options)
        (made,) = message["tool_calls"]
        assert (made["function"]["name"], reason) == ("f", "tool_calls")
        assert json.loads(made["function"]["arguments"]) in VALID and not message["content"]
    result = {"role": "tool", "tool_call_id": made["id"], "content": "Sunny"}
    answer("", messages=[*user("Go"), message, result], tools=TOOLS, max_tokens=1)
    prompt = next(reversed(server.tracker._kept)).answers[0].prompt_ids
    assert "Sunny" in server.model.vocabulary.text_of(prompt)
