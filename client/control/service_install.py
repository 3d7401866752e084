"""Installs and removes a home's service."""

import contextlib

from deltafin.client.control.launch import DELTAFIND, start_service, stop_daemon
from deltafin.client.control.service import Service, possible_service
from deltafin.client.control.service_files import Definition, needed_variables
from deltafin.daemon.protocol import Address, find_daemon
from deltafin.daemon.settings import daemon_environment
from deltafin.tiers.errors import DaemonError
from deltafin.tiers.home import Home
from deltafin.tiers.system.files import atomic_file


def service_text(service: Service) -> str:
    # Installed files outlive upgrades, so every release must accept this command.
    command = [*DELTAFIND, "start", "--service-log", str(service.log)]
    environment = needed_variables(daemon_environment(service.home))
    return service.text(Definition(service.name, command, environment, service.log))


def install_service(home: Home) -> tuple[Service, Address]:
    """Replaces a running daemon with the service's. A failure leaves the files as they were."""
    service = possible_service(home)
    if service is None:
        raise DaemonError(
            "This system has neither launchd nor systemd: have your own supervisor run "
            "`deltafind start`, or leave it to the clients, which start a daemon by themselves."
        )
    text = service_text(service).encode()
    service.check_manager()
    home.prepare()
    before = service.file.read_bytes() if service.file.exists() else None
    # First, so that the clients of the daemon that stops here start the service's.
    _write(service, text)
    try:
        service.register()
        for _ in range(2):  # A client may have been starting its own just then.
            stop_daemon(home)
            if (address := start_service(service)).is_service:
                return service, address
        raise DaemonError("Something else keeps starting a daemon: end it, and try again.")
    except BaseException:
        with contextlib.suppress(DaemonError, OSError):
            if before is None:
                service.remove()
            else:
                _write(service, before)
                service.register()
        raise


def uninstall_service(service: Service) -> None:
    """A daemon that is not the service's goes on."""
    try:
        service.remove()
    finally:
        if (address := find_daemon(service.home)) and address.is_service:
            stop_daemon(service.home)


def _write(service: Service, text: bytes) -> None:
    service.file.parent.mkdir(parents=True, exist_ok=True)
    # For this user alone, since a proxy's address can hold a password.
    with atomic_file(service.file) as file:
        file.write(text)
