"""Starts the real commands and daemons by fork, since importing them would take most of the time.

Run as a script, it listens at the socket that its argument names.
"""

import json
import os
import signal
import socket
import sys
import threading
from concurrent.futures import Future


class Forked:
    """Enough of a `Popen`. The two files become the child's standard output and error."""

    def __init__(self, address, arguments, output: int, errors: int):
        link = socket.socket(socket.AF_UNIX)
        link.connect(str(address))
        socket.send_fds(link, [json.dumps(arguments).encode()], [output, errors])
        self._lines, self._end, self.stderr = link.makefile(), Future(), None
        link.close()
        self.pid, self.returncode = int(self._lines.readline()), None
        threading.Thread(target=self._wait, daemon=True).start()

    def wait(self, timeout):
        return self._end.result(timeout)

    def poll(self):
        return self.returncode

    def kill(self):
        if self.returncode is None:
            os.kill(self.pid, signal.SIGKILL)

    def _wait(self):
        with self._lines:
            self.returncode = int(self._lines.readline() or -signal.SIGKILL)
        self._end.set_result(self.returncode)


def _serve(address: str) -> list[str]:
    """Returns only in a child, with its arguments."""
    listener = socket.create_server(address, family=socket.AF_UNIX)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    print(flush=True)
    while True:
        link, _ = listener.accept()
        message, files, _, _ = socket.recv_fds(link, 65536, 2)
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if not (pid := os.fork()):
                os.setsid()
                for number, file in enumerate(files, start=1):
                    os.dup2(file, number)
                    os.close(file)
                link.close()
                listener.close()
                return json.loads(message)
            for file in files:
                os.close(file)
            try:
                link.sendall(b"%d\n" % pid)
                link.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            finally:
                os._exit(0)
        link.close()
        for file in files:
            os.close(file)


def _main(address: str) -> None:
    import gc
    import importlib
    import pkgutil

    from deltafin.client.mlx_lm_import import import_only_its_models

    import_only_its_models()
    from deltafin.cli import actions, deltafin, deltafind
    from deltafin.client.control import launch, server_launch
    from deltafin.tiers.drives import speed

    names = [each.name for each in pkgutil.iter_modules(actions.__path__, "deltafin.cli.actions.")]
    names += ["deltafin.daemon.process", "deltafin.client.decoding.scheduler", "huggingface_hub"]
    names += ["deltafin.client.drafts.choice", "deltafin.client.kernels.check"]
    for name in names:
        importlib.import_module(name)
    sys.modules["huggingface_hub"].get_token()

    def spawn(command, home):
        reader, writer = os.pipe()
        with open(os.devnull, "wb") as nothing, open(writer, "wb"):  # noqa: PTH123
            arguments = ["deltafind", *command[command.index("start") :]]
            child = Forked(address, arguments, nothing.fileno(), writer)
        child.stderr = os.fdopen(reader, "rb")
        return child

    def start_server(arguments, environment, log):
        """Its settings must be in config.toml, since flags would travel in `environment`."""
        with log.open("ab") as output:
            return Forked(address, ["deltafin", *arguments], output.fileno(), output.fileno())

    server_launch.start_in_background = start_server
    # Its operations all take place, on a smaller sample. Equal speeds make runs repeatable.
    speed.SCRATCH_BLOCK, speed.SCRATCH_BLOCKS, speed.SCRATCH_S = 65536, 1, 0
    measure = speed.measure
    launch._spawn, speed.measure = spawn, lambda folder: measure(folder) and 1e9
    gc.freeze()
    sys.argv = _serve(address)
    {"deltafin": deltafin, "deltafind": deltafind}[sys.argv[0]].main()


if __name__ == "__main__":
    _main(sys.argv[1])
