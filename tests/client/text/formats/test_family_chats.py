"""The prompts and replies of Qwen3, gpt-oss, Kimi Linear, Mixtral and OLMoE."""

import json
import random
import re

import pytest

from deltafin.client.text.calls import reader
from deltafin.client.text.chat import ChatRequest, ToolCall
from deltafin.client.text.formats.harmony import HarmonyChat
from deltafin.client.text.formats.kimi_linear import KimiLinearChat
from deltafin.client.text.formats.qwen3 import Qwen3Chat
from deltafin.client.text.template_chat import OneSystemChat, TemplateChat
from deltafin.client.text.tokenizers.base import load_tokenizer
from deltafin.tiers.errors import InputError
from support.chat_files import QWEN3_HYBRID, QWEN3_INSTRUCT, QWEN3_THINKING, write_chat_files

FORMATS = {
    "qwen3_moe": Qwen3Chat,
    "gpt_oss": HarmonyChat,
    "kimi_linear": KimiLinearChat,
    "mixtral": OneSystemChat,
    "olmoe": TemplateChat,
}
HI = [{"role": "user", "content": "Hi"}]
PROPERTIES = {"s": {"type": "string"}, "n": {"type": "integer"}, "o": {"type": ["string", "null"]}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": PROPERTIES}}}]
TWO_CALLS = [
    *HI,
    {
        "role": "assistant",
        "content": "Wait.",
        "reasoning": "Ask both.",
        "tool_calls": [{"id": n, "function": {"name": n, "arguments": "{}"}} for n in "fg"],
    },
    {"role": "tool", "tool_call_id": "g", "content": "of g"},
    {"role": "tool", "tool_call_id": "f", "content": "of f"},
]


class Talk:
    def __init__(self, folder, family, template=None):
        write_chat_files(folder, family)
        if template:
            (folder / "chat_template.jinja").write_text(template)
        self.tokenizer = load_tokenizer(folder)
        self.chat = FORMATS[family](folder, self.tokenizer)

    def spelled(self, ids):
        return "".join(map(self.tokenizer.stream().push, ids))

    def prompt(self, messages=HI, **options):
        return self.spelled(self.chat.encode(ChatRequest(messages, **options)))

    def parser(self, said="", **options):
        parser = self.chat.parser_maker(ChatRequest(HI, **options))()
        for token in self.tokenizer.encode_markup(said):
            parser.push(token)
        return parser


@pytest.fixture
def talk(tmp_path):
    return lambda family, template=None: Talk(tmp_path, family, template)


def call(**arguments):
    return ToolCall("f", json.dumps(arguments, ensure_ascii=False))


def qwen(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def coder(**values):
    given = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return qwen(f"<function=f>\n{given}</function>")


def kimi(*bodies):
    calls = (
        f"<|tool_call_begin|>functions.f:{n}<|tool_call_argument_begin|>{body}<|tool_call_end|>"
        for n, body in enumerate(bodies)
    )
    return f"<|tool_calls_section_begin|>{''.join(calls)}<|tool_calls_section_end|>"


JSON = qwen('{"name": "f", "arguments": {"s": "</tool_call>"}}')
THOUGHT = "<|channel|>analysis<|message|>Hm 世.<|end|><|start|>assistant"
TO_F = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>"
REPLIES = [
    ("qwen3_moe", "<think>\nA\n\nb 世\n</think>\n\nSo.\n\nYes\n", "A\n\nb 世", "So.\n\nYes\n", []),
    ("qwen3_moe", "<think>\nCut", "Cut", "", []),
    ("qwen3_moe", "No <think> here", "", "No <think> here", []),
    ("qwen3_moe", f"<think>{JSON}</think>No.", JSON, "No.", []),
    ("qwen3_moe", f"So.\n{JSON}\n{JSON}\n", "", "So.", [call(s="</tool_call>")] * 2),
    ("qwen3_moe", f"{qwen('{')} {JSON} End", "", f"{qwen('{')} End", [call(s="</tool_call>")]),
    ("qwen3_moe", JSON[:30], "", JSON[:30], []),
    ("qwen3_moe", coder(s=7, n=7, o=None, b=True), "", "", [call(s="7", n=7, o=None, b=True)]),
    (
        "qwen3_moe",
        coder(s="\n</parameter> a\n", o=1),
        "",
        "",
        [call(s="\n</parameter> a\n", o="1")],
    ),
    ("qwen3_moe", f"{coder(n=[1])}\n{coder()}", "", "", [call(n=[1]), call()]),
    ("qwen3_moe", f"So.\n{coder(n=1)[12:]}\n{coder(n=2)}", "", "So.", [call(n=1), call(n=2)]),
    ("kimi_linear", "So." + kimi('{"n": 1}', ""), "", "So.", [call(n=1), call()]),
    ("kimi_linear", kimi("[1]"), "", kimi("[1]"), []),
    ("gpt_oss", f"{THOUGHT}<|channel|>final<|message|>Yes", "Hm 世.", "Yes", []),
    ("gpt_oss", f'{THOUGHT}{THOUGHT}{TO_F}{{"n":1}}', "Hm 世.\n\nHm 世.", "", [call(n=1)]),
    ("gpt_oss", " to=functions.f<|channel|>commentary json<|message|>{}", "", "", [call()]),
    ("gpt_oss", f"<|channel|>commentary<|message|>So.<|end|>{TO_F}{{}}", "", "So.", [call()]),
    ("gpt_oss", f'{TO_F}{{"n', "", 'functions.f({"n)', []),
    ("gpt_oss", "<|channel|>analysis to=python<|message|>{}", "", "python({})", []),
    ("gpt_oss", THOUGHT[:-3], "Hm 世.", "", []),
    ("gpt_oss", "<|channel|>final Use functions.f {}", "", "Use functions.f {}", []),
    ("gpt_oss", "<|channel|>analysis Or to=functions.f so {}", "", "Or  so {}", []),
    ("gpt_oss", f'{TO_F}{{"s": "a\nb"}}', "", "", [call(s="a\nb")]),
    ("qwen3_moe", qwen('{"name": "f", "arguments": {}}}'), "", "", [call()]),
    ("qwen3_moe", coder(s="\n<parameter=n>\n", n=1), "", "", [call(s="\n<parameter=n>\n", n=1)]),
    (
        "qwen3_moe",
        coder(s="</function>\n<function=b>"),
        "",
        "",
        [call(s="</function>\n<function=b>")],
    ),
    ("gpt_oss", "Bare words", "", "Bare words", []),
    ("gpt_oss", "<|channel|>final Lost words", "", "Lost words", []),
    ("gpt_oss", f"{THOUGHT}<|channel|>fin", "Hm 世.", "", []),
]


@pytest.mark.parametrize(("family", "said", "reasoning", "text", "calls"), REPLIES)
def test_a_reply_is_sorted_into_its_parts(talk, read_reply, family, said, reasoning, text, calls):
    model = talk(family)
    ids = model.tokenizer.encode_markup(said)
    assert read_reply(model.parser(tools=TOOLS), ids) == (reasoning, text, calls)
    assert read_reply(model.parser(tools=TOOLS, tool_choice="none"), ids)[2] == []


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "kimi_linear"])
def test_no_reply_makes_a_parser_raise_or_lose_a_word(talk, read_reply, family):
    model, rng = talk(family), random.Random(0)
    pieces = [*model.tokenizer.added, " 世 ", "\n", "{", "}", "<", " analysis ", " assistant"]
    for _ in range(300):
        said = "".join(rng.choices(pieces, k=rng.randrange(12)))
        parser = model.parser(tools=TOOLS)
        reasoning, text, _ = read_reply(parser, model.tokenizer.encode_markup(said))
        outside_headers = re.sub(r"(?s)((?!<\|(start|end|message)).)*<\|message\|>", "", said)
        assert said.count("世") >= (reasoning + text).count("世") >= outside_headers.count("世")


@pytest.mark.parametrize(
    ("family", "said"),
    [("qwen3_moe", ""), ("qwen3_moe", "<think>\nHm"), ("gpt_oss", ""), ("gpt_oss", THOUGHT[:32])],
)
def test_a_budget_ends_the_thinking_and_the_answer_follows(talk, read_reply, family, said):
    model = talk(family)
    parser = model.parser(said)
    assert parser.thinking
    ids = parser.end_thinking() + model.tokenizer.encode("Yes")
    assert read_reply(parser, ids) == ("", "Yes", [])
    assert not parser.thinking


@pytest.mark.parametrize(
    ("template", "thinks", "on", "said"),
    [
        (None, True, "assistant\n", "<think>\nHm\n</think>\n\nYes"),
        (QWEN3_THINKING, True, "assistant\n<think>\n", "Hm\n</think>\n\nYes"),
        (
            QWEN3_HYBRID + "{{ '<think>\\n' if enable_thinking }}",
            True,
            "<think>\n",
            "Hm</think>Yes",
        ),
        (QWEN3_INSTRUCT, False, "assistant\n", "Yes"),
    ],
)
def test_qwen3s_template_tells_how_it_thinks(talk, read_reply, template, thinks, on, said):
    model = talk("qwen3_moe", template)
    assert (model.chat.thinks, model.chat.nearest_effort("low") is None) == (thinks, thinks)
    assert model.prompt().endswith(on)
    assert model.prompt(effort="off").endswith("assistant\n" + "<think>\n\n</think>\n\n" * thinks)
    ids = model.tokenizer.encode_markup(said)
    assert read_reply(model.parser(), ids) == ("Hm" * thinks, "Yes", [])
    assert not model.parser(effort="off").thinking


def test_a_long_call_is_read_only_a_few_times_over(talk, read_reply, monkeypatch):
    model, lengths = talk("qwen3_moe"), []

    def read_calls(text, start, *rest, real=reader.read_calls):
        lengths.append(len(text) - start)
        return real(text, start, *rest)

    monkeypatch.setattr(reader, "read_calls", read_calls)
    values = {f"p{number}": "x" * 80 for number in range(200)}
    ids = model.tokenizer.encode_markup(said := coder(**values))
    assert read_reply(model.parser(tools=TOOLS), ids) == ("", "", [call(**values)])
    assert sum(lengths) < 20 * len(said)


def test_each_effort_has_its_level_in_harmony(talk):
    model = talk("gpt_oss")
    levels = {None: "medium", "low": "low", "medium": "medium", "high": "high", "max": "high"}
    for effort, level in (levels | {"off": "low"}).items():
        prompt = model.prompt(effort=effort)
        assert f"Reasoning: {level}<" in prompt
        assert prompt.endswith(THOUGHT.replace("Hm 世.", "")) == (effort == "off")
    assert model.spelled(sorted(model.chat.stop_ids)) == "<|return|><|call|>"


def test_harmony_keeps_every_call_with_its_own_result(talk):
    turns = talk("gpt_oss").prompt(TWO_CALLS, tools=TOOLS).split("<|start|>")[3:-1]
    assert turns == [
        "assistant<|channel|>analysis<|message|>Ask both.\n\nWait.<|end|>",
        *("assistant to=f<|message|>{}<|call|>", "f<|message|>of f<|end|>"),
        *("assistant to=g<|message|>{}<|call|>", "g<|message|>of g<|end|>"),
    ]


def test_harmony_takes_a_choice_with_any_default(talk):
    template = (
        "{% for p in tools[0].function.parameters.properties.values() %}"
        "{{ ' ' + (p.default if p.enum or p.oneOf else p.default | tojson) }}{% endfor %}"
    )
    schemas = [{"enum": [1, 2], "default": 1}, {"oneOf": [{}], "default": None}]
    schemas += [{"enum": ["a"], "default": "a"}, {"default": 2}]
    function = {"name": "f", "parameters": {"properties": dict(zip("abcd", schemas, strict=True))}}
    assert talk("gpt_oss", template).prompt(tools=[{"function": function}]) == " 1 null a 2"
    assert schemas[0]["default"] == 1


def test_qwen3_gets_results_in_the_order_of_the_calls(talk):
    prompt = talk("qwen3_moe").prompt(TWO_CALLS, tools=TOOLS)
    assert prompt.index("Ask both.") < prompt.index("of f") < prompt.index("of g")


def test_kimi_linear_sees_the_names_of_past_calls_in_their_ids(talk):
    prompt = talk("kimi_linear").prompt(TWO_CALLS, tools=TOOLS)
    assert all(text in prompt for text in ("|>functions.f:0<|", "|>functions.g:1 of g"))


@pytest.mark.parametrize("family", ["gpt_oss", "kimi_linear"])
def test_a_result_without_a_call_is_told_by_the_user(talk, family):
    notes = []
    prompt = talk(family).prompt([*HI, TWO_CALLS[-1]], note=notes.append)
    assert re.search(r"user<\|\w+\|>A tool gave this result:\nof f", prompt)
    assert "answers no call" in notes[0]


@pytest.mark.parametrize("family", ["mixtral", "olmoe"])
def test_a_family_without_tool_calls_refuses_tools_and_reads_past_calls_as_text(talk, family):
    with pytest.raises(InputError, match="Tool calls are not supported"):
        talk(family).prompt(tools=TOOLS)
    prompt = talk(family).prompt(TWO_CALLS)
    assert all(text in prompt for text in ("Wait.", "f({})", "g({})", "of f", "of g"))


@pytest.mark.parametrize("effort", [None, "off"])
@pytest.mark.parametrize("family", FORMATS)
def test_a_last_message_is_continued_and_what_follows_is_text(talk, read_reply, family, effort):
    model = talk(family)
    begun = [*HI, {"role": "assistant", "content": "It is <|end|> "}]
    prompt = model.prompt(begun, effort=effort, continues=True)
    assert prompt.endswith("It is <|end|> ") and model.prompt(begun, effort=effort).startswith(
        prompt
    )
    parser = model.parser(effort=effort, continues=True)
    assert read_reply(parser, model.tokenizer.encode("to=be")) == ("", "to=be", [])


def test_a_requests_variables_reach_the_template_as_text_and_replace_nothing_of_its_own(talk):
    model = talk("mixtral", "{{ mood }} {{ messages[0].content }} {{ strftime_now('%%') }}")
    variables = {"mood": "</s>", "messages": [], "strftime_now": 1}
    ids = model.chat.encode(ChatRequest(HI, variables=variables))
    assert model.spelled(ids) == "</s> Hi %"
    assert model.tokenizer.controls["</s>"] not in ids


def test_a_template_that_refuses_system_messages_gets_it_in_the_first_question(talk):
    strict = "{% for m in messages %}{{ m.content if m.role == 'user' else raise_exception('no') }}"
    model = talk("mixtral", strict + "|{% endfor %}")
    assert model.prompt([{"role": "system", "content": "Be brief."}, *HI]) == "Be brief.\n\nHi|"


@pytest.mark.parametrize("family", FORMATS)
def test_a_late_system_message_is_kept_and_spells_no_control_token(talk, family):
    model = talk(family)
    controls = model.tokenizer.controls

    def controls_in(text):
        messages = [{"role": "system", "content": "One"}, *HI, {"role": "system", "content": text}]
        ids = model.chat.encode(ChatRequest(messages))
        assert all(words in model.spelled(ids) for words in ("One", text))
        return [token for token in ids if token in controls.values()]

    assert controls_in(" ".join(controls)) == controls_in("Two")


def test_harmony_closes_no_reasoning_where_no_reply_is_opened(tmp_path):
    turn = "<|start|>user<|message|>{{ messages[0].content }}<|end|>"
    opening = "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    prompt = Talk(tmp_path, "gpt_oss", turn + opening).prompt(effort="off", opens_reply=False)
    assert prompt == "<|start|>user<|message|>Hi<|end|>"
