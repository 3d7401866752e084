"""Only `kernels` knows which back end runs. import-linter checks the imports that it can see."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
NAME = r"""["'](native|mlx)["']"""
TELLING = re.compile(
    rf"""
    \b_native\b                                     # An extension module, which it cannot see.
    | ([=!]=|\bin|startswith\(|\bcase)\s*\(?{NAME} | {NAME}\s*([=!]=|in\b)
    | backend\.(name|description)(\s*([=!]=|in\b|not\b)|\.\w+\()
    | (isinstance|type|hasattr)\([\w.]*backend\b
    """,
    re.VERBOSE,
)


@pytest.mark.parametrize(
    "line",
    [
        "from deltafin.client.kernels import _native",
        'if backend != "native":',
        "if self.backend.name in NAMES:",
        'machine["back end"].startswith("mlx")',
        "isinstance(runtime.backend, kind)",
    ],
)
def test_a_line_that_tells_back_ends_apart_is_noticed(line):
    assert TELLING.search(line)


def test_no_module_outside_the_kernels_tells_back_ends_apart():
    paths = [path for package in ("cli", "client") for path in (ROOT / package).rglob("*.py")]
    assert len(paths) > 100
    found = [
        f"{path.relative_to(ROOT)}: {line.strip()}"
        for path in paths
        if path.parent.name != "kernels"
        for line in path.read_text().splitlines()
        if TELLING.search(line)
    ]
    assert found == []
