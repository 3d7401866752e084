"""Anthropic's Messages API, through its own SDK."""

import json
import re

import anthropic
import pytest

from deltafin.client.server.anthropic.messages_input import MessagesBody
from deltafin.client.server.limits import LONGEST_TOKENIZED
from support.checkpoints import make_family
from support.running import wait_until
from support.serving import CHAT, MESSAGES, events_of, serving, user

SCHEMA = {"type": "object", "properties": {"k": {"enum": ["v"]}}, "required": ["k"]}
TOOL = {"name": "f", "description": "A tool.", "input_schema": SCHEMA}
CALL = '⟨call tool="f" index="1"⟩⟨argument key="k" type="string"⟩v⟨/argument⟩⟨/call⟩'
CALLS = f"Hm 世.⟨/think⟩⟨response⟩So.⟨/response⟩⟨tools⟩{CALL}⟨/tools⟩⟨/message⟩"
THINKING = {"thinking": {"type": "adaptive"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
RESULT = {"type": "tool_result", "tool_use_id": "t1", "content": "Shot."}
USE = {"type": "tool_use", "id": "t1", "name": "f", "input": {}}
LOOKING = [*user("Look"), {"role": "assistant", "content": [USE]}]


def text(words, **rest):
    return {"type": "text", "text": words} | rest


def create(server, messages, max_tokens=200, **fields):
    return server.anthropic.messages.create(
        model=server.name, messages=messages, max_tokens=max_tokens, **fields
    )


def without_ids(message):
    return [block.model_dump(exclude={"id", "parsed_output"}) for block in message.content]


def test_a_stream_builds_the_message_that_comes_whole(k3, script):
    ids, fields = script(k3, CALLS), {"tools": [TOOL], "max_tokens": 200} | THINKING
    with k3.anthropic.messages.stream(model=k3.name, messages=user("Both"), **fields) as stream:
        kinds = [event.type for event in stream]
        streamed = stream.get_final_message()
    whole = create(k3, user("Both"), **fields)
    assert (kinds[0], kinds[-2:]) == ("message_start", ["message_delta", "message_stop"])
    assert kinds.count("content_block_start") == kinds.count("content_block_stop") == 3
    thought, words, call = whole.content
    assert (thought.thinking, words.text, call.name, call.input) == (
        "Hm 世.",
        "So.",
        "f",
        {"k": "v"},
    )
    assert thought.signature and without_ids(streamed) == without_ids(whole)
    count = k3.anthropic.messages.count_tokens(
        model=k3.name, messages=user("Both"), tools=[TOOL], **THINKING
    )
    for each in streamed, whole:
        assert (each.stop_reason, each.usage.output_tokens) == ("tool_use", len(ids))
        assert each.usage.input_tokens + each.usage.cache_read_input_tokens == count.input_tokens


def test_a_conversation_has_the_prompt_of_the_same_in_openais_words(k3):
    use = {"type": "tool_use", "id": "a", "name": "f", "input": {"k": "v"}}
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "any"}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text("No.")], "is_error": True}
    messages = [*user("Go"), {"role": "assistant", "content": [thought, text("So."), use]}]
    system = [text("One."), text("Two.", cache_control={"type": "ephemeral"})]
    create(
        k3, [*messages, *user([text("Well?"), result])], 1, system=system, tools=[TOOL], **THINKING
    )
    ours = k3.last_prompt()
    call = {"id": "a", "function": {"name": "f", "arguments": '{"k": "v"}'}}
    chat = [{"role": "system", "content": "One.\n\nTwo."}, *user("Go")]
    chat += [{"role": "assistant", "content": "So.", "reasoning": "Hm.", "tool_calls": [call]}]
    chat += [{"role": "tool", "tool_call_id": "a", "content": "Error: No."}, *user("Well?")]
    function = {"name": "f", "description": "A tool.", "parameters": SCHEMA}
    k3.ask(CHAT, messages=chat, tools=[{"function": function}], max_tokens=2)
    assert k3.last_prompt() == ours


def test_it_thinks_only_if_asked_and_within_the_budget(k3, script):
    script(k3, "A long thought that goes on.")
    assert [block.type for block in create(k3, user("Think"), 5).content] == ["text"]
    budget = {"type": "enabled", "budget_tokens": 3}
    reply = create(k3, user("Think"), 40, thinking=budget, output_config={"effort": "low"})
    assert [block.type for block in reply.content] == ["thinking", "text"]
    assert len(reply.content[0].thinking) < 10 and "thinking_effort=low" in k3.last_prompt()


def test_each_way_to_end_has_its_reason(granite, script):
    script(granite, "One, two, three.")
    replies = [
        create(granite, user("Count"), **fields)
        for fields in ({}, {"max_tokens": 2}, {"stop_sequences": ["four", ", t"]})
    ]
    assert [(each.stop_reason, each.stop_sequence) for each in replies] == [
        *(("end_turn", None), ("max_tokens", None), ("stop_sequence", ", t"))
    ]
    assert replies[2].content[0].text == "One"


@pytest.mark.parametrize("name", ["k3", "granite"])
def test_a_prefill_is_continued(name, request, script):
    server = request.getfixturevalue(name)
    script(server, " Nile.")
    begun = [*user("A river?"), {"role": "assistant", "content": "It is the"}]
    assert create(server, begun, **THINKING).content[0].text == " Nile."
    assert server.last_prompt().endswith("It is the")


def test_a_named_tool_and_a_format_are_enforced(granite):
    strict = TOOL | {"strict": True, "input_schema": SCHEMA | {"additionalProperties": False}}
    (call,) = create(
        granite, user("Go"), tools=[strict], tool_choice={"type": "tool", "name": "f"}
    ).content
    assert (call.name, call.input) == ("f", {"k": "v"})
    form = {"format": {"type": "json_schema", "schema": strict["input_schema"]}}
    assert json.loads(create(granite, user("Go"), output_config=form).content[0].text) == {"k": "v"}


def agent_turn(server, messages, nonce, tools):
    """As Claude Code sends it: a line that differs each time, and system messages among others."""
    system = [text(f"x-anthropic-billing-header: cch={nonce};"), text("Work with care. " * 30)]
    body = {"system": system, "messages": messages, "tools": tools, "max_tokens": 120}
    return server.ask(f"{MESSAGES}?beta=true", **body, **THINKING)


def test_an_agents_later_turn_reuses_all_of_the_turn_before(k3, script):
    script(k3, CALLS)
    messages = [*user("Read it."), {"role": "system", "content": [text("It is Monday.")]}]
    first = agent_turn(k3, messages, "1a", [TOOL])
    found = [{"type": "tool_reference", "tool_name": "late"}, IMAGE]
    result = {"type": "tool_result", "tool_use_id": first["content"][-1]["id"], "content": found}
    messages += [{"role": "assistant", "content": first["content"]}, *user([result])]
    late = {"name": "late", "input_schema": {}, "description": "Found.", "defer_loading": True}
    second = agent_turn(k3, messages, "2b", [late, TOOL])
    before = sum(first["usage"][name] for name in ("input_tokens", "cache_read_input_tokens"))
    assert second["usage"]["cache_read_input_tokens"] >= before - 1
    assert re.search(r"(?s)Monday.*Found\..*'?image'? was left out", k3.last_prompt())


@pytest.mark.slow
def test_a_late_system_message_leaves_the_beginning_alone_where_a_template_has_only_one(
    tmp_path, server_home
):
    with serving(make_family(tmp_path, "gpt_oss"), server_home) as server:
        create(server, [*user("Hi"), {"role": "system", "content": "Late."}], 1, system="First.")
        assert re.search("First.*Hi.*Late", server.last_prompt())


def test_a_waiting_stream_gets_pings_and_is_parked_when_its_client_leaves(granite):
    body = {"messages": user("Wait for me"), "max_tokens": 3, "stream": True}
    with granite.held(), granite.http.stream("POST", MESSAGES, json=body) as reply:
        lines = (line for line in reply.iter_lines() if line.startswith("event"))
        assert [next(lines), next(lines)] == ["event: message_start", "event: ping"]
        reply.close()
        wait_until(lambda: granite.health()["parked"])
    assert events_of(granite.http.post(MESSAGES, json=body).text)[-1] == {"type": "message_stop"}
    assert not granite.health()["parked"]


@pytest.mark.parametrize(
    ("fields", "status", "kind", "words"),
    [
        ({"model": "claude-haiku"}, 404, "not_found_error", "not served here"),
        ({"messages": []}, 400, "invalid_request_error", "messages"),
        ({"messages": user([IMAGE])}, 400, "invalid_request_error", r"messages\[0\].content\[0\]"),
        ({"tools": [{"type": "web_search_1"}]}, 400, "invalid_request_error", r"tools\[0\].type"),
        ({"tool_choice": {"type": "any"}}, 400, "invalid_request_error", "declare a tool"),
        (
            {"messages": user("?" * 140_000)},
            400,
            "invalid_request_error",
            r"^prompt is too long: \d+ tokens > \d+ maximum.*maximum context length is \d+ tokens",
        ),
    ],
)
def test_an_error_has_anthropics_shape(granite, fields, status, kind, words):
    reply = granite.post(MESSAGES, **{"messages": user("Hi"), "max_tokens": 1} | fields)
    body = reply.json()
    assert (reply.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert re.search(words, body["error"]["message"])


def test_a_prompt_beyond_the_context_is_still_counted(granite):
    def count(length):
        return granite.ask(f"{MESSAGES}/count_tokens", messages=user("?" * length))["input_tokens"]

    assert count(140_000) == count(0) + 140_000 > granite.engine.network.context
    assert granite.engine.network.context < count(LONGEST_TOKENIZED + 1) < LONGEST_TOKENIZED


@pytest.mark.parametrize(
    "after",
    [
        user([RESULT | {"content": [text("Shot."), IMAGE]}]),
        user([RESULT, IMAGE]),
        user([IMAGE, RESULT]),
        [*user([RESULT]), *user([IMAGE])],
    ],
    ids=["inside", "after", "before", "in the next message"],
)
def test_an_image_beside_a_result_is_left_out_and_not_refused(granite, after):
    granite.ask(MESSAGES, messages=[*LOOKING, *after], max_tokens=1)
    assert re.search(r"(?s)Shot\..*image was left out", granite.last_prompt())


def test_an_image_beside_a_result_costs_no_branch_of_the_saved_state(granite):
    def branches(*blocks):
        body = MessagesBody.read({"system": "Be brief.", "messages": [*LOOKING, *user([*blocks])]})
        return granite.model.prepare(*body.specs()).branches

    assert branches(RESULT, IMAGE) == branches(RESULT, text("Go on.")) != []


@pytest.mark.slow
def test_the_key_comes_in_either_header_also_for_the_list_of_models(tiny_granite, server_home):
    with serving(tiny_granite, server_home, api_key="secret") as server:
        with pytest.raises(anthropic.AuthenticationError, match="x-api-key"):
            create(server, user("Hi"), 1)
        client = server.anthropic.with_options(api_key="secret")
        assert client.models.list().data[0].display_name == server.name
        body, bearer = {"messages": user("Hi"), "max_tokens": 1}, {"Authorization": "Bearer secret"}
        assert server.http.post(MESSAGES, json=body, headers=bearer).status_code == 200
        assert server.http.get("/metrics").status_code == 401
