"""Lists what the release's manual documents, and what the comparison has used."""

import ast
import json
import keyword
import re
from pathlib import Path

from compatibility.user import PROGRAMS
from support.manual import FLAG, nodes, rows, spans, text_of

# The library page's code spans that name nothing that a program can call, pass or read.
NOT_THE_LIBRARY = {
    *("deltafin", "deltafin.client", "deltafin status --json", "with", "uint16", "mx.compile"),
    *("MLX_ENABLE_TF32=0", "MLX_USE_CUDA_GRAPHS"),
}


def documented(source: Path) -> dict[str, set[str]]:
    commands, server = (str(source / f"docs/{name}.md") for name in ("commands", "server"))
    fields = _column(server, "Field") - {"usage"} | {"reasoning_effort"}  # `usage` is an output.
    return {
        "commands and flags": _commands(commands),
        "settings": _column(commands, "Key"),
        "variables": _column(commands, "Variable") | _column(commands, "Other variables"),
        "routes": _column(server, "Route"),
        "fields": {re.match(r"\w+", field)[0] for field in fields},
        "library": _library(str(source / "docs/library.md"), commands),
    }


def used(log: list[list[str]], commands: set[str]) -> dict[str, set[str]]:
    """`log` is a `User.used`, and `commands` are the documented commands and flags."""
    found, commands = set(), {name for name in commands if not FLAG.search(name)}
    for words in log:
        beginnings = (" ".join(words[:count]) for count in (3, 2, 1))
        if name := next((name for name in beginnings if name in commands), None):
            found |= {name, *(f"{name} {word}" for word in words if FLAG.fullmatch(word))}
    kinds = ("setting", "variable", "route", "field")
    named = {f"{kind}s": {words[1] for words in log if words[0] == kind} for kind in kinds}
    return named | {"commands and flags": found, "library": _names_in(PROGRAMS / "library.py")}


def _column(page: str, title: str) -> set[str]:
    return {span for _, row in rows(page) if title in row for span in spans(row[title])}


def _commands(page: str) -> set[str]:
    """Such as `deltafin drives list` and `deltafin drives list --json`."""
    found = {f"deltafin{d}{flag}" for d in ("", "d") for flag in ("", " --help", " --version")}
    for heading, row in rows(page):
        if "Command" in row:
            names = [f"{heading} {re.match(r'[a-z ]*[a-z]', text_of(row['Command']))[0]}"]
            flags = FLAG.findall(text_of(row["Its own options"]))
        elif "Option" in row:
            takers = text_of(row["For"]).split(", ") if "For" in row else [heading]
            names, flags = (
                [f"deltafin {each}" for each in takers],
                FLAG.findall(text_of(row["Option"])),
            )
        else:
            continue
        found |= {*names, *(f"{name} {flag}" for name in names for flag in flags)}
    return found


def _library(page: str, commands_page: str) -> set[str]:
    """Names such as `finish`, and parameters such as `load(memory)`."""
    decoding = {span.partition("=")[0] for span in _column(page, "Decoding option")}
    found = set()
    for span in set(spans(page)) - NOT_THE_LIBRARY:
        head, _, parameters = span.partition("(")
        *owners, name = head.partition("=")[0].split(".")
        names = set(re.findall(r"(?:^|, )\**(\w+)", parameters))
        names = names - {"decoding"} | decoding if "decoding" in names else names
        found |= {*owners, name, *(f"{name}({each})" for each in names)}
    for block in nodes(page, "fence"):
        calls = (n for n in ast.walk(ast.parse(block.content)) if isinstance(n, ast.Call))
        found |= {name for call in calls for name in _parameters(call)}
    # A reply's attributes are the keys of the commands' JSON.
    (answer,) = (json.loads(b.content) for b in nodes(commands_page, "fence") if b.info == "json")
    found |= {*answer, *answer["stats"]}
    return {name for name in found if not keyword.iskeyword(name) and name != "print(end)"}


def _parameters(call: ast.Call) -> set[str]:
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
    return {f"{name}({each.arg})" for each in call.keywords if each.arg}


def _names_in(program: Path) -> set[str]:
    found = set()
    for node in ast.walk(ast.parse(program.read_text())):
        match node:
            case ast.Name(id=name) | ast.Attribute(attr=name) | ast.keyword(arg=name):
                found.add(name)
            case ast.Call():
                found |= _parameters(node)
            case ast.FunctionDef(name=name):
                found |= {name, *(f"{name}({each.arg})" for each in node.args.args)}
    return found
