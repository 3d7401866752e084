"""Stands for somebody who types in the manual's examples, on a machine made of one folder."""

import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from typer.testing import CliRunner

from deltafin.cli.deltafin import app
from deltafin.client.control.launch import stop_daemon
from deltafin.client.control.server_launch import stop_server
from deltafin.tiers.home import Home
from support import manual
from support.manual import Step
from support.pools import free_ports
from support.running import BIN, wait_until


class Reader:
    """Each host that a prompt names has a home of its own, and all are on loopback."""

    def __init__(self, folder: Path, home: Home):
        self.folder, self.home = folder, home
        self._port = free_ports(2)
        self._key = ""
        self._children: list[subprocess.Popen] = []
        (folder / ".venv").symlink_to(sys.prefix)

    def close(self) -> None:
        for child in self._children:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
                child.wait()
        for lock in self.folder.glob("**/run"):
            stop_server(Home(lock.parent))
            stop_daemon(Home(lock.parent))

    def local(self, text: str) -> str:
        """The text with this machine's volumes, hosts, ports and keys."""
        text = text.replace("--model M ", "--model owner/name ")
        text = text.replace("/Volumes/", f"{self.folder}/Volumes/")
        text = text.replace("127.0.0.1:8000", f"127.0.0.1:{self._port}")
        text = re.sub(r"tcp://[\w.*]+:7433", f"tcp://127.0.0.1:{self._port + 1}", text)
        # A page abbreviates a key, which the command before has printed.
        return re.sub(r"\b[0-9a-f]{4}…[0-9a-f]{4}\b", self._key, text)

    def type(self, step: Step) -> str:
        """Gives the standard output of a command that has succeeded."""
        command = self.local(step.command)
        words, calls = shlex.split(command, comments=True), list(manual.calls(command))
        typed = "Hello" * any(manual.parse(call).get("prompt", "") is None for call in calls)
        is_server = any(call[1] == "serve" for call in calls)
        home = {"DELTAFIN_HOME": str(self.folder / step.host if step.host else self.home.root)}
        if words[0] == "deltafin" and calls == [words] and not is_server:
            # It needs no shell, and in this process MLX is imported only once.
            result = CliRunner().invoke(app, words[1:], typed, home, catch_exceptions=False)
            code, out, err = result.exit_code, result.stdout, result.stderr
        else:
            code, out, err = self._in_a_shell(command, typed, home, is_server)
        said, report = out + err, f"{step.command}\n{out}{err}"
        # `mlx.launch` and `curl` exit with 0 whatever happens.
        assert not code and not re.search(r'\[WARN\]|"error": ?\{|has no effect', said), report
        assert _shape(step.shown) in _shape(said), report
        self._key = next(iter(re.findall(r"\b[0-9a-f]{64}\b", said)), self._key)
        return out

    def _in_a_shell(self, command: str, typed: str, variables: dict[str, str], is_server: bool):
        """A server is left running, as if in another terminal."""
        if is_server:
            command = command.replace(" serve", f" serve --port {self._port}")
        command = command.replace("mlx.launch ", f"mlx.launch -p {free_ports(4)} ")
        out, err = (self.folder / f"{name}{len(self._children)}" for name in ("out", "err"))
        with out.open("w") as stdout, err.open("w") as stderr:
            child = subprocess.Popen(
                ["bash", "-o", "pipefail", "-c", command],
                env=os.environ | variables | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"},
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        self._children.append(child)
        if is_server:
            wait_until(lambda: child.poll() is not None or "Serving" in err.read_text(), 120)
        else:
            child.communicate(typed.encode(), timeout=120)
        return child.poll(), out.read_text(), err.read_text()


def _shape(output: str) -> str:
    """Without what differs between machines: addresses, keys and names."""
    output = re.sub(r"tcp://\S+:\d+|--name \S+|[0-9a-f…]{9,}", "_", output)
    return " ".join(output.split())
