"""Reading and constraining the replies to an unknown template, in each style of calls."""

import json
import pkgutil
import random
import warnings
from dataclasses import replace

import pytest

from deltafin.client.text.chat import ChatRequest, ToolCall
from deltafin.client.text.grammar import CallShape, ReplyShape
from deltafin.tiers.errors import InputError
from support.chat_files import QWEN3_INSTRUCT
from support.generic_chats import SHAPES, Shape
from support.tiny_chat import (
    ASKED,
    EVERY,
    GIVEN,
    MEANT,
    NO_CALLS,
    SCHEMA,
    TOOLS,
    USER,
    Tiny,
    calling,
    result,
)
from support.vocabularies import write_json_tokenizer


def test_each_of_mlx_lms_parsers_has_a_template_here():
    from mlx_lm import tool_parsers

    assert {each.name for each in pkgutil.iter_modules(tool_parsers.__path__)} <= SHAPES.keys()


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
