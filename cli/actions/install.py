"""`deltafind install` and `uninstall`."""

import contextlib
import sys

from deltafin.cli.actions.serve import announce
from deltafin.cli.shell.arguments import announced_settings
from deltafin.cli.shell.output import say, warn
from deltafin.client.control.launch import ask_daemon
from deltafin.client.control.server_records import background_server
from deltafin.client.control.service import KINDS, Refusal, installed_service
from deltafin.client.control.service_files import DAEMON, SERVER
from deltafin.client.control.service_install import (
    check_server_settings,
    install_server_service,
    install_service,
    service_text,
    uninstall_service,
)
from deltafin.daemon.settings import find_home, setting_variables
from deltafin.tiers.errors import DaemonError
from deltafin.tiers.home import Home
from deltafin.tiers.sizes import format_size


def print_file(manager: str, serve: bool) -> None:
    service = KINDS[manager](find_home(), SERVER if serve else DAEMON)
    # Both formats are UTF-8, whatever the terminal's encoding.
    sys.stdout.buffer.write(service_text(service).encode())
    sys.stdout.flush()


def run_install(serve: bool) -> None:
    home = announced_settings().home
    if serve:
        check_server_settings(home)
    _install_daemon(home)
    if serve:
        _install_server(home)
    elif installed_service(home, SERVER):
        say(
            "The server's service stays as it is. `deltafind install --serve` renews it, as an "
            "upgrade requires, and `deltafind uninstall` removes both."
        )


def _install_daemon(home: Home) -> None:
    before = None
    with contextlib.suppress(DaemonError):  # It may hang, or be of another release.
        before = ask_daemon(home)
    service, address = install_service(home)
    if before:
        say(f"The service took over from pid {before.pid}.")
    say(f"deltafind is running under {service.manager} (pid {address.pid}), and starts at login.")
    say(f"File: {service.file}\nLog:  {service.log}")
    if names := setting_variables():
        warn(
            f"The service does not see {', '.join(names)}. Clients still do; "
            f"settings for the service itself go in {home.config}."
        )
    after = ask_daemon(home)
    if before and after and (size := before.memory_setting) not in (None, after.memory_setting):
        line = f'memory = "{format_size(size or 0)}"'
        warn(f"To keep the last daemon's cache size, add {line} to {home.config}.")
    if before and before.listener and after and not after.listener:
        line = f'listen = "{before.listener.address}"'
        warn(f"To go on serving other hosts, add {line} to {home.config}.")


def _install_server(home: Home) -> None:
    before = background_server(home)
    service, record = install_server_service(home, say)
    if before:
        say(f"The server's service took over from pid {before.pid}, with {home.config}'s settings.")
    say(f"The server is running under {service.manager} (pid {record.pid}), and starts at login.")
    say(f"File: {service.file}\nLog:  {service.log}")
    assert record.serving
    announce(home, record.serving)
    if not record.serving.has_key and "DELTAFIN_API_KEY" in setting_variables():
        warn(f"This server asks for no key, since api_key is not set in {home.config}.")


def run_uninstall() -> None:
    home = find_home()
    # The server first, or it would start another daemon.
    services = [each for role in (SERVER, DAEMON) if (each := installed_service(home, role))]
    if not services:
        say(f"No service is installed for {home.root}.")
        return
    for service in services:
        try:
            uninstall_service(service)
        except Refusal as refusal:
            warn(f"{refusal.cause}, so {service.manager} may list it until the next login.")
        if service.role is SERVER:
            say("The server's service is removed.")
        else:
            say("The service is removed. Clients start a daemon when they need one.")
