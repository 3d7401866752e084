"""/v1/responses, as the SDK and a coding agent use it."""

import json
import re
from typing import get_args

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel

from support.serving import CHAT, RESPONSES, user

EVENTS = {
    get_args(kind.model_fields["type"].annotation)[0]: kind
    for kind in get_args(get_args(ResponseStreamEvent)[0])
}
FUNCTION = {"type": "function", "name": "f", "parameters": {"type": "object"}, "strict": False}
CALL = '⟨call tool="{}" index="1"⟩⟨argument key="input" type="string"⟩a\nb⟨/argument⟩⟨/call⟩'
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,"}
OUTPUT = {"type": "function_call_output", "call_id": "c1", "output": "Shot."}


def reply(*names):
    calls = "".join(map(CALL.format, names))
    return f"Hm.⟨/think⟩⟨response⟩So.⟨/response⟩⟨tools⟩{calls}⟨/tools⟩⟨/message⟩"


@pytest.mark.slow
def test_the_events_build_the_response_and_each_has_openais_shape(k3, script):
    script(k3, reply("f"))
    body = {"input": "Events", "tools": [FUNCTION], "include": ["message.output_text.logprobs"]}
    events = k3.events(RESPONSES, **body)
    numbers = [EVENTS[event["type"]].model_validate(event).sequence_number for event in events]
    assert numbers == list(range(len(events)))
    with k3.sdk.responses.stream(model="", input="Events") as stream:
        assert stream.get_final_response().output_text == "So."
    assert [events[0]["type"], events[-1]["type"]] == ["response.created", "response.completed"]
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    reasoning, message, call = Response.model_validate(k3.ask(RESPONSES, **body)).output
    assert (reasoning.content[0].text, message.content[0].text) == ("Hm.", "So.")
    assert "".join(each.token for each in message.content[0].logprobs) == "So."
    assert (call.name, json.loads(call.arguments)) == ("f", {"input": "a\nb"})
    deltas = "".join(event.get("delta", "") for event in events)
    assert deltas == "Hm.So." + call.arguments


def test_an_agents_tools_and_history_make_the_prompt_that_the_model_wrote(k3, script):
    ids = script(k3, reply("patch", "files__read"))
    tools = [
        {"type": "custom", "name": "patch", "format": {"type": "text"}},
        {"type": "namespace", "name": "files", "tools": [FUNCTION | {"name": "read"}]},
        {"type": "web_search", "external_web_access": False},
    ]
    body = {"instructions": "Code.", "tools": tools, "store": False, "prompt_cache_key": "k"}
    items = [{"role": "user", "content": [{"type": "input_text", "text": "Fix it"}]}]
    first = k3.ask(RESPONSES, input=items, **body)
    *_, patch, read = first["output"]
    assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "patch", "a\nb")
    assert (read["type"], read["namespace"], read["name"]) == ("function_call", "files", "read")
    items += first["output"]
    items += [
        {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": call["name"] * 2}
        for call in (read, patch)
    ]
    k3.ask(RESPONSES, input=items, max_output_tokens=1, **body)
    text_of = k3.model.vocabulary.text_of
    prompt = text_of(next(reversed(k3.tracker._kept)).answers[0].prompt_ids)
    assert text_of(ids) in prompt.replace('index="2"', 'index="1"')
    assert prompt.index("patchpatch") < prompt.index("readread")


def test_a_limit_leaves_the_response_incomplete_with_the_chats_text(granite):
    chat = granite.ask(CHAT, messages=user("Same"), max_tokens=5)["choices"][0]["message"]
    response = granite.sdk.responses.create(model="", input="Same", max_output_tokens=5)
    assert response.output_text == chat["content"]
    assert (response.status, response.usage.output_tokens) == ("incomplete", 5)
    assert response.incomplete_details.reason == "max_output_tokens"


def test_the_sdk_parses_an_enforced_format(granite):
    class Verdict(BaseModel):
        is_good: bool

    response = granite.sdk.responses.parse(model="", input="Judge", text_format=Verdict)
    assert isinstance(response.output_parsed, Verdict)


@pytest.mark.parametrize(
    "after",
    [
        [OUTPUT | {"output": [{"type": "input_text", "text": "Shot."}, IMAGE]}],
        [OUTPUT, *user([IMAGE])],
    ],
    ids=["inside", "in the next message"],
)
def test_an_image_beside_a_result_is_left_out_and_not_refused(granite, after):
    call = {"type": "function_call", "call_id": "c1", "name": "f", "arguments": "{}"}
    granite.ask(RESPONSES, input=[*user("Look"), call, *after], max_output_tokens=1)
    assert re.search(r"(?s)Shot\..*input_image was left out", granite.last_prompt())


@pytest.mark.parametrize("item", [{"id": "msg_1"}, {"type": "message", "content": "Nobody's"}])
def test_an_item_without_a_role_is_left_out_of_a_history_and_refused_at_its_end(granite, item):
    granite.ask(RESPONSES, input=user("Whose?"), max_output_tokens=1)
    alone = granite.last_prompt()
    granite.ask(RESPONSES, input=[item, *user("Whose?")], max_output_tokens=2)
    assert granite.last_prompt() == alone
    assert any("'message' is left out of a history" in text for text in granite.notes.warned)
    refusal = granite.post(RESPONSES, input=[*user("Whose?"), item])
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "input[1].role")
