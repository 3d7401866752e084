"""The official SDKs against the real Granite, and Schemathesis against the server's own schema."""

import json
import subprocess

import pytest
from pydantic import BaseModel

from support.running import command
from support.serving import serving, user

pytestmark = pytest.mark.slow

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather in a city", "parameters": CITY}


@pytest.mark.granite
def test_the_sdk_makes_a_tool_round_trip_with_the_real_granite(granite_files, home):
    class Capital(BaseModel):
        city: str

    with serving(granite_files, home, memory="3GB") as server:
        chat, messages = server.sdk.chat.completions, user("What is the weather in Oslo?")
        common = {"model": "granite", "max_tokens": 48}
        tools = [{"type": "function", "function": WEATHER}]
        (choice,) = chat.create(messages=messages, tools=tools, **common).choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
        assert json.loads(call.function.arguments) == {"city": "Oslo"}

        result = {"role": "tool", "tool_call_id": call.id, "content": "17 degrees and sunny"}
        messages += [choice.message, result]
        usage = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = chat.create(messages=messages, tools=tools, **usage, **common)
        assert "17" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert last.usage.prompt_tokens_details.cached_tokens > last.usage.prompt_tokens / 2

        parsed = chat.parse(messages=user("France's capital?"), response_format=Capital, **common)
        assert parsed.choices[0].message.parsed == Capital(city="Paris")


@pytest.mark.granite
def test_anthropics_sdk_streams_a_tool_round_trip_with_the_real_granite(granite_files, home):
    tool = {"name": "get_weather", "description": WEATHER["description"], "input_schema": CITY}
    messages, common = user("What is the weather in Oslo?"), {"max_tokens": 48, "tools": [tool]}
    with serving(granite_files, home, memory="3GB") as server:
        with server.anthropic.messages.stream(model="granite", messages=messages, **common) as s:
            first = s.get_final_message()
        call = first.content[-1]
        assert (first.stop_reason, call.name) == ("tool_use", "get_weather")
        assert call.input == {"city": "Oslo"}
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "17 degrees and sunny"}
        messages += [{"role": "assistant", "content": first.content}, *user([result])]
        with server.anthropic.messages.stream(model="granite", messages=messages, **common) as s:
            assert "17" in "".join(s.text_stream)
            usage = s.get_final_message().usage
        assert usage.cache_read_input_tokens > usage.input_tokens


@pytest.mark.parametrize("examples", [40, pytest.param(200, marks=pytest.mark.stress)])
def test_schemathesis_finds_no_server_error(examples, tiny_granite, server_home, tmp_path):
    (tmp_path / "hooks.py").write_text(HOOKS)
    (tmp_path / "schemathesis.toml").write_text('hooks = "hooks"\n')
    with serving(tiny_granite, server_home, server_max_tokens=2) as server:
        line = command("schemathesis", "run", f"{server.url}/openapi.json", "--seed", 1)
        line += [
            "--checks",
            "not_a_server_error",
            "--phases",
            "fuzzing",
            f"--max-examples={examples}",
        ]
        line += ["--suppress-health-check", "all", "--generation-database", "none"]
        result = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        # A failure after the headers has no status of its own.
        assert not [text for text in server.notes.warned if "Traceback" in text]
        print(result.stdout[-300:])
        assert len(server.tracker._kept) >= 10


# Nearly every request would end at its first fault, so every other keeps just two wild fields.
HOOKS = """
import itertools
import random

import schemathesis

SOUND = {"messages": [{"role": "user", "content": "Hi"}], "prompt": "Hi", "input": "Hi"}
FIELDS = {"/v1/completions": "prompt", "/tokenize": "prompt", "/v1/responses": "input"}
turns, rng = itertools.count(), random.Random(1)

@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict):
        case.body.pop("model", None)
        if next(turns) % 2:
            wild = rng.sample(sorted(case.body.items()), min(2, len(case.body)))
            field = FIELDS.get(case.path, "messages")
            case.body = {field: SOUND[field], **dict(wild)}
"""
