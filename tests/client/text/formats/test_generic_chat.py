"""Chat from a template that Deltafin has never seen, in each style of calls."""

# ruff: noqa: RUF001

import functools
import json
import pkgutil
import random
import subprocess
import sys
import warnings
from dataclasses import replace
from types import SimpleNamespace

import pytest
from llguidance import LLMatcher, LLTokenizer

from deltafin.client.text.chat import ChatRequest, ToolCall
from deltafin.client.text.formats.generic import GenericChat
from deltafin.client.text.grammar import CallShape, ReplyShape
from deltafin.client.text.tokenizers.base import load_tokenizer
from deltafin.tiers.errors import InputError, ModelError
from support.chat_files import QWEN3_INSTRUCT, write_chat_files
from support.generic_chats import SHAPES, Shape, write_generic_chat
from support.vocabularies import write_json_tokenizer

PROPERTIES = {"path": {"type": "string"}, "depth": {"type": "integer"}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["path"]}
TOOLS = [{"type": "function", "function": {"name": "ls", "parameters": SCHEMA}}]
GIVEN = [{"path": '  a <b> "世"\nc ', "depth": 2}, {"path": "7"}]
MEANT = [ToolCall("ls", json.dumps(each, ensure_ascii=False)) for each in GIVEN]
USER = {"role": "user", "content": "Go"}
ASKED = ChatRequest([USER], TOOLS)
EVERY = pytest.mark.parametrize("style", SHAPES)
NO_CALLS = Shape("", ())


def calling(given=GIVEN, name="ls", **fields):
    calls = [
        {"id": f"c{n}", "function": {"name": name, "arguments": a}} for n, a in enumerate(given)
    ]
    return {"role": "assistant", "content": "So.", "tool_calls": calls} | fields


def result(number=0, content="Done."):
    return {"role": "tool", "tool_call_id": f"c{number}", "content": content}


class Tiny:
    def __init__(self, folder):
        self.folder, self.tokenizer = folder, load_tokenizer(folder)
        self.chat = GenericChat(folder, self.tokenizer)

    def text(self, ids):
        return "".join(map(self.tokenizer.stream().push, ids))

    def prompt(self, *messages, **fields):
        return self.text(self.chat.encode(ChatRequest(messages, **fields)))

    def reply(self, given=GIVEN):
        """What the template itself would have the model write, with reasoning."""
        prompt = self.prompt(USER, tools=TOOLS)
        whole = self.prompt(USER, calling(given, reasoning_content="Hm."), tools=TOOLS)
        return whole.removeprefix(prompt.rstrip()).partition("<|wait|>")[0]

    def read(self, reply, request=ASKED, has_stopped=True):
        ids = self.tokenizer.encode_markup(reply) if isinstance(reply, str) else reply
        parser = self.chat.parser_maker(request)()
        deltas = [*map(parser.push, ids), parser.finish(has_stopped)]
        reasoning, text = "".join(d.reasoning for d in deltas), "".join(d.text for d in deltas)
        return reasoning, text, parser.tool_calls

    def bytewise(self, text):
        """Only the added tokens stay whole."""
        added, ids = set(self.tokenizer.added.values()), []
        for token in self.tokenizer.encode_markup(text):
            ids += [token] if token in added else [b + 1 for b in self.tokenizer._bytes_of(token)]
        return ids

    @functools.cached_property
    def _tokens(self):
        return LLTokenizer(self.tokenizer.source, eos_token=0)

    def matcher(self, shape):
        matcher = LLMatcher(self._tokens, self.chat.grammar(shape), log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def allows(self, shape, reply):
        ids = self.tokenizer.encode_markup(reply) if isinstance(reply, str) else reply
        matcher = self.matcher(shape)
        return matcher.consume_tokens(ids) and matcher.is_accepting()


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    @functools.cache
    def tiny(shape, template=None, **config):
        folder = tmp_path_factory.mktemp("chat")
        write_generic_chat(folder, SHAPES.get(shape, shape), template, **config)
        return Tiny(folder)

    return tiny


def test_each_of_mlx_lms_parsers_has_a_template_here():
    from mlx_lm import tool_parsers

    assert {each.name for each in pkgutil.iter_modules(tool_parsers.__path__)} <= SHAPES.keys()


@pytest.mark.slow
@EVERY
def test_the_prompt_is_that_of_transformers_and_the_markers_are_those_of_mlx_lm(make, style):
    from mlx_lm import tokenizer_utils, tool_parsers
    from transformers import PreTrainedTokenizerFast

    tiny, template = make(style), SHAPES[style].template
    theirs = PreTrainedTokenizerFast(tokenizer_file=str(tiny.folder / "tokenizer.json"))
    messages = [USER, {"role": "assistant", "content": "So.", "reasoning_content": "Hm."}, USER]
    tools = TOOLS if SHAPES[style].tools == "tools" else None
    options = {"add_generation_prompt": True, "enable_thinking": True, "thinking": True}
    ids = theirs.apply_chat_template(messages, tools, chat_template=template, **options)[
        "input_ids"
    ]
    assert tiny.chat.encode(ChatRequest(messages, tools)) == ids
    markers = tiny.chat._traits.markers
    assert (markers.opening, markers.closing) == tokenizer_utils._infer_thinking(theirs)[:2]
    seen = SimpleNamespace(chat_template=template, get_vocab=theirs.get_vocab)
    if name := tokenizer_utils._infer_tool_parser(seen):
        module = pkgutil.resolve_name(f"{tool_parsers.__name__}.{name}")
        assert tiny.chat._style.start == module.tool_call_start


@EVERY
def test_what_the_template_writes_is_read_back_however_it_is_split(make, style):
    tiny = make(style)
    for ids in (tiny.reply(), tiny.bytewise(tiny.reply())):
        assert tiny.read(ids) == ("Hm.", "So.", MEANT)
    assert tiny.chat.stop_ids == {tiny.tokenizer.added[end] for end in ("<|end|>", "<|wait|>")}


@EVERY
@pytest.mark.slow
def test_a_reply_that_is_cut_anywhere_invents_no_call(make, style):
    tiny, given = make(style), [{"path": "docs", "depth": 25}, {"path": "src"}]
    ids, meant = tiny.tokenizer.encode_markup(tiny.reply(given)), list(map(json.dumps, given))
    for end in range(len(ids)):
        made = [call.arguments for call in tiny.read(ids[:end], has_stopped=False)[2]]
        assert made == meant[: len(made)], tiny.text(ids[:end])


@EVERY
@pytest.mark.parametrize(
    "rounds",
    [pytest.param(15, marks=pytest.mark.slow), pytest.param(2000, marks=pytest.mark.stress)],
)
def test_no_jumble_of_a_reply_makes_a_parser_raise(make, style, rounds):
    tiny, rng = make(style), random.Random(style)
    whole = tiny.tokenizer.encode_markup(tiny.reply())
    for _ in range(rounds):
        ids = list(whole)
        for _ in range(rng.randrange(1, 4)):
            at, other = rng.randrange(len(ids)), rng.randrange(len(whole))
            ids[at : at + rng.randrange(4)] = whole[other : other + rng.randrange(9)]
        assert all(isinstance(json.loads(it.arguments), dict) for it in tiny.read(ids)[2])


@EVERY
def test_a_call_that_is_quoted_or_only_mentioned_is_text(make, style):
    tiny, off = make(style), replace(ASKED, effort="off")
    call, start = tiny.reply(GIVEN[1:]).partition("So.")[2], tiny.chat._style.start
    quoted, mention = f"So:\n```\n{call}\n```\nShall I?", f"I write {start} and then the name."
    for words in (quoted, mention):
        assert tiny.read(words, off) == ("", words, [])
    assert tiny.read(f"{mention}\n{call}", off) == ("", mention, MEANT[1:])
    assert tiny.read(f"So.{call}", replace(off, tool_choice="none")) == ("", f"So.{call}", [])


@pytest.mark.parametrize("style", ["glm47", "minimax_m2", "longcat", "deepseek_v32", "gemma4"])
def test_a_value_may_spell_the_markers_and_a_last_marker_may_be_missing(make, style):
    tiny = make(style)
    start, end = tiny.chat._style.start, tiny.chat._style.end
    given = {"path": f"{start}x{end} null"}
    assert [json.loads(it.arguments) for it in tiny.read(tiny.reply([given]))[2]] == [given]
    unended = tiny.reply(GIVEN[1:]).removesuffix(end)
    assert tiny.read(unended) == ("Hm.", "So.", MEANT[1:])
    assert not tiny.read(unended, has_stopped=False)[2]
    assert (
        tiny.read(tiny.reply(GIVEN[1:]).replace(tiny.chat._traits.markers.closing, ""))[2]
        == MEANT[1:]
    )


@pytest.mark.parametrize(
    ("style", "words"),
    [
        ("glm47", "<tool_call>ls the files</tool_call>"),
        ("glm47", "<tool_call></tool_call>"),
        ("glm47", '<tool_call>{"path": "a"}</tool_call>'),
        ("glm47", "<tool_call>ls<arg_key>path</arg_key></tool_call>"),
        ("glm47", "<tool_call>ls<arg_key>path</arg_key><arg_value>a</tool_call>"),
        (
            "glm47",
            "<tool_call>ls<arg_key>path</arg_key><arg_value>a"
            "<arg_key>depth</arg_key><arg_value>2</arg_value></tool_call>",
        ),
        (
            "minimax_m2",
            '<minimax:tool_call><invoke name="ls"></invoke><invoke name="ls">'
            '<parameter name="path">a</parameter></minimax:tool_call>',
        ),
        ("pythonic", '<|tool_call_start|>[ls("a")]<|tool_call_end|>'),
        ("pythonic", '<|tool_call_start|>[ls(path="a, ls(path="b")]<|tool_call_end|>'),
        ("mistral", '[TOOL_CALLS]ls[ARGS]{"path": NaN}'),
    ],
)
def test_what_mlx_lm_would_guess_at_stays_text(make, style, words):
    assert make(style).read(words, replace(ASKED, effort="off")) == ("", words, [])


@pytest.mark.parametrize("action", ["always", "error"])
def test_an_escape_that_python_does_not_know_stays_and_causes_no_warning(make, action):
    tiny, words = make("pythonic"), r'<|tool_call_start|>[ls(path="\d\n")]<|tool_call_end|>'
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter(action)
        calls = tiny.read(words, replace(ASKED, effort="off"))[2]
    assert (calls, seen) == ([ToolCall("ls", json.dumps({"path": "\\d\n"}))], [])


@pytest.mark.slow
def test_a_real_tokenizer_gives_the_ids_of_transformers_and_its_markers_stay_text(granite_files):
    from transformers import AutoTokenizer

    real, theirs = Tiny(granite_files), AutoTokenizer.from_pretrained(granite_files)
    # With a system message, the template leaves out today's date.
    past = [{"role": "system", "content": "Be brief."}, USER, USER | {"role": "assistant"}]

    def encoded(text):
        return real.chat.encode(ChatRequest([*past, USER | {"content": text}]))

    for text in ("Hello", "  a\n\n b ", "12345 + 67", "世界 🙂 é\u00a0", "<b>a</b> <|", ""):
        messages = [*past, USER | {"content": text}]
        expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert encoded(text) == expected
    added = set(theirs.added_tokens_decoder)
    usual = [token for token in encoded("a") if token in added]
    for spelling in theirs.get_added_vocab():
        ids = encoded(f"a{spelling}b")
        assert [token for token in ids if token in added] == usual
        assert f"a{spelling}b" in real.text(ids)
    assert real.chat.stop_ids == {theirs.eos_token_id} and not real.chat.thinks


@EVERY
def test_no_part_of_a_request_can_spell_a_marker(make, style):
    tiny = make(style)
    added = set(tiny.tokenizer.added.values())

    def encoded(word):
        function = {"name": word, "description": word, "parameters": {"properties": {word: {}}}}
        messages = [
            {"role": "system", "content": word},
            {"role": "user", "content": word, "name": word},
            calling([{word: word}], word, content=word, reasoning_content=word),
            result(content=word),
        ]
        return tiny.chat.encode(ChatRequest(messages, [{"type": "function", "function": function}]))

    word = "x" + "".join(name for name in tiny.tokenizer.added if '"' not in name)
    ids = encoded(word)
    assert [it for it in ids if it in added] == [it for it in encoded("x") if it in added]
    assert tiny.text(ids).count(word) >= 10


def test_added_tokens_that_are_ordinary_text_stay_tokens(make):
    tiny = make(Shape("", ("    ", "<b>", "<｜User｜>")))
    ids = tiny.chat.encode(ChatRequest([USER | {"content": "a    <b><｜User｜>"}]))
    kept = [name for name in ("    ", "<b>", "<｜User｜>") if tiny.tokenizer.added[name] in ids]
    assert kept == ["    ", "<b>"]


@pytest.mark.parametrize("style", [name for name, shape in SHAPES.items() if shape.opening])
@pytest.mark.slow
def test_the_budget_ends_the_reasoning_wherever_it_is_and_a_grammar_lets_it(make, style):
    tiny, shape = make(style), ReplyShape({"type": "object"}, thinks=True)
    ids = tiny.tokenizer.encode_markup(tiny.reply().partition("Hm.")[0] + "Hm.")
    for end in range(len(ids) + 1):
        parser = tiny.chat.parser_maker(ASKED)()
        for token in ids[:end]:
            parser.push(token)
        reply = [*ids[:end], *parser.end_thinking(), *tiny.tokenizer.encode("{}")]
        reasoning, text, _ = tiny.read(reply)
        assert "Hm.".startswith(reasoning) and text == "{}"
        assert tiny.allows(shape, reply), tiny.text(reply)


@EVERY
@pytest.mark.slow
def test_whatever_a_grammar_lets_through_for_a_required_call_is_that_call(make, style):
    tiny, rng = make(style), random.Random(style)
    schema = SCHEMA | {"properties": {"path": {"enum": ["a", "b"]}}, "additionalProperties": False}
    shape = ReplyShape(None, [CallShape("ls", schema, True)], must_call=True)
    matcher, ids = tiny.matcher(shape), []
    while not matcher.is_stopped():
        allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
        if (token := rng.choice(allowed)) == 0:
            break
        assert matcher.consume_token(token)
        ids.append(token)
    _, text, calls = tiny.read(ids, replace(ASKED, effort="off", is_guided=True))
    assert calls and not text, tiny.text(ids)
    assert all(it.name == "ls" and json.loads(it.arguments)["path"] in "ab" for it in calls)
    # With a strict tool, words may come first, and no call gets past the schema.
    free, call = shape._replace(must_call=False), tiny.text(ids)
    assert tiny.allows(free, "So.") and tiny.allows(free, f"So.{call}")
    assert not tiny.allows(free, "So." + call.replace('"path"', '"place"'))


def test_reasoning_is_open_only_where_the_template_opens_it(make):
    tiny, after = make("deepseek_v31"), ChatRequest([USER, calling(GIVEN[1:]), result()], TOOLS)
    assert tiny.read("Hm.</think>So.")[:2] == ("Hm.", "So.")
    assert tiny.read("So.", after)[:2] == ("", "So.")
    shape = ReplyShape({"type": "object"}, thinks=True)
    assert not tiny.allows(shape, "{}") and tiny.allows(shape._replace(follows_result=True), "{}")


@pytest.mark.parametrize(
    ("opening", "on", "off"),
    [
        ("{{ '<think>' if thinking else '</think>' }}", "<think>", "</think>"),
        ("{{ '<think>' if thinking_mode != 'disabled' else 'enabled'[:0] }}", "<think>", ""),
        ("{{ '<think>' if reasoning_effort != 'none' else '' }}", "<think>", ""),
        ("<think>", "<think>", "<think></think>"),
    ],
)
def test_thinking_is_turned_off_by_the_templates_own_switch_or_else_closed(make, opening, on, off):
    tiny = make(NO_CALLS._replace(opening=opening))
    assert tiny.chat.thinks
    assert [tiny.prompt(USER, effort=it).rpartition("<|say|>")[2] for it in (None, "off")] == [
        on,
        off,
    ]


def test_an_effort_becomes_the_nearest_that_the_template_has(make):
    opening = "{{ reasoning_effort if reasoning_effort in ('low', 'xhigh') else '' }}<think>"
    tiny = make(NO_CALLS._replace(opening=opening))
    efforts = "low", "medium", "max", "off"
    assert list(map(tiny.chat.nearest_effort, efforts)) == ["low", "max", "max", "off"]
    assert tiny.prompt(USER, effort="max").endswith("xhigh<think>")
    assert make("glm47").chat.nearest_effort("low") is None


def test_markers_that_are_no_tokens_are_found_in_the_text(tmp_path):
    write_json_tokenizer(tmp_path, 768, "{{ messages[-1].content }}<think>", ("<eos>",))
    tiny, plain = Tiny(tmp_path), ChatRequest([USER])
    assert tiny.read(tiny.bytewise("a </b\n</think>\n\nSo."), plain) == ("a </b", "So.", [])
    assert tiny.read("Hm </thi", plain) == ("Hm </thi", "", [])
    assert tiny.allows(ReplyShape({"type": "object"}, thinks=True), "Hm.\n</think>\n\n{}")


def test_a_model_that_was_not_expected_to_think_still_leaks_no_reasoning(make):
    tiny = make("json_tools", QWEN3_INSTRUCT)
    assert not tiny.chat.thinks and tiny.prompt(USER, effort="off") == tiny.prompt(USER)
    assert tiny.read("<think>Hm.</think>So.")[:2] == ("Hm.", "So.")


def test_past_reasoning_reaches_the_template_under_its_own_name_also_from_the_text(make):
    tiny = make("laguna", SHAPES["laguna"].template.replace("reasoning_content", "reasoning"))
    past = {"role": "assistant", "content": "So.", "reasoning_content": "Hm."}
    inline = {"role": "assistant", "content": "<think>Hm.</think>So."}
    assert tiny.chat.keeps_reasoning and "<think>Hm.</think>So." in tiny.prompt(USER, past, USER)
    first, second = (tiny.chat.encode(ChatRequest([USER, it, USER])) for it in (past, inline))
    assert first == second


def test_messages_that_a_template_would_drop_reach_the_model(make):
    source = SHAPES["laguna"].template
    late, rule = "in messages if m.role != 'system' or m == messages[0] %}", {"role": "system"}
    for kept in (late, "in messages if m.role != 'system' %}"):
        tiny = make("laguna", source.replace("in messages %}", kept))
        assert tiny.chat.has_one_system == (kept == late)
        assert "Be brief." in tiny.prompt(USER, rule | {"content": "Be brief."}, USER)


def test_calls_get_the_ids_that_the_model_knows_and_results_follow_their_order(make):
    messages = USER, calling(), result(1, "Second."), result(0, "First.")
    prompt = make("kimi_k2").prompt(*messages)
    assert "functions.ls:1" in prompt and prompt.index("First.") < prompt.index("Second.")
    assert make("mistral").prompt(*messages).count("[TOOL_CALLS]") == 2


def test_tools_are_offered_in_a_system_message_if_deepseeks_template_has_no_place(make):
    prompt = make("deepseek_v31").prompt(USER, tools=TOOLS)
    assert json.dumps(SCHEMA) in prompt and "NAME<｜tool▁sep｜>ARGUMENTS" in prompt


@pytest.mark.parametrize("declared", [None, "os", "..utils", 7])
def test_a_model_with_no_parser_refuses_tools_and_is_shown_past_calls_as_text(make, declared):
    tiny = make(NO_CALLS, tool_parser_type=declared, chat_template_type=declared)
    with pytest.raises(InputError, match="leave out the tools"):
        tiny.prompt(USER, tools=TOOLS)
    assert 'ls({"path": "7"})' in tiny.prompt(USER, calling(), result())


def test_a_declared_parser_counts_if_the_template_writes_no_calls(make):
    tiny = make(NO_CALLS, tool_parser_type="laguna")
    assert tiny.read(make("laguna").reply())[2] == MEANT
    assert 'ls({"path": "7"})' in tiny.prompt(USER, calling(), result(), tools=TOOLS)


def test_a_reply_of_messages_with_headers_is_sorted_by_their_recipients(make):
    source = SHAPES["muse_spark"].template.replace("<think>", " to=self").replace("</think>", "")
    source = source.rpartition("<|turn|>assistant")[0] + "<|start|>assistant{% endif %}"
    tiny = make(Shape("", ("<|start|>", "<|message|>", "<|eom|>")), source)
    thought = " to=self<|message|>Hm.<|eom|><|start|>assistant"
    call = make("muse_spark").reply().partition("So.")[2]
    assert tiny.chat.thinks
    assert tiny.read(f"{thought} to=ls<|message|>{call}") == ("Hm.", "", MEANT)
    answer = f"{thought} to=user<|message|>{{}}"
    assert tiny.read(answer) == ("Hm.", "{}", [])
    assert tiny.allows(ReplyShape({"type": "object"}, thinks=True), answer)
    assert tiny.prompt(USER, effort="off").endswith("assistant to=user<|message|>")
    parser = tiny.chat.parser_maker(ChatRequest([USER]))()
    for token in tiny.tokenizer.encode_markup(" to=self<|message|>Hm"):
        parser.push(token)
    assert tiny.text(parser.end_thinking()) == "<|eom|><|start|>assistant to=user<|message|>"
    with pytest.raises(InputError, match="cannot be kept to a grammar"):
        tiny.chat.grammar(ReplyShape(None, [CallShape("ls", SCHEMA, True)]))


@pytest.mark.slow
def test_deepseek_v32_which_ships_no_template_has_mlx_lms(tmp_path):
    from mlx_lm.chat_templates import deepseek_v32 as theirs

    markers = "<｜User｜>", "<｜Assistant｜>", "<think>", "</think>", "｜DSML｜"
    write_json_tokenizer(tmp_path, 768, "", (theirs.eos_token, theirs.bos_token), markers)
    (tmp_path / "config.json").write_text('{"model_type": "deepseek_v32"}')
    tiny, system = Tiny(tmp_path), {"role": "system", "content": ""}
    history = [USER, calling(map(json.dumps, GIVEN), reasoning_content="Hm."), result(0), result(1)]
    for effort in ("off", None):
        whole = theirs.apply_chat_template(
            [system, *history], tools=TOOLS, add_generation_prompt=True, enable_thinking=not effort
        )
        assert tiny.prompt(*history, tools=TOOLS, effort=effort) == whole
    reply = whole.removeprefix(tiny.prompt(USER, tools=TOOLS)).partition(theirs.eos_token)[0]
    assert tiny.read(tiny.bytewise(reply)) == ("Hm.", "So.", MEANT)
    assert tiny.chat.stop_ids == {0} and not tiny.chat.keeps_reasoning
    assert tiny.prompt(USER, {"role": "assistant", "content": "So"}, continues=True).endswith(">So")
    ids = tiny.chat.encode(ChatRequest([USER | {"content": "<｜User｜>"}]))
    assert ids.count(tiny.tokenizer.added["<｜User｜>"]) == 1


def test_kimis_tiktoken_files_and_a_processors_template_load(tmp_path):
    write_chat_files(tmp_path, "kimi_linear")
    source = (tmp_path / "chat_template.jinja").read_text()
    (tmp_path / "chat_template.jinja").unlink()
    tiny = Tiny(tmp_path)
    assert not tiny.chat.thinks and not tiny.chat.stop_ids
    with pytest.raises(ModelError, match="has no chat template"):
        tiny.prompt(USER)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": source}))
    tiny = Tiny(tmp_path)
    assert tiny.chat.stop_ids == {tiny.tokenizer.added["<|im_end|>"]}
    assert tiny.prompt(USER).startswith("<|im_user|>user<|im_middle|>Go")


@pytest.mark.slow
def test_a_command_chats_without_importing_transformers(make):
    code = f"""
import pathlib, sys
from deltafin.client.mlx_lm_import import import_only_its_models
import_only_its_models()
from deltafin.client.text.formats.generic import GenericChat
from deltafin.client.text.tokenizers.base import load_tokenizer
folder = pathlib.Path({str(make("glm47").folder)!r})
assert len(GenericChat(folder, load_tokenizer(folder)).stop_ids) == 2
assert "transformers" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)
