"""Prompts from a template that Deltafin has never seen."""

# ruff: noqa: RUF001

import json
import pkgutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from deltafin.client.text.chat import ChatRequest
from deltafin.tiers.errors import InputError, ModelError
from support.chat_files import write_chat_files
from support.generic_chats import SHAPES, Shape
from support.tiny_chat import (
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
