"""The launchd agent and the systemd unit, as their own parsers read them."""

import os
import plistlib
import re
import shutil
import subprocess
import sys
from importlib import metadata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deltafin.client.control import service_files
from deltafin.client.control.service_files import Definition, needed_variables
from deltafin.daemon.protocol import find_daemon
from deltafin.daemon.protocol.address import RELEASE
from deltafin.tiers.errors import InputError
from deltafin.tiers.home import Home
from support.running import run, started, wait_until

ODD = "Café 100% %h $HOME ${X} <&> ;"


@pytest.fixture
def odd_home(home, tmp_path, monkeypatch):
    odd = Home(tmp_path / ODD / "home")
    monkeypatch.setenv("DELTAFIN_HOME", str(odd.root))
    monkeypatch.setenv("HOME", str(tmp_path / ODD))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:9")
    return odd


def test_the_agent_starts_the_daemon_in_an_empty_environment(odd_home, tmp_path):
    text = run("deltafind", "install", "--print", "launchd", text=False).stdout
    assert not (tmp_path / ODD).exists()
    assert b"hf_secret" not in text
    agent = plistlib.loads(text)
    assert (agent["KeepAlive"], agent["ProcessType"]) == ({"SuccessfulExit": False}, "Interactive")
    assert agent["EnvironmentVariables"]["https_proxy"] == "http://127.0.0.1:9"
    assert not agent["StandardErrorPath"].startswith(str(odd_home.root))
    odd_home.prepare()
    with started(agent["ProgramArguments"], env=agent["EnvironmentVariables"], cwd="/") as daemon:
        assert wait_until(lambda: find_daemon(odd_home)).pid == daemon.pid
        daemon.terminate()
        assert daemon.wait(30) == 0
    with open(agent["StandardErrorPath"]) as log:  # noqa: PTH123
        assert log.read().endswith("Stopped\n")


def _verify(text, folder):
    """What systemd makes of a unit: its command and its variables."""
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is missing.")
    (folder / "test.service").write_text(text)
    command = ["systemd-analyze", "--user", "--man=no", "verify", folder / "test.service"]
    environment = os.environ | {"XDG_RUNTIME_DIR": str(folder)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    environment["SYSTEMD_LOG_LEVEL"] = "debug"
    dump = subprocess.run(command, env=environment, capture_output=True, text=True).stdout
    (line,) = re.findall(r"Command Line: (.*)", dump)
    # It prints the command for a shell.
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {line}"], text=True).splitlines()
    return words, re.findall(r"\tEnvironment: (.*)", dump)


def test_the_unit_passes_systemd_analyze(odd_home, tmp_path):
    text = run("deltafind", "install", "--print", "systemd").stdout
    assert "hf_secret" not in text
    words, variables = _verify(text, tmp_path)
    assert words[0] == sys.executable and "start" in words
    assert words[-1].startswith(str(tmp_path / ODD))
    assert f"DELTAFIN_HOME={odd_home.root}" in variables


def test_the_servers_unit_passes_too_and_holds_no_key(odd_home, tmp_path, monkeypatch):
    monkeypatch.setenv("DELTAFIN_API_KEY", "key_secret")
    text = run("deltafind", "install", "--serve", "--print", "systemd").stdout
    assert "_secret" not in text and re.search(r"^After=deltafind-\w+\.service$", text, re.M)
    words, variables = _verify(text, tmp_path)
    assert words[-3:-1] == ["serve", "--service-log"]
    assert f"DELTAFIN_HOME={odd_home.root}" in variables


@pytest.mark.parametrize("folder", [ODD, 'Zoë\'s "own" \\ folder'])
def test_systemd_reads_an_odd_program_and_arguments_as_they_were_meant(tmp_path, folder):
    program = tmp_path / folder / "echo"
    program.parent.mkdir()
    program.write_text('#!/bin/sh\nprintf "%s|" "$@"\n')
    program.chmod(0o755)
    command = [str(program), folder, ";"]
    text = service_files.unit_text(Definition("test", command, {"A": folder}, tmp_path))
    words, variables = _verify(text, tmp_path)
    assert subprocess.check_output(words, text=True) == f"{folder}|;|"
    assert variables == [f"A={folder}"]


@given(st.lists(st.text(" a/é%$'\"\\;#&<:", min_size=1), min_size=1, max_size=3))
def test_any_command_reads_back_from_either_file(command):
    definition = Definition("test", command, {}, "log")
    assert service_files.unit_command(service_files.unit_text(definition)) == command
    assert service_files.agent_command(service_files.agent_text(definition)) == command


def test_what_a_file_cannot_hold_is_refused_without_showing_a_value():
    for value in ("http://me:secret@proxy\nExecStart=x", "secret\udcff"):
        with pytest.raises(InputError, match=r"^https_proxy has a control") as refusal:
            Definition("test", ["x"], {"https_proxy": value}, "log")
        assert "secret" not in str(refusal.value)


def test_only_needed_variables_pass_and_their_paths_are_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shell = {"SSL_CERT_FILE": "ca.pem", "PYTHONPATH": "a::/b", "NO_PROXY": "*", "HTTP_PROXY": ""}
    shell |= {"HF_TOKEN": "x", "HUGGING_FACE_HUB_TOKEN": "x", "AWS_SECRET_ACCESS_KEY": "x"}
    assert needed_variables(shell) == {
        "SSL_CERT_FILE": f"{tmp_path}/ca.pem",
        "PYTHONPATH": f"{tmp_path}/a:/b",
        "NO_PROXY": "*",
    }


def test_the_services_log_rotates_and_takes_standard_error_along(tmp_path):
    program = """if True:
        import logging, os, sys
        from deltafin.daemon import logs
        logs.LOG_BYTES = 1000
        with logs.logging_to(logs.StandardErrorLog(sys.argv[1])):
            for _ in range(100):
                logging.getLogger("deltafin").info("x" * 100)
            os.write(2, b"last words")
    """
    subprocess.run([sys.executable, "-c", program, tmp_path / "log"], check=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log", "log.1", "log.2"]
    assert all(path.stat().st_size < 1100 for path in tmp_path.iterdir())
    assert (tmp_path / "log").read_text().endswith("last words")


def test_the_release_is_the_packages_version():
    assert metadata.version("deltafin") == RELEASE
