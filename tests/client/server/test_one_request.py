"""A request means the same in the library, in a batch and over HTTP."""

import json

import pytest

from deltafin.client import DeltafinError
from deltafin.client.batch.input import read_lines
from deltafin.client.batch.results import Results
from deltafin.client.batch.run import Batch
from support.serving import CHAT, RESPONSES, TEXT, user
from support.tool_schemas import FORMAT, SCHEMA, VALID, tool

TOOLS = [tool("other"), tool("go", parameters=SCHEMA, strict=True)]


@pytest.fixture
def model(family, plain):
    return plain(f"tiny_{family}")


@pytest.fixture
def batch(model, tmp_path):
    def result_of(**line):
        lines, warnings = read_lines(json.dumps(line).encode(), "in")
        with Results(tmp_path / "out", "m") as results:
            Batch(model, results, {}).run(lines, parallel=1)
        assert not warnings
        return json.loads((tmp_path / "out").read_text().splitlines()[-1])

    return result_of


@pytest.fixture
def everywhere(server, model, batch):
    """The library's reply, once a batch and the server have given the same one."""

    def ask(count, **fields):
        reply = model.chat(user("Trip"), max_new=count, effort="off", **fields).finish()
        body = {"messages": user("Trip"), "max_tokens": count, "reasoning_effort": "none", **fields}
        line, message = batch(**body), server.ask(CHAT, **body)["choices"][0]["message"]
        served = next(reversed(server.tracker._kept)).answers[0]
        assert line["prompt_ids"] == served.prompt_ids == reply.prompt_ids
        assert line["output_ids"] == served.output_ids == reply.output_ids
        calls = [call["function"] for call in message.get("tool_calls", ())]
        assert line.get("tool_calls", []) == calls == list(map(vars, reply.tool_calls))
        return reply

    return ask


def test_a_schema_is_enforced(everywhere):
    reply = everywhere(200, response_format=FORMAT, temperature=2, seed=1)
    assert (json.loads(reply.text) in VALID, reply.finish_reason) == (True, "stop")


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": TOOLS, "tool_choice": tool("go")},
        {"tools": TOOLS[1:], "tool_choice": "required", "parallel_tool_calls": False},
    ],
)
def test_a_call_is_enforced(everywhere, fields):
    (call,) = everywhere(200, **fields).tool_calls
    assert (call.name, json.loads(call.arguments) in VALID) == ("go", True)


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_biases_and_penalties_change_the_tokens(everywhere, model, penalty):
    assert everywhere(4, logit_bias={"70": 100}).output_ids == [70] * 4
    bias = {"70": 100, "71": 100}
    plain, repelled = (everywhere(12, logit_bias=bias, **{penalty: x}) for x in (-2, 2))
    assert plain.output_ids != repelled.output_ids


def test_a_raw_prompt_takes_biases_too(server, model, batch):
    reply = model.complete("Once", max_new=3, logit_bias={70: 100}).finish()
    body = {"prompt": "Once", "max_tokens": 3, "logit_bias": {"70": 100}}
    assert batch(**body)["output_ids"] == reply.output_ids == [70] * 3
    assert server.ask(TEXT, **body)["choices"][0]["text"] == reply.text


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "logit_bias.1"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": tool("absent")}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function"}}, "tool_choice.function"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    ],
)
def test_a_bad_field_gets_the_same_sentence(server, model, batch, fields, param):
    error = server.post(CHAT, messages=user("Hi"), **fields).json()["error"]
    with pytest.raises(DeltafinError) as raised:
        model.chat(user("Hi"), **fields)
    assert batch(messages=user("Hi"), **fields)["error"] == error["message"] == str(raised.value)
    assert error["param"] == param


def test_tools_that_no_grammar_needs_reach_the_prompt_as_they_are(model):
    reply = model.chat(user("Hi"), tools=[{"name": "bare", "odd": 1}], max_new=1)
    assert '"odd"' in model.vocabulary.text_of(reply.prompt_ids)
    bare = [TOOLS[1]["function"]]
    reply = model.chat(user("Hi"), tools=bare, tool_choice="required", effort="off", max_new=80)
    assert reply.finish().tool_calls[0].name == "go"


@pytest.mark.parametrize("is_strict", [False, True])
def test_a_free_model_sees_strict_as_given_and_only_then_gets_a_grammar(plain, is_strict):
    model = plain("tiny_k3")
    reserved = next(n for n in range(600) if "reserved" in model.vocabulary.text_of([n]))
    tools, bias = [tool("go", strict=is_strict)], {reserved: 100}
    reply = model.chat(user("Hi"), tools=tools, logit_bias=bias, max_new=1).finish()
    assert f'"strict":{json.dumps(is_strict)}' in model.vocabulary.text_of(reply.prompt_ids)
    assert (reply.output_ids == [reserved]) != is_strict


def test_a_tool_that_a_system_message_declares_can_be_required(plain):
    messages = [{"role": "system", "tools": [tool("late")]}, *user("Hi")]
    model = plain("tiny_k3")
    reply = model.chat(messages, tool_choice=tool("late"), effort="off", max_new=40).finish()
    assert 'call tool="late"' in model.vocabulary.text_of(reply.output_ids)


def test_a_past_call_may_have_a_longer_name_than_a_tool(server, model):
    space, name = "s" * 150, "n" * 150
    call = {"id": "1", "function": {"name": f"{space}__{name}", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "1", "content": "Done"}
    messages = [*user("Hi"), {"role": "assistant", "tool_calls": [call]}, result]
    reply = model.chat(messages, max_new=1)
    assert f"{space}__{name}" in model.vocabulary.text_of(reply.prompt_ids)
    items = [
        {"type": "function_call", "call_id": "1", "namespace": space, "name": name},
        {"type": "function_call_output", "call_id": "1", "output": "Done"},
    ]
    usage = server.ask(RESPONSES, input=[*user("Hi"), *items], max_output_tokens=1)["usage"]
    assert usage["input_tokens"] == len(reply.finish().prompt_ids)
