"""A generic chat format on a tiny vocabulary, and the conversation that its tests share."""

import functools
import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from deltafin.client.text.chat import ChatRequest, ToolCall
from deltafin.client.text.formats.generic import GenericChat
from deltafin.client.text.tokenizers.base import load_tokenizer
from support.generic_chats import SHAPES, Shape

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


def parse_reply(parser, ids, has_stopped=True):
    """Pushes ids through a parser to the end, and gives the reasoning, the text and the calls."""
    deltas = [*map(parser.push, ids), parser.finish(has_stopped)]
    reasoning, text = "".join(d.reasoning for d in deltas), "".join(d.text for d in deltas)
    return reasoning, text, parser.tool_calls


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
        return parse_reply(self.chat.parser_maker(request)(), ids, has_stopped)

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
