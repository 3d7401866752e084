"""What is refused: in OpenAI's shape, by the field's name, and before any work."""

import http.client
import json
import socket

import openai
import pytest
from pydantic import ValidationError

from deltafin.client.requests.guides import MOST_SCHEMA
from deltafin.client.server import intake, limits
from deltafin.client.server.lifecycle import Server
from deltafin.client.server.limits import Limits
from deltafin.client.server.openai.chat_input import TextBody
from deltafin.daemon.settings import load_settings
from deltafin.tiers.errors import InputError
from support.running import Notes
from support.serving import CHAT, RESPONSES, TEXT, serving, user

BASES = {CHAT: {"messages": user("Hi")}, TEXT: {"prompt": "Hi"}, RESPONSES: {"input": "Hi"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
LOOP = {"$ref": "#/properties/a"}
SCHEMA_PLACE = "response_format.json_schema.schema"


def schema(**fields):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": fields}}}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "null"}


def function(**fields):
    return {"type": "function", "function": {"name": "f", **fields}}


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"messages": user([{"type": "text", "text": ""}, IMAGE])}, "messages[0].content[1]"),
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": user("") * (limits.MOST_MESSAGES + 1)}, "messages"),
        (CHAT, {"messages": [{"role": "wizard"}]}, "messages[0].role"),
        (CHAT, {"messages": user(5)}, "messages[0].content"),
        (CHAT, {"continue_final_message": True}, "continue_final_message"),
        (CHAT, {"unknown": [0] * limits.MOST_VALUES}, "unknown"),
        (CHAT, {"temperature": 3}, "temperature"),
        (CHAT, {"max_tokens": -3}, "max_tokens"),
        (CHAT, {"n": 17}, "n"),
        (CHAT, {"stop": ["a", 1]}, "stop[1]"),
        (CHAT, {"reasoning_effort": "some"}, "reasoning_effort"),
        (CHAT, {"logit_bias": {"99999": 1}}, "logit_bias"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities[1]"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": [function()], "tool_choice": function(name="g")}, "tool_choice"),
        (
            CHAT,
            {"tools": [function(strict=True, parameters={"required": 1})]},
            "tools[0].function.parameters",
        ),
        (CHAT, schema(type="array", uniqueItems=True), SCHEMA_PLACE),
        (CHAT, schema(**{"$ref": "#/missing"}), SCHEMA_PLACE),
        (CHAT, schema(**{"$ref": "#"}), SCHEMA_PLACE),
        (CHAT, schema(type="object", required=["a"], properties={"a": LOOP}), SCHEMA_PLACE),
        (CHAT, schema(type="object", properties=dict.fromkeys(range(600), True)), SCHEMA_PLACE),
        (CHAT, schema(description="x" * MOST_SCHEMA), SCHEMA_PLACE),
        (CHAT, schema(**nested(limits.MOST_DEPTH)), "response_format"),
        (TEXT, {"prompt": ""}, "prompt"),
        (TEXT, {"prompt": [10**30]}, "prompt"),
        (TEXT, {"prompt": ["a"] * 17}, "prompt"),
        (TEXT, {"suffix": "end"}, "suffix"),
        (TEXT, {"best_of": 2}, "best_of"),
        (TEXT, {"min_p": 2}, "min_p"),
        (TEXT, {"repetition_penalty": 0}, "repetition_penalty"),
        (RESPONSES, {"input": user([{"type": "input_image"}])}, "input[0].content[0]"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_gets_a_400_that_names_the_field(path, fields, param, k3):
    reply = k3.post(path, **BASES[path] | {"stream": True} | fields)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, param), error
    assert error["type"] == "invalid_request_error" and error["code"]
    assert len(error["message"]) < 400 and "\n" not in error["message"]


def test_the_limits_themselves_are_served(granite):
    deep = schema(**nested(limits.MOST_DEPTH - 3))
    assert granite.ask(CHAT, messages=user("Hi"), max_tokens=1, n=limits.MOST_CHOICES, **deep)


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b'{"prompt": \xff}', b"[" * 100_000],
    ids=lambda body: repr(body[:20]),
)
def test_a_body_that_is_no_json_object_gets_a_400(body, k3):
    reply = k3.http.post(TEXT, content=body)
    assert (reply.status_code, "JSON" in reply.json()["error"]["message"]) == (400, True)


def test_a_prompt_beyond_the_context_has_the_code_that_agents_know(granite):
    with pytest.raises(openai.BadRequestError) as raised:
        granite.sdk.responses.create(model="", input="?" * granite.engine.network.context)
    assert raised.value.code == "context_length_exceeded"
    assert f"maximum context length is {granite.engine.network.context} tokens" in str(raised.value)


@pytest.mark.parametrize("place", ["content", "arguments", "description"])
def test_a_chat_far_beyond_the_context_is_not_tokenized_whole(place, granite, monkeypatch):
    texts = {"content": "Hi", "arguments": "{}", "description": "", place: "?" * 1_000_000}
    called = {"role": "assistant", "tool_calls": [function(arguments=texts["arguments"])]}
    monkeypatch.setattr(granite.engine.chat, "encode", None)
    tools = [function(description=texts["description"])]
    reply = granite.post(CHAT, messages=[*user(texts["content"]), called], tools=tools)
    assert reply.json()["error"]["code"] == "context_length_exceeded"


def test_a_prompt_may_have_any_number_of_ids_and_its_check_ends_at_the_first_fault(granite):
    reply = granite.post(TEXT, prompt=[1] * (limits.MOST_VALUES + 1))
    assert reply.json()["error"]["code"] == "context_length_exceeded"
    for prompt in ([1.5] * 1000, [[1.5] * 1000] * 2):
        with pytest.raises(ValidationError) as raised:
            TextBody(prompt=prompt)
        assert raised.value.error_count() <= 4


def test_a_body_that_stalls_gives_its_room_back(k3, monkeypatch):
    monkeypatch.setattr(intake, "MOST_UNREAD", 100)
    monkeypatch.setattr(intake, "LONGEST_UPLOAD_S", 0.2)
    connection = http.client.HTTPConnection(k3.url.removeprefix("http://"), timeout=10)
    connection.request("POST", TEXT, b" " * 99, {"Content-Length": 100})
    assert connection.getresponse().status == 408
    connection.close()
    monkeypatch.setattr(intake, "LONGEST_UPLOAD_S", limits.LONGEST_UPLOAD_S)
    assert k3.ask(TEXT, prompt="Hi", max_tokens=1)
    assert k3.post(TEXT, prompt="Hi" * 50).status_code == 429


def test_a_huge_body_is_refused_before_it_is_sent_or_as_it_comes(k3):
    connection = http.client.HTTPConnection(k3.url.removeprefix("http://"))
    connection.request("POST", TEXT, headers={"Content-Length": limits.MOST_BODY + 1})
    reply = connection.getresponse()
    assert (reply.status, json.load(reply)["error"]["code"]) == (413, "request_too_large")
    connection.close()
    chunks = (b" " * 1_000_000 for _ in range(limits.MOST_BODY // 1_000_000 + 1))
    assert k3.http.post(TEXT, content=chunks).status_code == 413


def test_no_path_or_repo_can_be_named(k3, tiny_k3, tiny_granite):
    for name in (str(tiny_k3), str(tiny_granite), "test/other", "granite", "gpt-4o"):
        reply = k3.post(TEXT, prompt="Hi", model=name)
        assert (reply.status_code, reply.json()["error"]["code"]) == (404, "model_not_found")
        assert k3.name in reply.json()["error"]["message"]
    assert k3.http.get("/v1/embeddings").json()["error"]["code"] == "unknown_url"


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        *(("Host", host, 200) for host in ("localhost:80", "[::1]:8000", "127.0.0.1", "LOCALHOST")),
        *(("Host", host, 403) for host in ("a.example", "localhost.example", "127.0.0.1.example")),
        ("Host", "localhost:80@a.example", 403),
        *(("Origin", origin, 200) for origin in ("http://localhost:3000", "app://chat")),
        *(("Origin", origin, 403) for origin in ("https://a.example", "null")),
    ],
)
def test_without_a_key_only_this_machine_is_served(header, value, status, k3):
    assert k3.http.get("/v1/models", headers={header: value}).status_code == status


def test_with_a_key_any_name_is_served_but_only_to_its_holder(tiny_granite, server_home):
    with serving(tiny_granite, server_home, api_key="secret") as server:
        with pytest.raises(openai.AuthenticationError):
            server.sdk.models.list()
        assert server.post(TEXT, prompt="Hi").status_code == 401
        client = server.sdk.with_options(api_key="secret", default_headers={"Host": "mac.example"})
        assert client.chat.completions.create(model="", messages=user("Hi"), max_tokens=1).choices
        assert server.health()["status"] == "ok"
        asking = {"Origin": "https://a.example", "Access-Control-Request-Method": "POST"}
        assert server.http.options(CHAT, headers=asking).status_code == 200


def test_a_wrong_address_is_refused_before_the_model_is_looked_for(server_home):
    settings = load_settings(model="/nowhere", home=server_home.root)
    with pytest.raises(InputError, match="needs a key"):
        Server(settings, "0.0.0.0", 0, Limits(), Notes())
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="in use"):
        Server(settings, "127.0.0.1", taken.getsockname()[1], Limits(), Notes())
