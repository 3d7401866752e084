"""The service's life, under stand-ins for launchctl and systemctl, in a user folder of its own."""

import os
import shutil
import signal
import socket
import sys

import msgspec
import psutil
import pytest

from deltafin.client import DeltafinError, ExpertStore, load
from deltafin.client.control import launch, service
from deltafin.client.control.launch import ask_daemon, start_daemon, stop_daemon
from deltafin.client.control.server_records import background_server
from deltafin.client.control.service import installed_service
from deltafin.client.control.service_files import SERVER
from deltafin.client.control.service_install import (
    check_server_settings,
    install_server_service,
    install_service,
    uninstall_service,
)
from deltafin.client.diagnostics.checks import run_check
from deltafin.daemon.protocol import find_daemon
from deltafin.tiers.home import Home
from deltafin.tiers.system.records import write_record
from support.running import run, slots, wait_until
from support.service_manager import StandIn

both = pytest.mark.parametrize("manager", ["launchctl", "systemctl"], indirect=True)
mainly_launchd = pytest.mark.parametrize(
    "manager", ["launchctl", pytest.param("systemctl", marks=pytest.mark.stress)], indirect=True
)


@pytest.fixture
def manager(request, tmp_path, home, monkeypatch):
    stand_in = StandIn(getattr(request, "param", "systemctl"), tmp_path / "bin")
    # Nothing else is on the path, so that the real programs are out of reach.
    monkeypatch.setenv("PATH", str(stand_in.folder))
    monkeypatch.setenv("HOME", str(tmp_path / "Zoë's 100% $HOME"))
    for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(service, "SETTLE_S", 1.0)
    yield stand_in
    stand_in.close()
    wait_until(stand_in.is_idle)


@both
@pytest.mark.slow
def test_install_takes_over_a_crash_is_undone_and_a_stop_holds(home, manager, tiny_k3):
    before, _ = start_daemon(home, 50_000_000, False, flags=("--listen", "tcp://127.0.0.1:0"))
    said = run("deltafind", "install").stderr
    assert f"took over from pid {before.pid}" in said
    assert 'add memory = "50 MB"' in said
    assert 'add listen = "tcp://127.0.0.1:' in said
    assert "does not see HF_ENDPOINT" in said
    first, installed = find_daemon(home), installed_service(home)
    assert first.is_service and not psutil.pid_exists(before.pid)
    assert installed.file.stat().st_mode & 0o077 == 0

    home.config.write_text('listen = "tcp://127.0.0.1:0"')
    os.kill(first.pid, signal.SIGSEGV)
    wait_until(lambda: find_daemon(home) not in (None, first))
    assert ask_daemon(home, 30).listener.key
    assert "Segmentation fault" in installed.log.read_text()

    assert stop_daemon(home)
    wait_until(manager.is_idle)
    assert find_daemon(home) is None

    with ExpertStore.connect(tiny_k3, memory="20MB") as store, store.experts(1, [0]):
        assert find_daemon(home).is_service
        assert ask_daemon(home).memory_setting == 20_000_000

    assert "is removed" in run("deltafind", "uninstall").stderr
    wait_until(manager.is_idle)
    assert (find_daemon(home), installed_service(home), manager.jobs()) == (None, None, [])


@mainly_launchd
@pytest.mark.slow
def test_a_stop_holds_for_a_daemon_that_hangs_or_has_just_crashed(home, manager, monkeypatch):
    monkeypatch.setattr(launch, "STOP_S", 0.5)
    _, address = install_service(home)
    monkeypatch.setattr(signal, "SIGCONT", 0)  # So that it stays deaf.
    psutil.Process(address.pid).suspend()
    assert stop_daemon(home) == address.pid
    wait_until(manager.is_idle)

    address, _ = start_daemon(home, None, on_demand=True)
    assert address.is_service
    os.kill(address.pid, signal.SIGKILL)
    wait_until(lambda: find_daemon(home) != address)
    stop_daemon(home)
    wait_until(manager.is_idle)
    assert find_daemon(home) is None


@mainly_launchd
@pytest.mark.slow
def test_a_refusing_manager_costs_a_warning_and_can_still_be_left(home, manager):
    installed, _ = install_service(home)
    stop_daemon(home)
    manager.refuse("kickstart" if installed.manager == "launchd" else "--user")
    warnings = []
    address, _ = start_daemon(home, None, on_demand=True, warn=warnings.append)
    (warning,) = warnings
    assert "failed (Refused on purpose)" in warning and "without the service" in warning
    assert not address.is_service

    assert run("deltafind", "uninstall").returncode == 0
    assert (installed_service(home), find_daemon(home)) == (None, address)


@pytest.mark.parametrize(
    ("manager", "verb"), [("launchctl", "bootstrap"), ("systemctl", "start")], indirect=["manager"]
)
def test_a_failed_install_leaves_nothing(home, manager, verb):
    manager.refuse(verb)
    with pytest.raises(DeltafinError, match=f"{verb}` failed"):
        install_service(home)
    assert (installed_service(home), manager.jobs()) == (None, [])


def test_without_a_manager_the_running_daemon_is_left_alone(home, manager):
    address, _ = start_daemon(home, None, on_demand=False)
    manager.refuse("--user")
    with pytest.raises(DeltafinError, match="in a login session"):
        install_service(home)
    (manager.folder / "systemctl").unlink()
    with pytest.raises(DeltafinError, match="neither launchd nor systemd"):
        install_service(home)
    assert (installed_service(home), find_daemon(home)) == (None, address)


@pytest.mark.parametrize("manager", ["launchctl"], indirect=True)
@pytest.mark.slow
def test_launchd_is_asked_again_and_serves_a_mac_with_no_screen(home, manager, monkeypatch):
    monkeypatch.setattr(service, "SETTLE_S", 30.0)
    manager.refuse("bootstrap", times=2)
    _, first = install_service(home)
    manager.refuse(f"gui/{os.getuid()}")
    _, second = install_service(home)
    assert second.is_service and second != first
    domains = [call.split()[1].split("/")[0] for call in manager.calls() if "bootstrap" in call]
    assert domains == ["gui", "gui", "gui", "user"]


@pytest.mark.stress
def test_an_answer_goes_on_through_an_install(home, manager, tiny_k3):
    with load(tiny_k3, memory=slots(tiny_k3, 4)) as model:
        expected = model.complete("Hi", max_new=8).finish().output_ids
        reply = model.complete("Hi", max_new=8)
        next(iter(reply))
        _, address = install_service(home)
        assert reply.finish().output_ids == expected
        assert find_daemon(home) == address and ask_daemon(home).units_read["drive"]


@pytest.mark.slow
def test_two_homes_have_a_service_each(home, manager):
    other = Home(home.root.with_name('é "100%" $HOME \\ x'))
    (_, mine), (theirs, _) = install_service(home), install_service(other)
    assert len(manager.jobs()) == 2
    uninstall_service(theirs)
    assert (find_daemon(home), find_daemon(other)) == (mine, None)
    assert installed_service(home)


@pytest.mark.slow
def test_what_no_restart_can_mend_is_logged_and_not_tried_again(home, manager):
    installed, _ = install_service(home)
    stop_daemon(home)
    home.config.write_text("memory = 'much'")
    with pytest.raises(DeltafinError, match=r"could not start: memory in .*'much' is not a size"):
        launch.start_service(installed)
    wait_until(manager.is_idle)

    shutil.rmtree(home.root)
    with pytest.raises(DeltafinError, match="is absent: plug in its drive"):
        launch.start_service(installed)
    wait_until(manager.is_idle)
    assert not home.root.exists()


@pytest.mark.slow
@mainly_launchd
def test_the_doctor_names_what_is_wrong_with_the_service(home, manager, tmp_path):
    def found():
        (finding,) = run_check("service", tmp_path)
        return f"{finding.state}: {finding.detail}"

    assert found().startswith("ok: Not installed")
    installed, _ = install_service(home)
    assert found().startswith(f"ok: {installed.name} under")
    with installed.log.open("a") as log:
        log.write("2026-01-01 00:00:00,000 ERROR No room.\n")
    assert found() == "warning: Its last start failed: No room."
    installed.file.write_text(installed.file.read_text().replace(sys.executable, "/moved/python"))
    assert found() == "failed: It runs /moved/python, which is gone or lacks Deltafin."
    installed.file.write_bytes(b"\xff")
    assert found().endswith("is damaged.")


@both
@pytest.mark.slow
def test_the_servers_service_takes_over_survives_a_crash_and_stays_stopped(
    home, manager, tiny_granite, monkeypatch
):
    home.prepare()
    home.config.write_text(f'model = "{tiny_granite}"\nport = 0\napi_key = "key-of-the-test"')
    assert run("deltafin", "serve", "--detach").returncode == 0
    before = background_server(home)
    said = run("deltafind", "install", "--serve").stderr
    first, installed = background_server(home), installed_service(home, SERVER)
    assert f"took over from pid {before.pid}" in said and first.mode == "service"
    assert f"{first.serving.urls()[0]}/#token={before.serving.token}" in said

    os.kill(first.pid, signal.SIGSEGV)
    wait_until(lambda: (now := background_server(home)) and now.serving and now != first, 120)
    assert "Segmentation fault" in installed.log.read_text()
    for path in (installed.file, installed.log):
        assert path.stat().st_mode & 0o077 == 0
        assert first.serving.token not in path.read_text()
        assert "key-of-the-test" not in path.read_text()

    assert "has stopped" in run("deltafin", "serve", "--stop").stderr
    wait_until(lambda: not (manager.folder / f"{installed.name}.keeper").exists())
    assert "server's service stays as it is" in run("deltafind", "install").stderr
    assert background_server(home) is None
    with installed.log.open("a") as log:
        log.write("error: No room.\n")
    _, finding = run_check("service", home.root)
    assert finding.detail == "Its last start failed: No room."

    monkeypatch.delenv("HF_ENDPOINT")
    assert "running as a service" in run("deltafin", "serve", "--detach").stderr
    assert run("deltafind", "uninstall").stderr.count("is removed") == 2
    wait_until(manager.is_idle)
    assert (background_server(home), manager.jobs(), installed.file.exists()) == (None, [], False)


@mainly_launchd
@pytest.mark.slow
def test_a_server_that_cannot_start_is_neither_installed_nor_tried_again(home, manager):
    home.prepare()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        home.config.write_text(f"port = {taken.getsockname()[1]}")
        with pytest.raises(DeltafinError, match=r"could not start: Port \d+ is in use"):
            install_server_service(home, print)
    assert (installed_service(home, SERVER), manager.jobs()) == (None, [])

    log = home.logs / "service.log"
    home.config.write_text("port = 'any'")
    assert run("deltafin", "serve", "--service-log", log).returncode == 0
    assert log.read_text().startswith("error: port in")


def test_a_lan_service_needs_its_key_in_the_file(home, monkeypatch):
    home.prepare()
    home.config.write_text('host = "0.0.0.0"')
    monkeypatch.setenv("DELTAFIN_API_KEY", "unseen")
    with pytest.raises(DeltafinError, match="sees no variables: set api_key in"):
        check_server_settings(home)
    home.config.write_text('host = "0.0.0.0"\napi_key = "seen"')
    check_server_settings(home)


def test_a_daemon_of_another_release_is_refused_with_the_remedy(home, tiny_k3):
    address, _ = start_daemon(home, None, on_demand=False)
    os.kill(address.pid, signal.SIGSTOP)  # Or it may mend its address first.
    try:
        wait_until(lambda: psutil.Process(address.pid).status() == psutil.STATUS_STOPPED)
        for changes, sentence in (
            ({"release": "0.0.9"}, "is release 0.0.9, and this is .*: run `deltafind stop`"),
            ({"release": "9.0", "is_service": True}, "run `deltafind install`"),
            ({"version": 99}, "with protocol 99"),
        ):
            write_record(home.address, msgspec.structs.replace(address, **changes))
            with pytest.raises(DeltafinError, match=sentence):
                ExpertStore.connect(tiny_k3)
    finally:
        os.kill(address.pid, signal.SIGCONT)
    assert stop_daemon(home) == address.pid
