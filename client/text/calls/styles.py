"""The ways in which models write calls: those that mlx-lm has a parser for, and DeepSeek's."""

# ruff: noqa: RUF001

import ast
import importlib
import pkgutil
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from deltafin.client.text.calls.blocks import CallBlock, Elements
from deltafin.client.text.calls.syntax import CALL, SECTION, TAGS, Notation, forgiven, section_id

NAME, ARGUMENTS = "\0name", "\0arguments"
"""Their places in a style's form."""
_JSON = f'{{"name": "{NAME}", "arguments": {ARGUMENTS}}}'
_MISTRAL_ARGUMENTS = "[ARGS]"


@dataclass(frozen=True)
class CallStyle:
    name: str
    start: str
    end: str
    notation: Notation = Notation.BLOCK
    block: CallBlock | None = None
    form: str = f"\n{_JSON}\n"
    """One call between the markers, as a grammar has it written."""
    separator: str | None = None
    """Between calls that share their markers. None if each has its own."""
    id_of: Callable[[str, int], str] | None = None
    """For a model that knows a call by an id of a certain shape."""
    example: str = ""
    """How to call, for templates that write past calls and leave the tools to a system message."""

    def as_in(self, text: str) -> "CallStyle":
        """Mistral's older models write a list of JSON objects after the same marker."""
        is_older = _MISTRAL_ARGUMENTS in self.form and _MISTRAL_ARGUMENTS not in text
        return replace(self, form=f"[{_JSON}]") if is_older else self


def _tagged(prefix: str) -> Elements:
    return Elements(f"<{prefix}arg_key>", f"<{prefix}arg_value>", f"</{prefix}arg_value>")


def _named(tag: str, has_cdata: bool = False) -> Elements:
    return Elements(f"<{tag} ", rf"<{tag} name=[^>\n]*>", f"</{tag}>", has_cdata)


_ELEMENTS = {
    "glm47": _tagged(""),
    "laguna": _tagged(""),
    "longcat": _tagged("longcat_"),
    "minimax_m2": _named("parameter"),
    "minicpm5": _named("param", has_cdata=True),
    "muse_spark": _named("atem:parameter"),
}
# The tuned families' reader takes these, and also mends their faults.
_TUNED = (
    CallStyle("json_tools", *TAGS, Notation.TAGGED),
    CallStyle("qwen3_coder", *TAGS, Notation.TAGGED),
    CallStyle(
        "kimi_k2",
        *SECTION,
        Notation.SECTION,
        form=f"{CALL[0]}functions.{NAME}:0{CALL[1]}{ARGUMENTS}{CALL[2]}",
        separator="",
        id_of=section_id,
    ),
)


@cache
def call_styles() -> dict[str, CallStyle]:
    """By the names that `tool_parser_type` has for them."""
    styles = {style.name: style for style in _TUNED}
    package = importlib.import_module("mlx_lm.tool_parsers")
    for name in sorted({each.name for each in pkgutil.iter_modules(package.__path__)} - {*styles}):
        module = importlib.import_module(f"{package.__name__}.{name}")
        markers = module.tool_call_start, module.tool_call_end
        parse = module.parse_tool_call
        parse = partial(_only_python, parse) if name == "pythonic" else parse
        block = CallBlock(*markers, parse, _ELEMENTS.get(name))
        styles[name] = CallStyle(name, *markers, block=block)
    # Mistral's templates refuse an id that has not nine letters or digits.
    styles["mistral"] = replace(
        styles["mistral"],
        form=NAME + _MISTRAL_ARGUMENTS + ARGUMENTS,
        id_of=lambda _, n: f"call{n:05}",
    )
    return styles | {style.name: style for style in _deepseek()}


def _only_python(parse: Callable[[str], Any], text: str) -> Any:
    """mlx-lm guesses at anything else, and may mix up the arguments of two calls."""
    # Python warns of an escape such as \d, in mlx-lm's parser too. The filter is for parsed text
    # alone, and stays, since `catch_warnings` is not safe across threads.
    warnings.filterwarnings("ignore", "invalid .*(escape|literal)", module="<unknown>")
    try:
        tree = ast.parse(text.strip(), mode="eval")
    except SyntaxError:  # Some templates teach line breaks within strings.
        tree = ast.parse(text := text.strip().replace("\n", "\\n"), mode="eval")
    if any(isinstance(node, ast.Call) and node.args for node in ast.walk(tree)):
        raise ValueError("not a call")
    return parse(text)


_BEGIN, _SEPARATOR, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_DSML = "｜DSML｜"


def _deepseek() -> list[CallStyle]:
    markers = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    forms = {
        "deepseek_v3": f"{_BEGIN}function{_SEPARATOR}{NAME}\n```json\n{ARGUMENTS}\n```{_END}",
        "deepseek_v31": f"{_BEGIN}{NAME}{_SEPARATOR}{ARGUMENTS}{_END}",
    }
    styles = []
    for name, form in forms.items():
        example = form.replace(NAME, "NAME").replace(ARGUMENTS, "ARGUMENTS").join(markers)
        block = CallBlock(*markers, _parser_of(form, forgiven))
        separator = "\n" if "\n" in form else ""
        styles.append(
            CallStyle(name, *markers, Notation.BLOCK, block, form, separator, None, example)
        )
    for name, gap, word in (
        ("v32", "", "function_calls"),
        ("v4", "", "tool_calls"),
        ("v41", " ", "calls"),
    ):
        tag = _DSML + gap
        markers = f"<{tag}{word}>", f"</{tag}{word}>"
        parse = _parser_of(f'<{tag}invoke name="{NAME}">{ARGUMENTS}</{tag}invoke>', _parameters)
        block = CallBlock(*markers, parse, _named(f"{tag}parameter"))
        styles.append(CallStyle(f"deepseek_{name}", *markers, block=block))
    return styles


def _parser_of(form: str, read: Callable[[str], Any]) -> Callable[[str], Any]:
    """For calls in that form, with nothing but blank space between them."""
    source = re.escape(form).replace(NAME, r"([^\s<>\"]+)").replace(ARGUMENTS, "(.*?)")
    pattern = re.compile(rf"\s*{source}\s*", re.DOTALL)

    def parse(text: str) -> list[dict[str, Any]]:
        calls, at = [], 0
        while at < len(text):
            if not (found := pattern.match(text, at)):
                raise ValueError("not a call")
            calls.append({"name": found[1], "arguments": read(found[2])})
            at = found.end()
        return calls

    return parse


def _parameters(text: str) -> dict[str, str]:
    return dict(re.findall(r'parameter name="([^"]*)"[^>]*>([^<]*)<', text))
