"""The address that a server listens on, and those by which a browser reaches it."""

import ipaddress
import socket
from collections.abc import Iterable
from typing import Any, NamedTuple

from deltafin.tiers.errors import InputError

# Only this machine's containers and virtual machines are behind these.
_CONTAINERS = ("docker", "br-", "veth", "lxc", "lxd", "incus", "podman", "cni", "flannel")
_INTERNAL = (*_CONTAINERS, "virbr", "vmnet", "vboxnet", "vnic", "bridge10")
_TUNNELS = ("tun", "tap", "utun", "wg", "tailscale", "zt", "ppp", "ipsec")


class AddressAbsent(InputError):
    """This machine lacks the address, though it may have it once its network is up."""


class Interface(NamedTuple):
    name: str
    address: str
    is_up: bool = True
    is_point_to_point: bool = False


def resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    """What to bind, with IPv4 preferred. Raises OSError or UnicodeError."""
    found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    return family, address


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return f".{name}".lower().removesuffix(".").endswith(".localhost")


def url_of(address: str, port: int) -> str:
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def reachable(bound: str) -> list[str]:
    """The addresses to open, best first. For a wildcard they are the LAN's, else loopback."""
    address = ipaddress.ip_address(bound)
    if not address.is_unspecified:
        return [bound]
    loopback = "127.0.0.1" if address.version == 4 else "::1"
    return lan_addresses(_interfaces(), address.version) or [loopback]


def lan_addresses(interfaces: Iterable[Interface], version: int) -> list[str]:
    """One for each interface that other devices can reach: private ones first, and VPNs last."""
    ranked: dict[str, tuple[bool, bool, str]] = {}
    for each in interfaces:
        address = ipaddress.ip_address(each.address)
        is_usable = not (address.is_loopback or address.is_link_local or address.is_unspecified)
        is_outward = each.is_up and not each.name.startswith(_INTERNAL)
        if address.version == version and is_usable and is_outward:
            is_tunnel = each.is_point_to_point or each.name.startswith(_TUNNELS)
            ranked.setdefault(each.name, (is_tunnel, not address.is_private, each.address))
    return [rank[2] for rank in sorted(ranked.values(), key=lambda rank: rank[:2])]


def _interfaces() -> list[Interface]:
    import psutil  # Slow to import, and `status` seldom needs it.

    states = psutil.net_if_stats()
    return [
        Interface(name, each.address, state.isup, "pointopoint" in state.flags)
        for name, addresses in psutil.net_if_addrs().items()
        if (state := states.get(name))
        for each in addresses
        if each.family in (socket.AF_INET, socket.AF_INET6)
    ]
