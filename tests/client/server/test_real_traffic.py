"""Replies as models write them and histories as clients send them, for every family.

Well-formed ones are mutated at random. No mutation may get a 500, a refusal or an invented call.
"""

# ruff: noqa: RUF001

import copy
import json
import random
import re
from dataclasses import replace

import pytest

from deltafin.client.decoding.token_picker import TokenPicker
from deltafin.client.families import FAMILIES
from deltafin.client.server.openai.chat_input import ChatBody
from deltafin.client.text.chat import ToolCall
from deltafin.client.text.formats.generic import GenericChat
from support.chat_files import QWEN3_HYBRID
from support.checkpoints import make_family
from support.generic_chats import SHAPES, write_generic_chat
from support.serving import CHAT, MESSAGES, RESPONSES, serving, user

PROPERTIES = {"path": {"type": "string"}, "depth": {"$ref": "#/$defs/Depth"}}
SCHEMA = {"properties": PROPERTIES, "required": ["path"], "$defs": {"Depth": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "ls", "parameters": SCHEMA}}]
ARGUMENTS = '{"path": "docs", "depth": 2}'
MEANT = [ToolCall("ls", ARGUMENTS)]
JSON = f'{{"name": "ls", "arguments": {ARGUMENTS}}}'
ELEMENTS = (
    *("<function=ls>\n", "<parameter=path>\n", "docs\n", "</parameter>\n"),
    *("<parameter=depth>\n", "2\n", "</parameter>\n", "</function>\n"),
)
THOUGHT = "<think>", "\nHm.\n", "</think>", "\n\n", "So.\n"

# Each family's reply in pieces, and the places of those that may be missing.
REPLIES = {
    "granite": (("So.", "§", "[", JSON, "]"), (1, 4)),
    "qwen3_moe": ((*THOUGHT, "<tool_call>", f"\n{JSON[:-1]}", "}\n", "</tool_call>"), (2, 5, 7, 8)),
    "coder": ((*THOUGHT, "<tool_call>\n", *ELEMENTS, "</tool_call>"), (2, 5, 9, 12, 13, 14)),
    "kimi_linear": (
        (
            *("So.", "<|tool_calls_section_begin|>", "<|tool_call_begin|>", "functions.", "ls:0"),
            *("<|tool_call_argument_begin|>", ARGUMENTS, "<|tool_call_end|>"),
            "<|tool_calls_section_end|>",
        ),
        (1, 2, 3, 5, 7, 8),
    ),
    "gpt_oss": (
        (
            *("<|channel|>analysis<|message|>Hm.", "<|end|>", "<|start|>", "assistant"),
            *("<|channel|>", "commentary ", "to=", "functions.", "ls ", "<|constrain|>", "json"),
            *("<|message|>", ARGUMENTS),
        ),
        (1, 2, 3, 4, 6, 7, 9, 10, 11),
    ),
    "k3": (
        (
            *("Hm.", "⟨/think⟩", "⟨response⟩", "So.", "⟨/response⟩", "⟨tools⟩", "⟨"),
            *('call tool="ls" index="1"⟩', '⟨argument key="path" type="string"⟩docs', "⟨/"),
            *("argument⟩", '⟨argument key="depth" type="string"⟩2', "⟨/argument⟩"),
            "⟨/call⟩⟨/tools⟩⟨/message⟩",
        ),
        (1, 2, 4, 5, 6, 9, 12, 13),
    ),
    # The generic chat, with a template in each of these styles.
    "glm47": (
        (
            *(*THOUGHT, "<tool_call>ls\n<arg_key>path</arg_key>\n<arg_value>docs</arg_value>\n"),
            *("<arg_key>depth</arg_key>\n<arg_value>2</arg_value>\n", "</tool_call>"),
        ),
        (2, 7),
    ),
    "minimax_m2": (
        (
            *(*THOUGHT[1:], '<minimax:tool_call>\n<invoke name="ls">\n'),
            *('<parameter name="path">docs</parameter>\n<parameter name="depth">2</parameter>\n',),
            *("</invoke>\n", "</minimax:tool_call>"),
        ),
        (1, 7),
    ),
    "deepseek_v31": (
        (
            *(*THOUGHT[1:], "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>ls<｜tool▁sep｜>"),
            *(ARGUMENTS, "<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"),
        ),
        (1, 7),
    ),
}
# With the habits of the real ones: arguments must be an object, and turns must alternate.
TEMPLATES = {
    "coder": QWEN3_HYBRID.replace(
        "{{ c.function | tojson }}",
        "{{ c.function.name }}{% for k, v in c.function.arguments | items %}{{ v }}{% endfor %}",
    ),
    "mixtral": (
        "{% for m in messages if m.role != 'system' %}"
        "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}[{{ m.content }}]{% endfor %}"
    ),
}
NAMES = [pytest.param(name, marks=[pytest.mark.slow] * (name in SHAPES)) for name in REPLIES]
CALLING = pytest.mark.parametrize("family", NAMES, indirect=True)
ROUNDS = pytest.mark.parametrize("rounds", [25, pytest.param(600, marks=pytest.mark.stress)])


@pytest.fixture(scope="module", params=[*NAMES, "mixtral"])
def family(request):
    return request.param


@pytest.fixture(scope="module")
def server(family, request, tmp_path_factory, server_home):
    if family in ("k3", "granite"):
        yield request.getfixturevalue(family)
        return
    model_type = "qwen3_moe" if family in ("coder", *SHAPES) else family
    config = {"vocab_size": 768} if family in SHAPES else {}
    folder = make_family(tmp_path_factory.mktemp(family), model_type, **config)
    if family in TEMPLATES:
        (folder / "chat_template.jinja").write_text(TEMPLATES[family])
    with pytest.MonkeyPatch.context() as patch:
        if family in SHAPES:
            write_generic_chat(folder, SHAPES[family])
            patch.setitem(FAMILIES, model_type, replace(FAMILIES[model_type], chat=GenericChat))
        with serving(folder, server_home) as running:
            yield running


@pytest.fixture
def spell(server, family, ids_of):
    def ids(pieces):
        if family in ("k3", "granite"):
            return ids_of(server, "".join(pieces))[:-1]
        return server.engine.tokenizer.encode_markup("".join(pieces))

    return ids


@pytest.fixture
def read(server):
    """What comes of these ids, if the model then stops, or else meets its limit."""

    def answer(ids, has_stopped=True, **fields):
        body = {"messages": user("Go"), "tools": TOOLS, "max_tokens": len(ids) + has_stopped}
        request = server.model.prepare(*ChatBody(**body | fields).specs())
        picker = TokenPicker(request, server.engine.tokenizer, server.engine.stop_ids)
        for token in [*ids, *[max(server.engine.stop_ids)] * has_stopped]:
            picker._add(token)
        return picker.answer

    return answer


@CALLING
def test_a_call_that_lacks_any_one_marker_is_still_the_call(family, spell, read):
    pieces, optional = REPLIES[family]
    for missing in (None, *optional):
        answer = read(spell(piece for n, piece in enumerate(pieces) if n != missing))
        assert answer.tool_calls == MEANT, (missing, answer.text, answer.reasoning)
        assert "docs" not in answer.text + answer.reasoning


@CALLING
@pytest.mark.parametrize(
    ("words", "is_call"),
    [
        (f"I look.\n\n{JSON}\n", True),
        (f"```sh\nls\n```\n{JSON}", True),
        (JSON.replace("arguments", "parameters").replace("2", '"2"'), True),
        ("".join(ELEMENTS), True),
        (f"Like so:\n```json\n{JSON}", False),
        (f"~~~\n<tool_call>\n{JSON}\n</tool_call>\n~~~", False),
        (f"Write `<tool_call>{JSON}</tool_call>`", False),
        (f"For example: {JSON}", False),
        (f"Say e.g. {JSON}", False),
        ("Never write " + "".join(ELEMENTS), False),
        (f"So: ```xml\n<tool_call>\n{JSON}\n</tool_call>\n```\nShall I?", False),
        (f"Write ``x <tool_call>{JSON}</tool_call>`` to call.", False),
        (f"Run: ```sh\nls\n``` Now.\n    ~~~^~~\n{JSON}", True),
        (f"> {JSON}", False),
        (f"{JSON}\nThat is how.", False),
        (f'{{"example":\n{JSON}', False),
        (JSON.replace("ls", "rm"), False),
        (JSON.replace("path", "place"), False),
        (JSON[:-3], False),
        ("<function=ls>\n<parameter=path>\ndo", False),
        (f"<function=ls>\n<parameter=path>\n<tool_call>\n{JSON}\n</tool_call>", False),
    ],
)
def test_a_call_in_the_text_runs_only_if_it_is_whole_unquoted_and_last(
    family, spell, read, words, is_call
):
    ids = spell(["<|channel|>final<|message|>" * (family == "gpt_oss"), words])
    answer = read(ids, reasoning_effort="none")
    assert answer.tool_calls == MEANT * is_call
    assert is_call or answer.text == words
    for other in ({"has_stopped": False}, {"tool_choice": "none"}, {"tools": []}):
        answer = read(ids, reasoning_effort="none", **other)
        assert (answer.tool_calls, answer.text) == ([], words)


@pytest.mark.parametrize("family", ["granite", "qwen3_moe", "coder", "kimi_linear"], indirect=True)
def test_a_faultless_call_at_the_end_counts_after_a_fence_that_was_never_closed(
    family, spell, read
):
    pieces = [piece.replace("So.", "```sh\nls\n") for piece in REPLIES[family][0]]
    assert read(spell(pieces)).tool_calls == MEANT


@CALLING
@ROUNDS
def test_no_mutation_of_a_reply_invents_a_call(family, spell, read, rounds):
    (pieces, optional), rng, made = REPLIES[family], random.Random(family), 0
    for _ in range(8 * rounds):
        missing = rng.sample(optional, rng.randrange(3))
        ids = spell(piece for n, piece in enumerate(pieces) if n not in missing)
        end = rng.choice([len(ids), rng.randrange(1, len(ids))])
        is_cut = end < len(ids) or rng.random() < 0.2
        answer = read(ids[:end], has_stopped=not is_cut)
        assert answer.tool_calls in ([], MEANT), (missing, end)
        made += len(answer.tool_calls)
    assert rounds < made < 7 * rounds


def called(arguments, name="ls", **rest):
    call = {"id": "c1", "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call | rest]}


def result(content="a.txt", **rest):
    return {"role": "tool", "tool_call_id": "c1", "content": content} | rest


HISTORY = [
    {"role": "system", "content": "Be brief."},
    *(*user("What is in docs?"), called(ARGUMENTS), result()),
    *({"role": "assistant", "content": "One file."}, *user("Go on.")),
]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
ODD = [
    *map(called, ['{"path": "do', '["docs"]', json.dumps(ARGUMENTS), "null", "", "7", None, [1]]),
    *(
        called('{"a": "\\ud83d"}'),
        called("[" * 200 + "]" * 200),
        called("{}", ""),
        called("{}", id=7),
    ),
    *map(
        result,
        ["cut \ud83d", "\0\x1b[0m", "", None, {"files": 1}, [1, "a"], [{"type": "x"}], [IMAGE]],
    ),
    *(result(tool_call_id="other"), result(tool_call_id=None), result(role="function", name="ls")),
    {"role": "assistant", "content": {"type": "text", "text": "So."}, "tool_calls": ""},
    {"role": "assistant", "function_call": {"name": "ls", "arguments": "{}"}},
    {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm."}, "So."]},
    {"role": "assistant", "content": None, "tool_calls": None, "reasoning_content": {}},
    *({"role": "system", "content": "Late."}, *user([IMAGE]), *user(""), *user([{"type": "text"}])),
]


def mutated(rng):
    messages = copy.deepcopy(HISTORY[:-1])
    for _ in range(rng.randrange(1, 4)):
        place, other = rng.randrange(len(messages)), rng.randrange(len(messages))
        change = rng.choice(["drop", "swap", "repeat", "replace", "insert"])
        if change == "swap":
            messages[place], messages[other] = messages[other], messages[place]
        else:
            new = {"drop": [], "repeat": [messages[other]]}.get(change, [rng.choice(ODD)])
            messages[place : place + (change in ("drop", "replace"))] = new
    return [*messages, HISTORY[-1]]


def as_blocks(message):
    content, role = message.get("content") or "", message["role"]
    if role in ("tool", "function"):
        block = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": content}
        return {"role": "user", "content": [block]}
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    uses = [
        {"type": "tool_use", "id": "c1", "name": f["name"], "input": f["arguments"]}
        for f in functions
    ]
    return {"role": role, "content": uses or content}


def as_item(message):
    if message["role"] in ("tool", "function"):
        return {"type": "function_call_output", "call_id": "c1", "output": message["content"]}
    if message.get("tool_calls"):
        return {"type": "function_call", "call_id": "c1"} | message["tool_calls"][0]["function"]
    return message if message.get("content") else {"type": "web_search_call"}


@ROUNDS
def test_no_mutation_of_a_history_is_refused_in_any_dialect(server, family, rounds):
    rng, tools = random.Random(family), TOOLS * (family != "mixtral")
    before = len(server.notes.warned)
    histories = [[*HISTORY[:2], odd, HISTORY[-1]] for odd in ODD]
    for messages in histories + [mutated(rng) for _ in range(rounds)]:
        bodies = {
            "/tokenize": {"messages": messages, "tools": tools},
            MESSAGES: {"messages": list(map(as_blocks, messages)), "max_tokens": 0},
            RESPONSES: {"input": list(map(as_item, messages)), "max_output_tokens": 1},
        }
        for path in "/tokenize", rng.choice([MESSAGES] * 9 + [RESPONSES]):
            reply = server.http.post(path, content=json.dumps(bodies[path]))
            assert reply.status_code == 200, (path, reply.text, messages)
            if path == "/tokenize":
                assert "Go on." in server.model.vocabulary.text_of(reply.json()["tokens"])
    warned = server.notes.warned
    mended = [text for text in warned[before:] if not text.startswith("Thinking used up")]
    assert len(mended) == len(set(mended)) and not any("Traceback" in text for text in mended)
    assert all(
        any(cause in text for text in warned) for cause in ("damaged text", "no JSON object")
    )


@pytest.mark.parametrize("family", ["k3", "coder"], indirect=True)
@pytest.mark.parametrize("arguments", ['{"path": "docs', '["docs"]', json.dumps(ARGUMENTS)])
def test_broken_past_arguments_are_still_shown_to_the_model(server, arguments):
    messages = [*user("Go"), called(arguments), result("Refused.")]
    server.ask(CHAT, messages=messages, tools=TOOLS, max_tokens=1)
    assert re.search("(?s)docs.*Refused", server.last_prompt())


@pytest.mark.parametrize("family", ["mixtral"], indirect=True)
def test_turns_out_of_order_are_joined_and_lose_no_word(server):
    greeting = {"role": "assistant", "content": "Hello."}
    server.ask(CHAT, messages=[greeting, *user("A river."), *user("A long one.")], max_tokens=1)
    assert server.last_prompt() == "[][Hello.][A river.\n\nA long one.]"


@pytest.mark.parametrize("family", ["granite"], indirect=True)
@pytest.mark.parametrize(
    ("last", "shown"),
    [
        ([result(["a.txt", "b.txt"])], '["a.txt", "b.txt"]'),
        ([result([{"type": "file", "file": {"file_data": "AAAA"}}])], "file was left out"),
        ([result(), *user([IMAGE])], "image_url was left out"),
        ([result(), {"role": "assistant", "content": 7, "tool_calls": [None]}], "7"),
        ([result(), {"role": "assistant", "content": [None, {"text": "Seen."}]}], "Seen."),
    ],
)
def test_what_follows_a_call_reaches_the_model_in_a_form_that_it_can_read(server, last, shown):
    server.ask(CHAT, messages=[*user("Go"), called(ARGUMENTS), *last], max_tokens=1)
    assert shown in server.last_prompt()
