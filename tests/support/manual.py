"""Reads the manual's pages, and the commands' own account of their flags."""

import functools
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import typer.main
from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from deltafin.cli import deltafin, deltafind

ROOT = Path(__file__).resolve().parents[2]
PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md")),
]
PROGRAMS = {
    "deltafin": typer.main.get_command(deltafin.app),
    "deltafind": typer.main.get_command(deltafind.app),
}
FLAG = re.compile(r"(?<![\w-])--?[a-z][a-z0-9-]*")


@dataclass(frozen=True)
class Step:
    """A shell command, with the host that its prompt names and the output that the page shows."""

    command: str
    host: str = ""
    shown: str = ""


@functools.cache
def tree(page: str) -> SyntaxTreeNode:
    return SyntaxTreeNode(MarkdownIt().enable("table").parse((ROOT / page).read_text()))


def nodes(within: str | SyntaxTreeNode, *kinds: str) -> list[SyntaxTreeNode]:
    top = tree(within) if isinstance(within, str) else within
    return [node for node in top.walk() if node.type in kinds]


def text_of(node: SyntaxTreeNode) -> str:
    return "".join(part.content for part in nodes(node, "text", "code_inline"))


def spans(within: str | SyntaxTreeNode) -> list[str]:
    return [node.content for node in nodes(within, "code_inline")]


def rows(page: str) -> Iterator[tuple[str, dict[str, SyntaxTreeNode]]]:
    """Each table's rows: the heading above, and the cells by their columns' titles."""
    heading = ""
    for node in nodes(page, "heading", "table"):
        if node.type == "heading":
            heading = text_of(node)
            continue
        titles, *body = (row.children for row in nodes(node, "tr"))
        yield from ((heading, dict(zip(map(text_of, titles), row, strict=True))) for row in body)


def steps(block: SyntaxTreeNode) -> list[Step]:
    """Of a block marked `sh`, or `console` if it has prompts and output."""
    text = block.content.replace("\\\n", " ")
    if block.info == "sh":
        return [Step(line) for line in text.splitlines() if shlex.split(line, comments=True)]
    before, *parts = re.split(r"^(\w*)\$ (.*)\n", text, flags=re.MULTILINE)
    assert parts and not before, f"A console block begins with a prompt:\n{text}"
    return [Step(c, h, s.strip()) for h, c, s in zip(*[iter(parts)] * 3, strict=True)]


def calls(command: str) -> Iterator[list[str]]:
    """The words of each use of the two programs, also inside `bash -c` or behind a launcher."""
    words = shlex.split(command.replace('"$(which deltafin)"', "deltafin"), comments=True)
    for place, word in enumerate(words):
        if words[place - 1] == "-c":
            yield from calls(word)
        elif Path(word).name in PROGRAMS and (word in PROGRAMS or "bin/" in word):
            rest = words[place + 1 :]
            end = next((n for n, w in enumerate(rest) if w in ("|", "&", "&&", ">", "<")), None)
            yield [Path(word).name, *rest[:end]]


def resolve(words: list[str]):
    """The command that these words name, and the words that are left for it."""
    command, rest = PROGRAMS[words[0]], words[1:]
    while rest and rest[0] in getattr(command, "commands", {}):
        command, rest = command.commands[rest[0]], rest[1:]
    return command, rest


def parse(words: list[str]) -> dict:
    """The arguments as the command would get them. Nothing is run."""
    command, rest = resolve(words)
    context = command.make_context(" ".join(words), list(rest))
    is_group = hasattr(command, "commands")
    assert not (is_group and rest and not FLAG.match(rest[0])), f"No such command: {words}"
    return context.params


def flags_of(command) -> set[str]:
    options = (each for each in command.params if each.param_type_name == "option")
    return {flag for option in options if not option.hidden for flag in option.opts}


def commands() -> Iterator[tuple[str, set[str]]]:
    """All that can be run, such as `deltafin drives add`, each with its flags."""

    def below(name, command):
        if getattr(command, "invoke_without_command", True):
            yield name, flags_of(command)
        for word, each in getattr(command, "commands", {}).items():
            yield from below(f"{name} {word}", each)

    for program, command in PROGRAMS.items():
        yield from below(program, command)
