"""Finds a model's Jinja chat template and renders it in a sandbox, as transformers does."""

import copy
import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from deltafin.client.text.tokenizers import files
from deltafin.client.text.tokenizers.files import CONFIG, malformed
from deltafin.tiers.errors import InputError, ModelError

_PROCESSORS = "chat_template.json"
"""Where transformers used to save the template of a model that also takes images."""


class Template:
    """One compiled template, with the special tokens that it may name."""

    def __init__(self, path: Path, source: str, special_tokens: dict[str, Any]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _tojson
        environment.globals.update(strftime_now=_strftime_now, raise_exception=_refuse)
        try:
            names = {name.name for name in environment.parse(source).find_all(nodes.Name)}
            self._compiled = environment.from_string(source)
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            raise malformed(path, f"its chat template does not compile: {error}") from error
        self._path, self.source, self.names = path, source, names
        self._variables: dict[str, Any] = {"documents": None} | special_tokens
        self._reserved = {*special_tokens, *environment.globals}
        self.opens_reply = True
        self.renders_tools = "tools" in names
        self.renders_calls = "tool_calls" in source

    def having(self, variables: dict[str, Any], opens_reply: bool) -> "Template":
        """With a request's own, which replace none of the template's tokens and functions."""
        other = copy.copy(self)
        own = {name: value for name, value in variables.items() if name not in self._reserved}
        other._variables, other.opens_reply = self._variables | own, opens_reply
        return other

    def render(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]], **options: object
    ) -> str:
        """The conversation, followed by the generation prompt if it `opens_reply`."""
        try:
            return self._write(messages, tools, self._variables | options)
        except SecurityError as error:
            raise malformed(self._path, f"its chat template is unsafe: {error}") from error
        except Exception as error:  # A template is a program, and can fail in any way.
            cause = " ".join(str(error).split()).rstrip(".")
            raise InputError(
                f"The model's chat template rejects this request ({cause}); "
                "change the messages or tools to suit it."
            ) from error

    def _write(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]], variables: dict[str, Any]
    ) -> str:
        return self._compiled.render(
            variables,
            messages=messages,
            tools=tools or None,
            add_generation_prompt=self.opens_reply,
        )


class NoTemplateError(ModelError):
    """The folder has none."""


def load_template(folder: Path, with_tools: bool) -> Template:
    """The folder's template, preferring one made for tools if the request has any."""
    config = files.read_object(folder / CONFIG) if files.is_present(folder / CONFIG) else {}
    special_tokens = files.special_tokens(folder)
    if files.is_present(path := folder / "chat_template.jinja"):
        return Template(path, files.read_text(path), special_tokens)
    path = folder / CONFIG
    if not config.get("chat_template") and files.is_present(folder / _PROCESSORS):
        config = files.read_object(path := folder / _PROCESSORS)
    inline = _inline_templates(path, config.get("chat_template"))
    for name in ("tool_use", "default") if with_tools else ("default",):
        if name in inline:
            return Template(path, inline[name], special_tokens)
    raise NoTemplateError(
        f"{folder} has no chat template; send a raw prompt, or add a chat_template.jinja to it."
    )


def _inline_templates(path: Path, value: Any) -> dict[str, str]:
    if not value:
        return {}
    if isinstance(value, str):
        return {"default": value}
    try:
        templates = {entry["name"]: entry["template"] for entry in value}
    except (KeyError, TypeError):
        templates = {}
    if not templates or not all(isinstance(source, str) for source in templates.values()):
        raise malformed(path, "chat_template is neither a string nor a list of named templates")
    return templates


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _tojson(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    # Jinja's own filter sorts keys and escapes HTML, which no model saw in training.
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _strftime_now(layout: str) -> str:
    return datetime.now().strftime(layout)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
