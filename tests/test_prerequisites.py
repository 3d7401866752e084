"""Runs the prerequisite check on made-up machines, whose PATH holds only stand-in commands."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "scripts" / "check_prerequisites.sh"


def python(version="3.12", *, headers=True, venv=True, machine="arm64"):
    return f"""case $2 in
        *version_info*) echo {version} ;;
        *Python.h*) exit {int(not headers)} ;;
        *ensurepip*) exit {int(not venv)} ;;
        *machine*) echo {machine} ;;
    esac"""


LINUX = {"uname": "echo Linux", "getconf": "echo glibc 2.35", "cc": "", "python3": python()}
MAC = LINUX | {"uname": "echo Darwin", "sw_vers": "echo 14.0", "sysctl": "echo 1", "getconf": None}


@pytest.fixture
def check(tmp_path):
    def run(commands, **environment):
        for name, body in commands.items():
            if body is not None:
                (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
                (tmp_path / name).chmod(0o755)
        environment["PATH"] = str(tmp_path)
        return subprocess.run(["/bin/sh", SCRIPT], env=environment, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("machine", [LINUX, MAC, MAC | {"sw_vers": "echo 26.1.2"}])
def test_a_complete_machine_gets_only_the_name_of_its_python(check, machine):
    result = check(machine)
    assert (result.returncode, result.stdout, result.stderr) == (0, "python3\n", "")


@pytest.mark.parametrize(
    ("machine", "named", "remedy"),
    [
        (LINUX | {"python3": None}, "python3 was not found", "PYTHON="),
        (LINUX | {"python3": python("3.9")}, "3.11 or later: python3 is 3.9", "PYTHON="),
        (LINUX | {"python3": python(headers=False)}, "Python.h", "python3.12-dev"),
        (LINUX | {"python3": python(venv=False)}, "ensurepip", "python3.12-venv"),
        (LINUX | {"cc": None}, "C compiler", "build-essential"),
        (LINUX | {"getconf": "echo glibc 2.31"}, "has glibc 2.31", "Debian 12"),
        (LINUX | {"getconf": "exit 1"}, "glibc 2.35", "Debian 12"),
        (LINUX | {"uname": "echo FreeBSD"}, "macOS or Linux", "WSL"),
        (MAC | {"cc": "exit 1"}, "C compiler", "xcode-select --install"),
        (MAC | {"sw_vers": "echo 13.6.1"}, "macOS 14", "Update"),
        (MAC | {"sysctl": "exit 1"}, "Intel Mac", "M-series"),
        (MAC | {"python3": python(machine="x86_64")}, "Rosetta", "PYTHON="),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_missing_prerequisite_is_named_with_its_remedy(check, machine, named, remedy):
    result = check(machine)
    assert result.returncode == 1
    _, problem, advice = result.stderr.splitlines()
    assert named in problem
    assert remedy in advice


def test_everything_missing_is_named_in_one_run(check):
    bare = python(headers=False, venv=False)
    result = check(LINUX | {"python3": bare, "cc": None, "getconf": "echo glibc 2.28"})
    for named in ("Python.h", "ensurepip", "C compiler", "glibc 2.35"):
        assert named in result.stderr


def test_a_newer_python_is_found_beside_an_old_python3(check):
    result = check(LINUX | {"python3": python("3.10"), "python3.13": python("3.13")})
    assert result.stdout == "python3.13\n"


def test_a_python_named_by_the_user_is_never_swapped_for_another(check):
    result = check(LINUX | {"mine": python("3.10")}, PYTHON="mine")
    assert "mine is 3.10" in result.stderr


def test_uv_makes_venv_and_ensurepip_unnecessary(check):
    assert check(LINUX | {"python3": python(venv=False), "uv": ""}).returncode == 0


def test_the_python_that_runs_the_tests_passes(check):
    real = f'exec {shlex.quote(sys.executable)} "$@"'
    result = check(LINUX | {"python3": real, "uv": ""})
    assert (result.returncode, result.stderr) == (0, "")
