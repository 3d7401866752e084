"""Keys and addresses, and the commands that set two hosts up."""

import json
import shlex
import socket
import stat

import pytest
from typer.testing import CliRunner

from deltafin.cli.deltafind import app
from deltafin.client import DeltafinError, ExpertStore
from deltafin.client.control.launch import ask_daemon
from deltafin.daemon.peers.keys import Keys
from deltafin.daemon.peers.sockets import resolve
from deltafin.daemon.settings import load_settings
from deltafin.tiers.home import Home
from deltafin.tiers.names.addresses import parse_address
from support.hosts import bytes_of, opened
from support.running import wait_until

ONE, TWO = "1a" * 32, "2b" * 32


def deltafind(home, *arguments):
    environment = {"DELTAFIN_HOME": str(home.root)}
    return CliRunner().invoke(app, arguments, env=environment, catch_exceptions=False)


def test_one_command_on_each_side_lets_a_host_in_and_one_shuts_it_out(home, host):
    said = deltafind(host.home, "start", "--listen", host.address).stderr
    trust = said.partition("run: deltafind ")[2].split()
    allow = deltafind(home, *trust).stdout.split()[1:3]
    deltafind(host.home, *allow, "--name", "laptop")
    own = json.loads(deltafind(home, "keys", "--json").stdout)
    assert own["trusted"] == {host.address: host.keys.public()}
    assert f"{own['key']}  allowed: laptop" in deltafind(host.home, "keys").stdout

    with ExpertStore.connect(store=host.address) as store:
        assert len(list(store.stream(store.layers[0], [0]))) == 1
        (peer,) = [client for client in host.report().clients if client.name == "laptop"]
        assert (peer.host, peer.models) == ("127.0.0.1", [host.model])
        assert peer.bytes_sent > 0
        deltafind(host.home, "revoke", "laptop")
        with pytest.raises(DeltafinError, match=f"run `deltafind allow {own['key']}"):
            list(store.stream(store.layers[-1], range(8)))
    assert "laptop" not in [client.name for client in host.report().clients]
    assert list(home.models.iterdir())
    deltafind(home, "revoke", host.address.removeprefix("tcp://"))
    assert (Keys(home).peers().trusted, list(home.models.iterdir())) == ({}, [])


def test_a_flag_overrules_a_taken_port_in_the_file_and_ipv6_works(home, tiny_k3, tmp_path):
    other = Home(tmp_path / "other")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        home.prepare()
        home.config.write_text(f'listen = "tcp://127.0.0.1:{taken.getsockname()[1]}"')
        said = deltafind(home, "start", "--detach", "--listen", "tcp://[::1]:0").stderr
    trust = said.partition("run: deltafind ")[2]
    assert trust.startswith("trust 'tcp://[::1]:")
    deltafind(home, *deltafind(other, *shlex.split(trust)).stdout.split()[1:])
    ExpertStore.connect(tiny_k3).close()
    model = opened(other, f"{shlex.split(trust)[1]}/")
    assert bytes_of(model, 0) == bytes_of(opened(other, str(tiny_k3)), 0)
    assert ask_daemon(home).listener.clients[0].host == "::1"


def test_a_link_local_number_keeps_its_interface(monkeypatch):
    found = [(socket.AF_INET6, socket.SOCK_STREAM, 6, "", ("fe80::1", 0, 0, 7))]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
    assert resolve("tcp://studio.local:7433") == "tcp://[fe80::1%7]:7433"


def test_the_setting_makes_a_running_daemon_listen_and_a_taken_port_stops_nothing(home, tiny_k3):
    def listener():
        return ask_daemon(home).listener

    with socket.create_server(("127.0.0.1", 0)) as other:
        taken = f"tcp://127.0.0.1:{other.getsockname()[1]}"
        home.prepare()
        home.config.write_text(f'listen = "{taken}"')
        ExpertStore.connect(tiny_k3).close()
        assert f"Cannot listen at {taken} (Address already in use)" in listener().problem
        home.config.write_text('listen = "tcp://127.0.0.1:0"')
        wait_until(lambda: listener().key)
        with pytest.raises(DeltafinError, match="give a free port"):
            deltafind(home, "start", "--detach", "--listen", taken)
    assert (listener().key, listener().allowed) == (Keys(home).public(), 0)
    assert "no other host" in deltafind(home, "start", "--detach", "--listen", "off").stderr
    assert listener() is None


def test_the_secret_is_private_and_is_refused_once_it_is_not(home):
    keys = Keys(home)
    assert keys.public() == Keys(home).public() != keys.secret()
    keys.allow(ONE)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in home.keys.iterdir()}
    assert modes == {"secret.json": 0o600, "peers.json": 0o600, "lock": 0o600}
    assert stat.S_IMODE(home.keys.stat().st_mode) == 0o700
    (home.keys / "secret.json").chmod(0o644)
    with pytest.raises(DeltafinError, match="open to other users"):
        keys.public()


@pytest.mark.parametrize("name", ["secret.json", "peers.json"])
@pytest.mark.parametrize(("text", "why"), [('{"version": 2}', "upgrade"), ("{", "damaged")])
def test_a_newer_or_damaged_file_is_refused_and_left_alone(home, name, text, why):
    deltafind(home, "trust", "tcp://studio", ONE)
    (home.keys / name).write_text(text)
    with pytest.raises(DeltafinError, match=why):
        deltafind(home, "trust", "tcp://studio", TWO)
    assert (home.keys / name).read_text() == text


def test_a_name_stands_for_one_key(home):
    keys = Keys(home)
    assert keys.allow(ONE) == "1a1a1a1a"
    assert keys.allow(ONE, "laptop") == keys.allow(ONE) == "laptop"
    with pytest.raises(DeltafinError, match="revoke laptop"):
        keys.allow(TWO, "laptop")
    with pytest.raises(DeltafinError, match="is not a key"):
        deltafind(home, "allow", "*")
    assert keys.peers().allowed == {"laptop": ONE}
    assert keys.revoke(ONE.upper()) == ["laptop"]
    with pytest.raises(DeltafinError, match="neither allowed nor trusted"):
        keys.revoke("laptop")


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("tcp://Studio.local", "tcp://studio.local:7433"),
        ("10.0.0.2:80", "tcp://10.0.0.2:80"),
        ("tcp://[::1]:9/", "tcp://[::1]:9"),
        ("tcp://[0:0::1]", "tcp://[::1]:7433"),
        *((bad, None) for bad in ("tcp://[:::]", "[1.2.3.4]:1", "0.0.0.0:7433", "tcp://[::]")),
        *((bad, None) for bad in ("", "on", "ipc:///a", "tcp://*:1", "a:0", "a:65536", "a:1/b")),
    ],
)
def test_an_address_has_one_spelling(text, address):
    if address:
        assert parse_address(text) == address
    else:
        with pytest.raises(DeltafinError, match="is not an address like"):
            parse_address(text)


def test_store_and_listen_are_turned_off_as_other_settings_are(home):
    home.prepare()
    home.config.write_text("store = false\nlisten = false")
    assert (load_settings().store, load_settings().listen) == (None, None)


def test_a_store_takes_names_and_no_paths(home, monkeypatch):
    monkeypatch.setenv("DELTAFIN_STORE", "tcp://studio")
    name = load_settings(model="kimi-k3").origin().name
    assert name == "tcp://studio:7433/moonshotai/Kimi-K3"
    assert load_settings(model=name, store="local").origin().name == name
    assert load_settings(model="kimi-k3", store="local").origin().name == "moonshotai/Kimi-K3"
    assert load_settings(model="kimi-k3").local_origin().name == "moonshotai/Kimi-K3"
    for path in ("/models/k3", "./k3", "~/k3", "a/b/c"):
        with pytest.raises(DeltafinError, match="takes only names"):
            load_settings(model=path).origin()
