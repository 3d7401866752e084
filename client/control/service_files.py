"""The texts of a launchd agent and of a systemd user unit."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from deltafin.tiers.errors import InputError

PROXIES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
_HARDWARE = ("OPENBLAS_NUM_THREADS", "CUDA_VISIBLE_DEVICES")
_PLAIN = ("DELTAFIN_HOME", *_HARDWARE, *PROXIES, *map(str.upper, PROXIES))
# Certificates; where the hub's token file and cache are; and what Python may need to start.
_PATHS = ("SSL_CERT_FILE", "HF_HOME", "HF_HUB_CACHE", "HF_TOKEN_PATH", "XDG_CACHE_HOME")
_PATH_LISTS = ("SSL_CERT_DIR", "PYTHONPATH", "PYTHONUSERBASE", "LD_LIBRARY_PATH")

_THROUGH_SHELL = ["/bin/sh", "-c", 'exec "$0" "$@"']


@dataclass(frozen=True)
class Role:
    """What a service runs."""

    noun: str
    prefix: str
    stop_s: int
    restart_s: int
    """systemd's pause after a crash. launchd starts no job twice within ten seconds."""


DAEMON = Role("daemon", "deltafind", stop_s=10, restart_s=1)
# A server that stops ends its layer and saves its work, and one that starts loads a model.
SERVER = Role("server", "deltafin-serve", stop_s=60, restart_s=10)


@dataclass(frozen=True)
class Definition:
    name: str
    command: list[str]
    environment: dict[str, str]
    log: Path
    role: Role = DAEMON
    after: str | None = None
    """The service that systemd starts before this one, and stops after it."""

    def __post_init__(self) -> None:
        texts = self.environment | {f"The path {word!r}": word for word in self.command}
        for what, text in texts.items():
            if re.search("[\0-\x1f\x7f\ud800-\udfff]", text):
                raise InputError(
                    f"{what} has a control character or is not UTF-8, which a service's file "
                    "cannot hold: change it."
                )


def needed_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Those of a shell that a service needs. Only listed ones pass, so the token never does."""

    def absolute(path: str) -> str:
        return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111

    needed = {}
    for name, value in sorted(environment.items()):
        if value and name in _PLAIN:
            needed[name] = value
        elif value and name in _PATHS:
            needed[name] = absolute(value)
        elif value and name in _PATH_LISTS:
            needed[name] = ":".join(absolute(path) for path in value.split(":") if path)
    return needed


def agent_text(definition: Definition) -> str:
    import plistlib  # Every client imports this module, and few need it.

    agent = {
        "Label": definition.name,
        "ProgramArguments": definition.command,
        "EnvironmentVariables": definition.environment,
        "RunAtLoad": True,
        # Only after a crash, so that `deltafind stop` holds.
        "KeepAlive": {"SuccessfulExit": False},
        "ExitTimeOut": definition.role.stop_s,
        # Any other type has its reads throttled.
        "ProcessType": "Interactive",
        # A Mac that is reached only by SSH has no Aqua session.
        "LimitLoadToSessionType": ["Aqua", "Background"],
        "StandardErrorPath": str(definition.log),
        "Umask": 0o077,
    }
    return plistlib.dumps(agent, sort_keys=False).decode()


def agent_command(text: str) -> list[str]:
    import plistlib

    try:
        return [str(word) for word in plistlib.loads(text.encode())["ProgramArguments"]]
    except Exception:  # The parser raises nothing narrower.
        return []


def unit_text(definition: Definition) -> str:
    command = definition.command
    # systemd refuses these characters in a program's path, though not in its arguments.
    needs_shell = re.search(r"""["'\\]""", command[0])
    program, *arguments = _THROUGH_SHELL + command if needs_shell else command
    lines = [
        "[Unit]",
        f"Description=Deltafin's {definition.role.noun}",
        *([f"After={definition.after}.service"] if definition.after else []),
        "",
        "[Service]",
        "Type=exec",
        # The colon keeps dollar signs as they are.
        f"ExecStart={' '.join(map(_quoted, (f':{program}', *arguments)))}",
        *(f"Environment={_quoted('='.join(pair))}" for pair in definition.environment.items()),
        "Restart=on-failure",
        f"RestartSec={definition.role.restart_s}",
        f"TimeoutStopSec={definition.role.stop_s}",
        "",
        "[Install]",
        "WantedBy=default.target",
    ]
    return "\n".join(lines) + "\n"


def unit_command(text: str) -> list[str]:
    line = re.search(r"^ExecStart=(.+)", text, re.MULTILINE)
    try:
        program, *arguments = shlex.split(line[1].replace("%%", "%") if line else "")
    except ValueError:
        return []
    command = [program.removeprefix(":"), *arguments]
    return command[3:] if command[:3] == _THROUGH_SHELL else command


def _quoted(word: str) -> str:
    if re.fullmatch(r"[\w:/.=,-]+", word, re.ASCII):
        return word
    return '"' + re.sub(r'["\\]', r"\\\g<0>", word).replace("%", "%%") + '"'
