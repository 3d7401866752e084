"""Tool calls and enforced JSON, for both families."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import Response

from deltafin.client.decoding.token_picker import TokenPicker
from deltafin.client.engine.description import _stop_ids
from deltafin.client.requests.guides import Vocabulary
from deltafin.client.server.openai.chat_input import ChatBody
from deltafin.client.server.openai.chat_output import ChatOutput
from deltafin.client.server.openai.responses_input import ResponsesBody
from deltafin.client.server.openai.responses_output import ResponsesOutput
from deltafin.client.server.output import TokenUsage
from deltafin.client.text.chat import ChatRequest
from deltafin.client.text.formats.k3 import K3Chat
from deltafin.client.text.tokenizers.base import load_tokenizer
from support.serving import CHAT, events_of, joined, user
from support.tool_schemas import tool

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Köln"]}, "days": {"enum": [1, 2]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
VALID = [{"city": city, "days": days} for city in ("Oslo", "Köln") for days in (1, 2)]
FORMAT = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
CALL = '⟨call tool="f" index="1"⟩⟨argument key="k" type="string"⟩v⟨/argument⟩⟨/call⟩'
TWO_CALLS = {
    "k3": f"⟨/think⟩⟨response⟩So.⟨/response⟩⟨tools⟩{CALL * 2}⟨/tools⟩⟨/message⟩",
    "granite": "So.§" + json.dumps([{"name": "f", "arguments": {"k": "v"}}] * 2),
}
UNTHINKING = {"reasoning_effort": "none", "max_tokens": 200}


def test_calls_come_streamed_or_not_and_their_results_go_back(server, family, script):
    script(server, TWO_CALLS[family])
    create, messages = server.sdk.chat.completions, user("Call")
    chunks = server.events(CHAT, messages=messages, tools=[tool()])
    deltas = [ChatCompletionChunk.model_validate(chunk).choices[0] for chunk in chunks]
    (choice,) = create.create(model="", messages=messages, tools=[tool()]).choices
    streamed = [call for each in deltas for call in each.delta.tool_calls or ()]
    assert [call.index for call in streamed] == [0, 1]
    assert joined(chunks) == choice.message.content == "So."
    assert deltas[-1].finish_reason == choice.finish_reason == "tool_calls"
    for calls in (streamed, choice.message.tool_calls):
        assert [call.function.to_dict() for call in calls] == [
            {"name": "f", "arguments": '{"k": "v"}'}
        ] * 2
        assert calls[0].id != calls[1].id
    messages.append(choice.message)
    messages += [{"role": "tool", "tool_call_id": c.id, "content": "Sunny"} for c in calls]
    create.create(model="", messages=messages, tools=[tool()], max_tokens=1)
    prompt = next(reversed(server.tracker._kept)).answers[0].prompt_ids
    assert server.model.vocabulary.text_of(prompt).count("Sunny") == 2
    one = server.ask(CHAT, messages=user("Call"), tools=[tool()], parallel_tool_calls=False)
    assert len(one["choices"][0]["message"]["tool_calls"]) == 1


def test_a_random_model_keeps_to_a_schema(server):
    body = {"messages": user("Trip"), "response_format": FORMAT, "temperature": 2, "seed": 1}
    choices = server.ask(CHAT, n=3, **body, **UNTHINKING)["choices"]
    assert all(json.loads(each["message"]["content"]) in VALID for each in choices)
    assert {each["finish_reason"] for each in choices} == {"stop"}


def test_a_random_model_calls_the_tool_that_is_named(server):
    tools = [tool("other"), tool('a"&b', parameters=SCHEMA, strict=True)]
    body = {"messages": user("Trip"), "tools": tools, "tool_choice": tool('a"&b')}
    (choice,) = server.ask(CHAT, **body, **UNTHINKING)["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    assert call["function"]["name"] == 'a"&b'
    assert json.loads(call["function"]["arguments"]) in VALID


def test_thinking_is_free_and_the_answer_after_it_is_not(k3, script):
    script(k3, "Not {JSON.⟨/think⟩⟨response⟩Sure! Here it is")
    body = {"messages": user("Trip"), "response_format": FORMAT, "max_tokens": 200}
    message = k3.ask(CHAT, **body)["choices"][0]["message"]
    assert message["reasoning_content"] == "Not {JSON."
    assert json.loads(message["content"]) in VALID


STRICT = {"tools": [tool(parameters=SCHEMA, strict=True), tool("loose")]}
GOOD, BAD = '{"city": "Oslo", "days": 1}', '{"city": "Rome", "days": 1}'


def granite_call(arguments, name="f"):
    return f'[{{"name": "{name}", "arguments": {arguments}}}]'


def k3_call(arguments, text=""):
    call = f'⟨call tool="f" index="1"⟩⟨json type="object"⟩{arguments}⟨/json⟩⟨/call⟩'
    return f"{text}⟨/response⟩⟨tools⟩{call}⟨/tools⟩⟨/message⟩"


@pytest.mark.parametrize(
    ("family", "body", "reply", "is_allowed"),
    [
        ("granite", STRICT, "Just a <tag>.", True),
        ("granite", STRICT, "So §" + granite_call(GOOD), True),
        ("granite", STRICT, "So <tool_call>" + granite_call(GOOD), True),
        ("granite", STRICT, "§" + granite_call('{"any": [1]}', "loose"), True),
        ("granite", STRICT, "So §" + granite_call(BAD), False),
        ("granite", STRICT, "So <tool_call>" + granite_call(BAD), False),
        ("granite", STRICT | {"tool_choice": "required"}, "No.", False),
        ("granite", STRICT | {"response_format": FORMAT}, "§" + granite_call(GOOD), True),
        ("granite", {"response_format": {"type": "json_object"}}, '{"a":[1, null]}', True),
        ("granite", {"response_format": {"type": "json_object"}}, "[1]", False),
        ("granite", {"response_format": {"type": "json_object"}}, '{"a": 1', False),
        ("k3", STRICT, "No.⟨/response⟩⟨/message⟩", True),
        ("k3", STRICT, k3_call(GOOD, "So."), True),
        ("k3", STRICT, k3_call(BAD), False),
        ("k3", STRICT, f"⟨/response⟩⟨tools⟩{CALL}⟨/tools⟩⟨/message⟩", False),
        ("k3", STRICT, f"⟨/response⟩⟨tools⟩{CALL.replace('f', 'loose')}⟨/tools⟩⟨/message⟩", True),
        ("k3", STRICT | {"tool_choice": "required"}, "No.⟨/response⟩⟨/message⟩", False),
        ("k3", STRICT | {"response_format": FORMAT}, k3_call(GOOD), True),
        ("k3", STRICT | {"response_format": FORMAT}, f"{GOOD}⟨/response⟩⟨/message⟩", True),
    ],
)
def test_a_grammar_allows_just_what_was_asked_for(server, body, reply, is_allowed, ids_of):
    (spec,) = ChatBody(messages=user("Hi"), reasoning_effort="none", **body).specs()
    request = server.model.prepare(spec)
    matcher, ids = request.guides[0]()._matcher, ids_of(server, reply)
    is_whole = matcher.try_consume_tokens(ids[:-1]) == len(ids) - 1 and matcher.is_accepting()
    assert is_whole == is_allowed


@pytest.mark.parametrize(
    "reply",
    [
        f"Hm, 世.⟨/think⟩⟨response⟩Yes 🙂⟨/response⟩⟨tools⟩{CALL}⟨/tools⟩⟨/message⟩",
        f"a⟨response⟩b⟩⟨odd⟩⟨think⟩c⟨tools⟩Sorry.{CALL.replace('⟨/argument⟩', '')}⟨call tool=",
    ],
)
def test_a_reply_cut_at_any_token_is_the_same_in_every_form(reply, k3, ids_of):
    served, ids, usage = k3.served, ids_of(k3, reply), TokenUsage(1, 0, 1, 0)
    chat, responses = ChatBody(messages=user("Hi"), stream=True), ResponsesBody(input="Hi")
    request = k3.model.prepare(*chat.specs())
    for end in range(1, len(ids) + 1):
        options = replace(request.options, max_new=end)
        picker = TokenPicker(
            replace(request, options=options), k3.engine.tokenizer, k3.engine.stop_ids
        )
        outputs = [
            ChatOutput(chat, chat.specs(), served),
            ResponsesOutput(responses, responses.specs(), served),
        ]
        answer, streams = picker.answer, ["".join(output.begin()) for output in outputs]
        for token in ids[:end]:
            picker._add(token)
            streams = [s + "".join(o.grow([answer])) for s, o in zip(streams, outputs, strict=True)]
        chunks = events_of(streams[0])
        assert joined(chunks, "reasoning_content") == answer.reasoning
        assert joined(chunks) == answer.text
        calls = [call for c in chunks for call in c["choices"][0]["delta"].get("tool_calls", ())]
        assert [call["function"] for call in calls] == list(map(vars, answer.tool_calls))
        last = events_of("".join(outputs[1].end([answer], usage)))[-1]
        response = Response.model_validate(last["response"])
        assert response.output_text == answer.text
        assert sum(item.type == "function_call" for item in response.output) == len(calls)
        assert response.status == ("completed" if end == len(ids) else "incomplete")


@pytest.mark.shared
@pytest.mark.slow
def test_a_grammar_fits_k3s_real_vocabulary(shared, ids_of):
    folder = shared / "k3"
    tokenizer = load_tokenizer(folder)
    engine = SimpleNamespace(
        tokenizer=tokenizer,
        store=SimpleNamespace(folder=folder),
        stop_ids=_stop_ids(folder, {}),
        chat=K3Chat(folder, tokenizer),
    )
    (spec,) = ChatBody(messages=user("Hi"), response_format=FORMAT, **STRICT).specs()
    vocabulary = Vocabulary(tokenizer, engine.stop_ids)
    make = vocabulary.guide(engine.chat, spec.json_format, spec.calls, thinks=True)
    guide, parser, rng = (
        make(),
        engine.chat.parser_maker(ChatRequest([]))(),
        np.random.default_rng(0),
    )
    thought = ids_of(SimpleNamespace(engine=engine), "世界 🙂⟨/think⟩")[:-1]
    deltas = []
    for place in range(200):
        logits = rng.random(tokenizer.control_ids.stop, np.float32)
        logits[tokenizer.control_ids.start :] = -1  # So that it answers, and calls nothing.
        logits[thought[place : place + 1]] = 2
        if (token := int(guide.steer(logits).argmax())) in engine.stop_ids:
            break
        guide.push(token)
        deltas.append(parser.push(token))
    assert token in engine.stop_ids
    assert "".join(delta.reasoning for delta in deltas) == "世界 🙂"
    assert json.loads("".join(delta.text for delta in deltas)) in VALID
