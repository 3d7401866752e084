"""Arguments get the types of the tool's whole schema, and names become those of offered tools."""

import json

import pytest

from deltafin.client.text.calls.offered import OfferedTools
from deltafin.client.text.chat import ChatRequest, ToolCall

DEFINED = {"Id": {"type": "string"}, "a/b": {"type": "integer"}, "Loop": {"$ref": "#/$defs/Loop"}}
NUMBER, TEXT = {"type": "integer"}, {"type": "string"}


def offering(schema, *names):
    parameters = {"$defs": DEFINED, "allOf": [{"properties": {"x": schema}}]}
    tools = [{"name": name, "parameters": parameters} for name in ("f", *names)]
    return OfferedTools(ChatRequest([], tools))


@pytest.mark.parametrize(
    ("schema", "written", "meant"),
    [
        (NUMBER, "7", 7),
        (NUMBER, 7.0, 7),
        (NUMBER, "seven", "seven"),
        (NUMBER, "true", "true"),
        (TEXT, 7, "7"),
        (TEXT, 1.10, 1.10),
        (TEXT, None, None),
        (TEXT, {"a": 1}, '{"a": 1}'),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "integer"]}, "7", "7"),
        ({"$ref": "#/$defs/a~1b"}, "7", 7),
        ({"$ref": "#/$defs/Loop"}, "7", "7"),
        ({"$ref": "https://a.example/schema"}, "7", "7"),
        ({"anyOf": [NUMBER, {"type": "null"}]}, "null", None),
        ({"anyOf": [{}, {"type": "null"}]}, "None", "None"),
        ({"patternProperties": {"^n_": NUMBER}}, {"zip": "12"}, {"zip": "12"}),
        ({"enum": [1, 2]}, "2", 2),
        ({"const": "2"}, 2, "2"),
        ({"items": {"properties": {"n": NUMBER}}}, "[{'n': '7'}]", [{"n": 7}]),
        ({"prefixItems": [TEXT], "items": NUMBER}, [1, "2"], ["1", 2]),
        ({"additionalProperties": NUMBER}, {"a": "1"}, {"a": 1}),
        ({"type": {}, "properties": 1, "anyOf": "?", "enum": 2}, "7", "7"),
    ],
)
def test_a_value_changes_only_to_a_type_that_is_asked_for(schema, written, meant):
    call = offering(schema).fitted(ToolCall("f", json.dumps({"x": written})))
    assert call.arguments == json.dumps({"x": meant})


@pytest.mark.parametrize(
    ("schema", "text", "meant"),
    [
        ({"$ref": "#/$defs/Id"}, "007", "007"),
        ({"$ref": "#/$defs/Id"}, "1.10", "1.10"),
        ({"allOf": [TEXT]}, '{"a":1}', '{"a":1}'),
        ({"oneOf": [TEXT, {"type": "null"}]}, "None", None),
        ({"const": "true"}, "true", "true"),
        (TEXT, '"quoted"', '"quoted"'),
        ({}, "[1]", [1]),
    ],
)
def test_a_value_without_quotes_is_read_by_the_whole_schema(schema, text, meant):
    assert offering(schema).schema("f").at("x").read(text) == meant


def test_arguments_of_the_right_types_keep_their_spelling():
    call = ToolCall("f", '{"x":1.10}')
    assert offering({"type": "number"}).fitted(call) == call


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("functions.f", "f"),
        ("F", "f"),
        ("f:0", "f"),
        ("g", "g"),
        ("READ", "READ"),
        ("Read", "Read"),
    ],
)
def test_a_name_becomes_that_of_the_one_tool_that_it_can_mean(written, meant):
    assert offering({}, "Read", "read").fitted(ToolCall(written, "{}")).name == meant


def test_a_faulty_call_must_have_what_any_part_of_the_schema_requires():
    parameters = {"allOf": [{"required": ["a"]}], "anyOf": [{"required": ["b"]}, {}]}
    tools = OfferedTools(ChatRequest([], [{"name": "f", "parameters": parameters}]))
    assert [tools.is_meant(ToolCall("f", text)) for text in ("{}", '{"a": 1}')] == [False, True]
