"""What callers need of a source is in its interface, and what differs by form is in the table."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PACKAGES = ("cli", "client", "daemon", "tiers", "warmer")


def nodes(packages):
    for path in sorted(path for package in packages for path in (ROOT / package).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            yield path.relative_to(ROOT).as_posix(), node


def names_in(node):
    return {getattr(part, "id", None) or getattr(part, "attr", None) for part in ast.walk(node)}


@pytest.mark.slow
def test_no_module_asks_which_class_a_source_is():
    every = list(nodes(PACKAGES))
    classes = [node for _, node in every if isinstance(node, ast.ClassDef)]
    sources = {each.name for each in classes if any("Source" in names_in(b) for b in each.bases)}
    assert sources >= {"FolderSource", "RepoSource", "DerivedSource", "HostedSource"}

    def tested_against(node):
        if isinstance(node, ast.Call) and names_in(node.func) & {"isinstance", "issubclass"}:
            return names_in(node.args[1])
        return names_in(node) if isinstance(node, ast.Compare | ast.MatchClass) else set()

    assert [(path, node.lineno) for path, node in every if tested_against(node) & sources] == []


def test_below_the_client_only_its_module_the_table_and_the_setting_name_int8():
    paths = {path for path, _ in nodes(("daemon", "tiers", "warmer", "client/store"))}
    naming = {p for p in paths if "int8" in (ROOT / p).read_text().lower().replace("uint8", "")}
    assert naming == {"tiers/catalog/int8.py", "tiers/sources/forms.py", "daemon/settings.py"}
