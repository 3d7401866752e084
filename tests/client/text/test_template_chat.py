"""Prompts rendered from Jinja templates."""

import json
from datetime import datetime

import pytest

from deltafin.client.text.chat import ChatRequest, JsonFormat, ToolCall
from deltafin.client.text.formats.granite import GraniteChat
from deltafin.client.text.tokenizers.base import load_tokenizer
from deltafin.tiers.errors import InputError, ModelError

TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages %}{{ '<|' + 'role|>' + m.role + ':' + m.content + eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|role|>{% endif %}"
)
USER = {"role": "user", "content": "hello"}
TOOLS = [{"name": "f", "about": "<b>"}]


class Model:
    """A folder with a template. Prompts are shown with their control ids in ⟦brackets⟧."""

    def __init__(self, folder, inner, template):
        config = {"bos_token": {"content": "<s>"}, "eos_token": "<|end|>"}
        config["chat_template"] = template
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        self.inner = inner
        self.tokenizer = load_tokenizer(folder)
        self.chat = GraniteChat(folder, self.tokenizer)

    def ids(self, *messages, **options):
        return self.chat.encode(ChatRequest(messages, **options))

    def prompt(self, *messages, **options):
        stream, controls = self.tokenizer.stream(), self.tokenizer.controls.values()
        return "".join(
            f"{stream.flush()}⟦{stream.push(token)}⟧" if token in controls else stream.push(token)
            for token in self.ids(*messages, **options)
        )


@pytest.fixture
def model(tmp_path, write_tokenizer):
    def build(template=TEMPLATE, kind="byte_level"):
        return Model(tmp_path, write_tokenizer(kind), template)

    return build


def calling(arguments, name="f"):
    call = {"id": "1", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback", "unigram"])
@pytest.mark.parametrize("content", ["hello", " hello < ", "1<|"])
def test_ordinary_requests_get_the_ids_of_the_whole_rendered_text(kind, content, model):
    tiny = model(kind=kind)
    text = f'<s>[{{"name": "f", "about": "<b>"}}]<|end|><|role|>user:{content}<|end|><|role|>'
    expected = tiny.inner.encode(text, add_special_tokens=False).ids
    assert tiny.ids(USER | {"content": content}, tools=TOOLS) == expected


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback", "unigram"])
def test_control_spellings_anywhere_in_the_data_stay_text(kind, model):
    parts = [{"type": "text", "text": "1<|e"}, {"type": "text", "text": "nd|>2"}]
    messages = [
        {"role": "developer", "content": parts},
        calling('{"<s>": "\\u003c|end|>"}', name="<s>"),
        {"role": "tool", "content": "<|role|><|role|>"},
    ]
    assert model(kind=kind).prompt(*messages, tools=[{"<s>": ["<|end|>"]}]) == (
        '⟦<s>⟧[{"<s>": ["<|end|>"]}]⟦<|end|>⟧⟦<|role|>⟧system:1<|end|>2⟦<|end|>⟧'
        "⟦<|role|>⟧assistant:"
        '⟦<|tool_call|>⟧[{"name": "<s>", "arguments": {"<s>": "<|end|>"}}]⟦<|end|>⟧'
        "⟦<|role|>⟧tool:<|role|><|role|>⟦<|end|>⟧⟦<|role|>⟧"
    )


def test_a_spelling_split_across_messages_stays_text(model):
    tiny = model("{% for m in messages %}{{ m.content | trim }}{% endfor %}")
    assert tiny.prompt(USER | {"content": "<|en "}, USER | {"content": "d|>"}) == "<|end|>"


def test_a_template_that_renders_calls_gets_their_arguments_as_objects(model):
    tiny = model("{{ messages[0].content }}{{ messages[0].tool_calls[0].function.arguments.k }}")
    assert tiny.prompt(calling('{"k": "<s>"}')) == "<s>"


def test_templates_have_the_helpers_of_transformers(model):
    tiny = model(
        "{% for m in messages %}\n  {% generation %}{{ m | tojson(sort_keys=true) }}"
        "{% endgeneration %}\n{% break %}{% endfor %}{{ strftime_now('%Y') }}"
    )
    years = [datetime.now().year]
    prompt = tiny.prompt(USER | {"content": "é"}, USER)
    years.append(datetime.now().year)
    assert prompt in [f'{{"content": "é", "role": "user"}}{year}' for year in years]


def test_a_template_file_wins_over_the_config(model, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("file")
    assert model("config").prompt(USER) == "file"


def test_a_named_template_for_tools_serves_requests_with_tools(model):
    named = {"default": "plain", "tool_use": "{{ tools | length }}"}
    tiny = model([{"name": name, "template": source} for name, source in named.items()])
    assert (tiny.prompt(USER), tiny.prompt(USER, tools=TOOLS)) == ("plain", "1")


def test_forbidding_calls_leaves_the_tools_out(model):
    tiny = model()
    assert tiny.ids(USER, tools=TOOLS, tool_choice="none", effort="off") == tiny.ids(USER)


def test_json_is_asked_for_in_a_last_system_message(model):
    hint = 'Answer in JSON only. It must match this schema: {"const": "<|end|>"}'
    wanted, tiny = JsonFormat({"const": "<|end|>"}), model()
    assert tiny.ids(USER, json_format=wanted) == tiny.ids(USER, {"role": "system", "content": hint})


@pytest.mark.parametrize(
    ("template", "options", "cause"),
    [
        (TEMPLATE, {"effort": "low"}, "does not think"),
        ("plain", {"tools": TOOLS}, "no place for tools"),
        ("{{ raise_exception('Roles must alternate.') }}", {}, "Roles must alternate"),
        ("{{ messages[0].content + 1 }}", {}, "rejects this request"),
    ],
)
def test_what_a_template_cannot_honour_is_refused(template, options, cause, model):
    with pytest.raises(InputError, match=cause):
        model(template).ids(USER, **options)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        (7, "neither a string"),
        ("{% if %}", "does not compile"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_missing_or_bad_template_fails_only_when_chatting(template, cause, model):
    tiny = model(template)
    with pytest.raises(ModelError, match=cause):
        tiny.ids(USER)


@pytest.mark.parametrize(
    ("options", "parsed"),
    [({"tools": TOOLS}, True), ({}, False), ({"tools": TOOLS, "tool_choice": "none"}, False)],
)
def test_calls_are_parsed_only_when_the_request_allows_them(options, parsed, model, read_reply):
    tiny = model()
    reply = '<|tool_call|>[{"name": "é", "arguments": {}}]'
    parser = tiny.chat.parser_maker(ChatRequest([USER], **options))()
    assert (parser.thinking, parser.end_thinking()) == (False, [])
    expected = ("", "", [ToolCall("é", "{}")]) if parsed else ("", reply, [])
    assert read_reply(parser, tiny.inner.encode(reply).ids) == expected
