"""The rules on the source's layout that the import contracts cannot hold."""

import ast
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = "cli", "client", "daemon", "tiers", "warmer"
MOST_MODULES = 20


def modules(*folders):
    return [path.relative_to(ROOT) for name in folders for path in (ROOT / name).rglob("*.py")]


def nodes(path, kind):
    return [node for node in ast.walk(ast.parse((ROOT / path).read_text())) if type(node) is kind]


def test_no_folder_holds_more_than_twenty_modules():
    counts = Counter(path.parent for path in modules(*PACKAGES) if path.stem != "__init__")
    assert {folder: count for folder, count in counts.items() if count > MOST_MODULES} == {}


def test_no_class_name_is_defined_twice():
    counts = Counter(node.name for path in modules(*PACKAGES) for node in nodes(path, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


@pytest.mark.slow
def test_nothing_reaches_past_a_models_serving_interface():
    reaching = {
        str(path)
        for path in modules(*PACKAGES, "tests")
        for node in nodes(path, ast.Attribute)
        if node.attr in ("_engine", "_scheduler") and ast.unparse(node.value) != "self"
    }
    assert reaching == {"tests/support/internals.py"}


def test_each_folder_of_a_packages_tests_has_a_folder_in_the_source():
    folders = {path.parent for path in modules(*(f"tests/{name}" for name in PACKAGES))}
    strays = {folder for folder in folders if not (ROOT / folder.relative_to("tests")).is_dir()}
    assert strays == set()
