"""`deltafind install` and `uninstall`."""

import contextlib
import sys

from deltafin.cli.shell.arguments import announced_settings
from deltafin.cli.shell.output import say, warn
from deltafin.client.control.launch import ask_daemon
from deltafin.client.control.service import KINDS, Refusal, installed_service
from deltafin.client.control.service_install import install_service, service_text, uninstall_service
from deltafin.daemon.settings import find_home, setting_variables
from deltafin.tiers.errors import DaemonError
from deltafin.tiers.sizes import format_size


def print_file(manager: str) -> None:
    # Both formats are UTF-8, whatever the terminal's encoding.
    sys.stdout.buffer.write(service_text(KINDS[manager](find_home())).encode())
    sys.stdout.flush()


def run_install() -> None:
    home = announced_settings().home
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


def run_uninstall() -> None:
    home = find_home()
    service = installed_service(home)
    if service is None:
        say(f"No service is installed for {home.root}.")
        return
    try:
        uninstall_service(service)
    except Refusal as refusal:
        warn(f"{refusal.cause}, so {service.manager} may list it until the next login.")
    say("The service is removed. Clients start a daemon when they need one.")
