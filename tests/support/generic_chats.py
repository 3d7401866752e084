"""A short template for each style of calls, with the habits of the real ones that use it."""

# ruff: noqa: RUF001

import json
from pathlib import Path
from typing import NamedTuple

from support.vocabularies import write_json_tokenizer

_FRAME = """\
{%- if TOOLS %}<|turn|>tools {{ TOOLS | tojson }}<|end|>{% endif %}
{%- for m in messages %}<|turn|>{{ m.role }}{{ m.name or '' }}<|say|>
{%- if m.reasoning_content %}THOUGHT{% endif %}{{ m.content }}
{%- if m.tool_calls %}BEFORE{% for c in m.tool_calls %}{% set f = c.function %}CALL{% endfor %}AFTER
{%- endif %}{{ '<|wait|>' if m.tool_calls else '<|end|>' }}
{%- endfor %}{% if add_generation_prompt %}<|turn|>assistant<|say|>OPENING{% endif %}"""
_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_PLAIN = "{{ v if v is string else v | tojson }}"
_THINK = "<think>", "</think>"
HYBRID = "{{ '<think>' if enable_thinking else '<think></think>' }}"


class Shape(NamedTuple):
    call: str
    tokens: tuple[str, ...]
    """Added, and not marked special."""
    around: tuple[str, str] = ("", "")
    opening: str = HYBRID
    think: tuple[str, str] = _THINK
    tools: str = "tools"

    @property
    def template(self) -> str:
        parts = {"CALL": self.call, "BEFORE": self.around[0], "AFTER": self.around[1]}
        parts |= {"OPENING": self.opening, "TOOLS": self.tools}
        text = _FRAME.replace("THOUGHT", "{{ m.reasoning_content }}".join(self.think))
        for name, part in parts.items():
            # Jinja would drop a line end after a statement.
            text = text.replace(name, part.replace("\n", "{{ '\\n' }}"), 1 + (name == "TOOLS"))
        return text


def _each(body: str, between: str = "") -> str:
    last = f"{{{{ '' if loop.last else '{between}' }}}}"
    return "{% for k, v in f.arguments.items() %}" + body + last + "{% endfor %}"


def _tags(*names: str) -> tuple[str, ...]:
    return tuple(tag for name in names for tag in (f"<{name}>", f"</{name}>"))


def _keyed(prefix: str, **habits) -> Shape:
    tags = _tags(*(prefix + name for name in ("tool_call", "arg_key", "arg_value")))
    pair = f"{tags[2]}{{{{ k }}}}{tags[3]}\n{tags[4]}{_PLAIN}{tags[5]}\n"
    return Shape(f"\n{tags[0]}{{{{ f.name }}}}\n{_each(pair)}{tags[1]}", tags, **habits)


def _invoked(call: str, argument: str, around=("", ""), more="", tokens=None, **habits) -> Shape:
    pair = f'<{argument} name="{{{{ k }}}}"{more}>{_PLAIN}</{argument}>\n'
    text = f'<{call} name="{{{{ f.name }}}}">\n{_each(pair)}</{call}>'
    return Shape(text, around if tokens is None else tokens, around, **habits)


def _gemma(start: str, end: str, quote: str, **habits) -> Shape:
    pair = f"{{{{ k }}}}:{{{{ '{quote}' + v + '{quote}' if v is string else v }}}}"
    call = f"{start}call:{{{{ f.name }}}}{{{{ '{{' }}}}{_each(pair, ',')}}}{end}"
    return Shape(call, (start, end, quote), **habits)


def _dsml(tag: str, word: str) -> Shape:
    more, around = ' string="{{ (v is string) | lower }}"', _tags(tag + word)
    return _invoked(f"{tag}invoke", f"{tag}parameter", around, more, tokens=("｜DSML｜",))


_SECTION = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_KIMI = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
_DEEP = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_DEEP_AROUND = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_PYTHONIC = "<|tool_call_start|>", "<|tool_call_end|>"
_LONGCAT, _CHANNEL = _tags("longcat_think"), ("<|channel>thought\n", "\n<channel|>")
_K3_ARGUMENT = '<|open|>argument key="{{ k }}" type="{{ "string" if v is string else "number" }}"'

SHAPES = {
    "json_tools": Shape(f"<tool_call>\n{_JSON}\n</tool_call>", _tags("tool_call"), opening=""),
    "qwen3_coder": Shape(
        "<tool_call>\n<function={{ f.name }}>\n"
        + _each(f"<parameter={{{{ k }}}}>\n{_PLAIN}\n</parameter>\n")
        + "</function>\n</tool_call>",
        _tags("tool_call"),
    ),
    "kimi_k2": Shape(
        f"{_KIMI[0]}{{{{ c.id }}}}{_KIMI[1]}{{{{ f.arguments | tojson }}}}{_KIMI[2]}",
        (*_SECTION, *_KIMI),
        _SECTION,
        HYBRID.replace("enable_thinking", "thinking"),
    ),
    "glm47": _keyed(
        "",
        opening="{{ '' if enable_thinking else '\\n<think></think>' }}",
        think=("{{ '\\n' }}<think>", "</think>"),
    ),
    "laguna": _keyed(""),
    "longcat": _keyed("longcat_", opening=_LONGCAT[0], think=_LONGCAT),
    "minimax_m2": _invoked("invoke", "parameter", _tags("minimax:tool_call"), opening="<think>\n"),
    "minicpm5": _invoked("function", "param", tokens=()),
    "muse_spark": _invoked(
        "atem:invoke", "atem:parameter", _tags("atem:function_calls"), tokens=()
    ),
    "gemma4": _gemma(
        *("<|tool_call>", "<tool_call|>", '<|"|>'),
        opening="{{ '' if enable_thinking else '<|channel>thought\\n<channel|>' }}",
        think=_CHANNEL,
    ),
    "function_gemma": _gemma("<start_function_call>", "<end_function_call>", "<escape>"),
    "pythonic": Shape(
        "{{ f.name }}(" + _each("{{ k }}={{ v | tojson }}", ", ") + "){{ ',' * (not loop.last) }}",
        _PYTHONIC,
        (f"{_PYTHONIC[0]}[", f"]{_PYTHONIC[1]}"),
    ),
    "mistral": Shape(
        "{{ '' if c.id | length == 9 else raise_exception('an id has nine letters') }}"
        "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
        ("[TOOL_CALLS]", "[ARGS]"),
    ),
    "kimi_k3": Shape(
        '<|open|>call tool="{{ f.name }}"<|sep|>'
        + _each(f"{_K3_ARGUMENT}<|sep|>{_PLAIN}<|close|>argument<|sep|>")
        + "<|close|>call<|sep|>",
        ("<|open|>", "<|close|>", "<|sep|>"),
        ("<|open|>tools<|sep|>", "<|close|>tools<|sep|>"),
    ),
    # These two have no place for tools, and take arguments only as text.
    "deepseek_v3": Shape(
        f"{_DEEP[0]}{{{{ c.type }}}}{_DEEP[1]}{{{{ f.name }}}}\n```json\n{{{{ '' + f.arguments }}}}"
        f"\n```{_DEEP[2]}",
        (*_DEEP, *_DEEP_AROUND),
        _DEEP_AROUND,
        opening="<think>\n",
        tools="false",
    ),
    "deepseek_v31": Shape(
        f"{_DEEP[0]}{{{{ f.name }}}}{_DEEP[1]}{{{{ '' + f.arguments }}}}{_DEEP[2]}",
        (*_DEEP, *_DEEP_AROUND),
        _DEEP_AROUND,
        "{{ ('<think>' if thinking else '</think>') * (messages[-1].role != 'tool') }}",
        tools="false",
    ),
    "deepseek_v32": _dsml("｜DSML｜", "function_calls"),
    "deepseek_v4": _dsml("｜DSML｜", "tool_calls"),
    "deepseek_v41": _dsml("｜DSML｜ ", "calls"),
}


def write_generic_chat(folder: Path, shape: Shape, template: str | None = None, **config) -> None:
    """A tokenizer of 768 ids, of which only the first is special. Keywords go into its config."""
    think = {_CHANNEL: ("<|channel>", "<channel|>"), _LONGCAT: _LONGCAT}.get(shape.think, _THINK)
    plain = "<|turn|>", "<|say|>", "<|end|>", "<|wait|>", *think, *shape.tokens
    source = shape.template if template is None else template
    write_json_tokenizer(folder, 768, source, ("<eos>",), plain)
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
