"""Starts a pool on loopback, with a home for each host."""

import contextlib
import json
import os
import random
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

from deltafin.client.control.launch import stop_daemon
from deltafin.tiers.home import Home
from support.running import BIN

TESTS = Path(__file__).resolve().parents[1]
TRACER = [sys.executable, "-m", "support.pool_tracer"]


def host_with(faults: str, *arguments) -> list:
    return [sys.executable, "-m", "support.pool_host", faults, *arguments]


def free_ports(count: int) -> int:
    """The first of so many in a row, below those that the system hands out."""
    while True:
        first = random.SystemRandom().randrange(20000, 30000)
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            for port in range(first, first + count):
                stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first


class Hosts:
    def __init__(self, root: Path, count: int):
        self.root, self.count = root, count
        self.homes = [Home(root / f"host{rank}") for rank in range(count)]
        self._children = []
        root.mkdir(parents=True, exist_ok=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for child in self._children:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            child.communicate()
        for home in self.homes:
            stop_daemon(home)

    def launch(self, *command) -> subprocess.Popen:
        """Through `mlx.launch`. Each host writes down its process id, and takes its own home."""
        root = shlex.quote(str(self.root))
        script = f'echo $$ >{root}/pid$MLX_RANK; DELTAFIN_HOME={root}/host$MLX_RANK exec "$@"'
        options = ["--backend", "ring", "-n", self.count, "-p", free_ports(self.count)]
        wrapped = ["bash", "-c", script, "host", *command]
        return self._start([BIN / "mlx.launch", *options, "--", *wrapped], {})

    def run(self, *command, timeout=240) -> tuple[str, str]:
        """The output and the errors. `mlx.launch` exits with 0 whatever happens, but warns."""
        out, err = self.launch(*command).communicate(timeout=timeout)
        assert "[WARN]" not in err, err
        return out, err

    def run_directly(self, *command, timeout=240) -> tuple[str, str]:
        """As `run`, but without `mlx.launch`, whose threads spin for as long as the hosts work."""
        children = self.start_each(*[command] * self.count)
        outs, errs = zip(*(child.communicate(timeout=timeout) for child in children), strict=True)
        assert not any(child.returncode for child in children), errs
        return "".join(outs), "".join(errs)

    def start_each(self, *commands) -> list[subprocess.Popen]:
        """As `mlx.launch` would, but with nobody to end the others when one host fails."""
        first, hostfile = free_ports(self.count), self.root / "hosts.json"
        hostfile.write_text(json.dumps([[f"127.0.0.1:{first + n}"] for n in range(self.count)]))
        return [
            self._start(
                command, {"MLX_RANK": rank, "MLX_HOSTFILE": hostfile, "DELTAFIN_HOME": home.root}
            )
            for rank, (command, home) in enumerate(zip(commands, self.homes, strict=False))
        ]

    def kill(self, host: int) -> None:
        os.kill(int((self.root / f"pid{host - 1}").read_text()), signal.SIGKILL)

    def _start(self, command, variables) -> subprocess.Popen:
        variables = {name: str(value) for name, value in variables.items()}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        child = subprocess.Popen(
            list(map(str, command)),
            env=os.environ | {"PYTHONPATH": str(TESTS)} | variables,
            text=True,
            start_new_session=True,
            **pipes,
        )
        self._children.append(child)
        return child
