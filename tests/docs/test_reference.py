"""What the manual lists, names and links to is what the code has."""

import ast
import dataclasses
import inspect
import re
from collections import defaultdict

import pytest

from deltafin import client
from deltafin.daemon import settings
from support import manual
from support.manual import FLAG, PAGES, ROOT, nodes, rows, spans, text_of

COMMANDS = "docs/commands.md"
each_page = pytest.mark.parametrize("page", PAGES)


def test_the_commands_page_lists_exactly_the_commands_and_their_flags():
    listed = defaultdict(set)
    for heading, row in rows(COMMANDS):
        if "Command" in row:
            name = re.match(r"[a-z ]*[a-z]", text_of(row["Command"]))[0]
            listed[f"{heading} {name}"] |= set(FLAG.findall(text_of(row["Its own options"])))
        elif "Option" in row:
            for name in text_of(row["For"]).split(", ") if "For" in row else [heading]:
                listed[f"deltafin {name}"] |= set(FLAG.findall(text_of(row["Option"])))
    assert dict(listed) == dict(manual.commands())


def test_the_commands_page_lists_exactly_the_settings_and_variables():
    def column(title):
        return {span for _, row in rows(COMMANDS) if title in row for span in spans(row[title])}

    fields = {field.name for field in dataclasses.fields(settings.Settings)}
    assert column("Key") == fields - {"home", "warnings", "places"}
    others = {"DELTAFIN_HOME", "DELTAFIN_ROOT", "HF_TOKEN"}
    assert column("Variable") | column("Other variables") == {*settings._ALIASES, *others}
    for _, row in rows(COMMANDS):
        if "Sets" in row and (variable := text_of(row["Variable"])) != "DELTAFIN_ROOT":
            assert text_of(row["Sets"]) == settings._ALIASES[variable][0]


def test_the_library_page_has_every_public_name_and_keyword():
    page = " ".join(spans("docs/library.md"))
    assert [name for name in client.__all__ if name not in page] == []
    calls = client.load, client.status, client.Model.chat, client.Model.complete
    for call in (*calls, client.Model.score, client.ExpertStore.connect):
        shown = re.search(rf"\b{call.__name__}\(([^)]+)\)", page)[1]
        names = [name for name in inspect.signature(call).parameters if name != "self"]
        assert re.findall(r"(?:^|, )\**(\w+)", shown) == names


@each_page
def test_every_example_of_a_command_parses_even_if_it_cannot_run_here(page):
    for block in nodes(page, "fence"):
        for step in manual.steps(block) if block.info in ("sh", "console") else ():
            for words in manual.calls(step.command):
                manual.parse(words)


@each_page
def test_the_commands_and_variables_that_the_text_names_exist(page):
    for span in spans(page):
        words = span.split()
        if words[0] in manual.PROGRAMS:
            command, rest = manual.resolve(words)
            assert set(FLAG.findall(span)) <= {"--help", *manual.flags_of(command)}, span
            assert not (hasattr(command, "commands") and rest and rest[0].isalpha()), span
    known = {f"DELTAFIN_{name.upper()}" for name in (*settings._PARSERS, "home", "root")}
    named = re.findall(r"\b(?:DELTAFIN|K3)_(?!TEST_)[A-Z_]+", (ROOT / page).read_text())
    assert set(named) <= {*known, *settings._ALIASES}


@each_page
def test_every_link_leads_to_a_page_and_a_heading(page):
    for node in nodes(page, "link", "image"):
        address = node.attrs.get("href") or node.attrs["src"]
        if "://" not in address:
            name, _, anchor = address.partition("#")
            target = ((ROOT / page).parent / name).resolve() if name else ROOT / page
            assert target.exists(), address
            if anchor:
                headings = map(text_of, nodes(str(target.relative_to(ROOT)), "heading"))
                anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
                assert anchor in anchors, address


def test_the_map_of_the_code_has_every_folder_and_names_only_what_exists():
    mapped = set()
    for heading, row in rows("docs/architecture.md"):
        if "Folder" in row:
            package = ROOT / heading.partition(":")[0]
            places = [package / name for name in spans(row["Folder"])]
            assert all(place.exists() for place in places), places
            inner = [name for name in spans(row["Holds"]) if name.endswith((".py", "/"))]
            for name in inner:
                found = {each / name for each in (*places, package) if (each / name).exists()}
                assert found, name
                mapped |= found
            mapped |= set(places)
    packages = [ROOT / name for name in ("cli", "client", "daemon", "tiers", "warmer")]
    folders = {path.parent for package in packages for path in package.glob("*/**/__init__.py")}
    assert folders <= mapped


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= {node.attrs["href"] for node in nodes("README.md", "link")}


def test_the_messages_that_the_manual_quotes_are_in_the_source():
    packages = ("cli", "client", "daemon", "tiers", "warmer")
    trees = (ast.parse(path.read_text()) for p in packages for path in (ROOT / p).rglob("*.py"))
    constants = (node for tree in trees for node in ast.walk(tree) if type(node) is ast.Constant)
    source = "\n".join(node.value for node in constants if isinstance(node.value, str))
    cells = (row["Message"] for page in PAGES for _, row in rows(page) if "Message" in row)
    quoted = [part for cell in cells for span in spans(cell) for part in span.split("…")]
    assert quoted and [part for part in quoted if part.strip() not in source] == []
