"""The choice of the addresses that a phone is to open."""

import ipaddress

import pytest

from deltafin.client.control import lan
from deltafin.client.control.lan import Interface, lan_addresses, reachable

MACHINE = [
    Interface("lo", "127.0.0.1"),
    Interface("lo", "::1"),
    Interface("docker0", "172.17.0.1"),
    Interface("br-4f1c", "172.18.0.1"),
    Interface("bridge100", "192.168.64.1"),
    Interface("utun3", "10.8.0.2"),
    Interface("office", "10.9.0.2", is_point_to_point=True),
    Interface("en5", "169.254.3.4"),
    Interface("eth1", "192.168.2.9", is_up=False),
    Interface("eth2", "11.0.0.1"),
    Interface("en0", "fe80::1%en0"),
    Interface("en0", "fd00::5"),
    Interface("en0", "fd00::6"),
    Interface("en0", "192.168.1.5"),
    Interface("br0", "10.0.0.7"),
]


def test_the_lan_comes_first_vpns_last_and_what_no_phone_reaches_not_at_all():
    expected = ["192.168.1.5", "10.0.0.7", "11.0.0.1", "10.8.0.2", "10.9.0.2"]
    assert lan_addresses(MACHINE, 4) == expected
    assert lan_addresses(MACHINE, 6) == ["fd00::5"]


@pytest.mark.parametrize(("wildcard", "loopback"), [("0.0.0.0", "127.0.0.1"), ("::", "::1")])
def test_a_wildcard_is_never_the_address_to_open(monkeypatch, wildcard, loopback):
    assert not any(ipaddress.ip_address(each).is_unspecified for each in reachable(wildcard))
    monkeypatch.setattr(lan, "_interfaces", lambda: MACHINE[:5])
    assert reachable(wildcard) == [loopback]
    assert reachable("192.168.1.5") == ["192.168.1.5"]
