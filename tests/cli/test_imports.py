"""What `status`, `--help` and a client's daemon may import, which is what keeps them quick."""

import os
import re
import signal
import subprocess

import pytest
import typer

from deltafin.cli import entry
from deltafin.cli.deltafin import app
from deltafin.client import ExpertStore
from deltafin.client.control.launch import ask_daemon, start_daemon, stop_daemon
from support.running import run

HEAVY = {"mlx", "mlx_lm", "rich", "huggingface_hub", "urllib3", "fastapi", "tokenizers"}
PARSER = {"typer", "pydantic"}


def imported(*arguments):
    result = run(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 0, result.stderr
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "deltafin.cli.entry" in modules
    return {module.partition(".")[0] for module in modules}


@pytest.mark.parametrize("name", ["deltafin", "deltafind"])
def test_help_imports_nothing_that_does_the_work(home, name):
    assert not imported(name, "--help") & {*HEAVY, "numpy", "zmq", "msgspec", "psutil"}


@pytest.mark.slow
def test_status_imports_neither_a_model_s_libraries_nor_the_parser(home, tiny_granite):
    assert not imported("deltafin", "status") & {*HEAVY, *PARSER, "zmq"}
    with ExpertStore.connect(tiny_granite):
        assert not imported("deltafin", "status", "--json") & {*HEAVY, *PARSER}
        assert not imported("deltafind", "status") & {*HEAVY, *PARSER, "numpy"}


@pytest.mark.parametrize("name", ["deltafin", "deltafind"])
def test_status_does_the_same_with_and_without_the_parser(home, name):
    def both(*flags, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        quick, parsed = (
            # The free room changes meanwhile.
            (done.returncode, re.sub(r"[\d.]+", "0", done.stdout or ""), done.stderr)
            for end in ([], ["--"])
            for done in [run(name, "status", *flags, *end, capture_output=False, **options)]
        )
        assert quick == parsed
        return quick

    assert both("--json")[1].startswith('{"daemon": null')
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as unread:
        assert both(stdout=unread) == (1, "", "")


@pytest.mark.parametrize("on_demand", [False, True])
def test_a_clients_daemon_starts_without_the_parser_and_collects_its_garbage(
    home, tmp_path, monkeypatch, on_demand
):
    (tmp_path / "sitecustomize.py").write_text(
        "import gc, os, sys\n"
        "def leave(status, real=os._exit):\n"
        f"    with open({str(tmp_path / 'told')!r}, 'w') as file:\n"
        "        print(gc.isenabled(), *sys.modules, file=file)\n"
        "    real(status)\n"
        "os._exit = leave\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    start_daemon(home, 50_000_000, on_demand)
    assert ask_daemon(home).memory_setting == 50_000_000
    stop_daemon(home)
    collects, *modules = (tmp_path / "told").read_text().split()
    assert collects == "True" and "zmq" in modules and not PARSER & set(modules)


def test_a_daemon_that_starts_without_the_parser_leaves_when_idle_and_explains_a_bad_size(home):
    start = "deltafind", "start", "--quiet", "--memory"
    assert run(*start, "auto", "--exit-after", 0).returncode == 0
    quick, parsed = (run(*start, "much", *end) for end in ([], ["--"]))
    assert (quick.returncode, quick.stderr) == (1, parsed.stderr) and "much" in quick.stderr


@pytest.mark.parametrize(
    ("given", "meanwhile"),
    [(signal.default_int_handler, signal.SIG_DFL), (signal.SIG_IGN, signal.SIG_IGN)],
)
def test_ctrl_c_ends_the_first_imports_unless_it_is_ignored(monkeypatch, given, meanwhile):
    before = signal.signal(signal.SIGINT, given)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(
                entry.importlib, "import_module", lambda _: signal.getsignal(signal.SIGINT)
            )
            assert entry._imported("anything") is meanwhile
        assert signal.getsignal(signal.SIGINT) is given
    finally:
        signal.signal(signal.SIGINT, before)


def test_each_command_is_in_the_module_of_its_name():
    for name, command in typer.main.get_command(app).commands.items():
        first = command if command.callback else next(iter(command.commands.values()))
        assert first.callback.__module__.removesuffix("_") == f"deltafin.cli.commands.{name}"
