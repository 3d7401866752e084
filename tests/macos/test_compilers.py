"""The C modules built for Apple silicon, and the source's types as they are on macOS."""

import runpy
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from support.metal_compiler import ZIG

ROOT = Path(__file__).parents[2]
MACH_O_FOR_ARM64 = bytes.fromhex("cffaedfe0c000001")

pytestmark = pytest.mark.slow


@pytest.fixture
def extensions(monkeypatch):
    monkeypatch.chdir(ROOT)
    with mock.patch("setuptools.setup") as setup:
        runpy.run_path("setup.py")
    return {each.name.rpartition(".")[2]: each for each in setup.call_args.kwargs["ext_modules"]}


def cross_compile(extension, sources, target):
    line = [*ZIG, "cc", "-target", "aarch64-macos.14.0", "-shared", "-undefined", "dynamic_lookup"]
    line += [f"-I{sysconfig.get_path('include')}", *extension.extra_compile_args]
    line += [f"-D{name}={value}" for name, value in extension.define_macros]
    return subprocess.run([*line, *sources, "-o", target], capture_output=True, text=True)


def test_every_module_links_as_mach_o(extensions, tmp_path):
    def build(name):
        done = cross_compile(extensions[name], extensions[name].sources, tmp_path / f"{name}.so")
        assert done.returncode == 0, done.stderr
        return (tmp_path / f"{name}.so").read_bytes()

    with ThreadPoolExecutor() as threads:
        built = dict(zip(extensions, threads.map(build, extensions), strict=True))
    for name, code in built.items():
        assert code.startswith(MACH_O_FOR_ARM64) and f"_PyInit_{name}".encode() in code
    assert b"_setiopolicy_np" not in built["_readers"]  # It would strip the class.
    assert b"_pthread_set_qos_class_self_np" in built["_readers"]
    assert b"_pthread_attr_set_qos_class_np" in built["_native"]


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("#define st_mtim st_mtimespec", "", "st_mtim"),
        ("fcntl(file, F_NOCACHE, 1)", "posix_fadvise(file, 0, 0, 4)", "posix_fadvise"),
        ("PyList_Size(moves)", "PyList_GET_SIZE(moves)", "PyList_GET_SIZE"),
    ],
    ids=["a Linux field", "a Linux call", "outside the stable ABI"],
)
def test_the_cross_compiler_catches_a_planted_fault(extensions, tmp_path, right, wrong, words):
    (source,) = extensions["_readers"].sources
    (planted := tmp_path / "readers.c").write_text(Path(source).read_text().replace(right, wrong))
    done = cross_compile(extensions["_readers"], [planted], tmp_path / "readers.so")
    assert done.returncode and words in done.stderr


def test_mypy_for_darwin_catches_a_planted_fault(tmp_path):
    assert "mypy --platform darwin" in (ROOT / "Makefile").read_text()
    path = Path(shutil.copy(ROOT / "tiers/system/files.py", tmp_path))

    def complaints():
        line = [sys.executable, "-m", "mypy", "--platform", "darwin", "--follow-imports=skip"]
        line += ["--ignore-missing-imports", path.name]
        return subprocess.run(line, cwd=tmp_path, capture_output=True, text=True).stdout

    assert "POSIX_FADV_DONTNEED" not in complaints()
    path.write_text(path.read_text().replace('sys.platform == "linux"', "hasattr(os, 'x')"))
    assert "POSIX_FADV_DONTNEED" in complaints()
