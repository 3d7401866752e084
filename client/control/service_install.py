"""Installs and removes a home's services."""

import contextlib
from collections.abc import Iterator

from deltafin.client.control.background import DELTAFIN
from deltafin.client.control.lan import is_loopback, resolve
from deltafin.client.control.launch import DELTAFIND, start_service, stop_daemon
from deltafin.client.control.server_launch import Relay, start_server_service, stop_server
from deltafin.client.control.server_records import ServerRecord, background_server
from deltafin.client.control.service import Service, possible_service
from deltafin.client.control.service_files import DAEMON, SERVER, Definition, Role, needed_variables
from deltafin.daemon.protocol import Address, find_daemon
from deltafin.daemon.settings import config_settings, daemon_environment, environment_with
from deltafin.tiers.errors import DaemonError, InputError
from deltafin.tiers.home import Home
from deltafin.tiers.system.files import atomic_file


def service_text(service: Service) -> str:
    home = service.home
    if service.role is SERVER:
        command, shell = [*DELTAFIN, "serve"], environment_with(home, {})
        after = type(service)(home, DAEMON).name
    else:
        command, shell, after = [*DELTAFIND, "start"], daemon_environment(home), None
    # Installed files outlive upgrades, so every release must accept these commands.
    command += ["--service-log", str(service.log)]
    environment = needed_variables(shell)
    return service.text(
        Definition(service.name, command, environment, service.log, service.role, after)
    )


def install_service(home: Home) -> tuple[Service, Address]:
    """Replaces a running daemon with the service's. A failure leaves the files as they were."""
    # First, so that the clients of the daemon that stops here start the service's.
    with _installing(home, DAEMON) as service:
        for _ in range(2):  # A client may have been starting its own just then.
            stop_daemon(home)
            if (address := start_service(service)).is_service:
                return service, address
        raise DaemonError("Something else keeps starting a daemon: end it, and try again.")


def check_server_settings(home: Home) -> None:
    """Raises if config.toml has what the server's service could never start with."""
    settings = config_settings(home)
    try:
        _, (address, *_) = resolve(settings.host, settings.port)
    except (OSError, UnicodeError):
        raise InputError(
            f"host in {home.config}: {settings.host!r} is not an address or a known name."
        ) from None
    if settings.api_key is None and not is_loopback(address):
        raise InputError(
            f"Other machines could reach {settings.host}, so the server needs a key, and a "
            f"service sees no variables: set api_key in {home.config}."
        )


def install_server_service(home: Home, relay: Relay) -> tuple[Service, ServerRecord]:
    """Replaces a server in the background with the service's, as above."""
    with _installing(home, SERVER) as service:
        stop_server(home)
        if (record := start_server_service(service, relay)).mode == "service":
            return service, record
        raise DaemonError("Something else keeps starting a server: end it, and try again.")


def uninstall_service(service: Service) -> None:
    """A daemon or server that is not the service's goes on."""
    if service.role is SERVER:
        if (record := background_server(service.home)) and record.mode == "service":
            stop_server(service.home)  # It may take longer than the manager's answer may.
        service.remove()
        return
    try:
        service.remove()
    finally:
        if (address := find_daemon(service.home)) and address.is_service:
            stop_daemon(service.home)


@contextlib.contextmanager
def _installing(home: Home, role: Role) -> Iterator[Service]:
    """Writes and registers the file, and undoes that if the block fails."""
    service = possible_service(home, role)
    if service is None:
        raise DaemonError(
            "This system has neither launchd nor systemd: have your own supervisor run "
            "`deltafind start`, or leave it to the clients, which start a daemon by themselves."
        )
    text = service_text(service).encode()
    service.check_manager()
    home.prepare()
    before = service.file.read_bytes() if service.file.exists() else None
    _write(service, text)
    try:
        service.register()
        yield service
    except BaseException:
        with contextlib.suppress(DaemonError, OSError):
            if before is None:
                service.remove()
            else:
                _write(service, before)
                service.register()
        raise


def _write(service: Service, text: bytes) -> None:
    service.file.parent.mkdir(parents=True, exist_ok=True)
    # For this user alone, since a proxy's address can hold a password.
    with atomic_file(service.file) as file:
        file.write(text)
