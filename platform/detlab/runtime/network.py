"""Free ports, and the IP address and interface of a Ray node's address (a host name, IPv4 or IPv6)."""

import socket
from ipaddress import IPv4Address, IPv6Address, ip_address

import psutil

IPAddress = IPv4Address | IPv6Address


def resolve_address(host: str) -> IPAddress:
    """Return an IP address of `host`. Prefer non-loopback, then one on a local interface, then IPv4."""
    addresses = [_parse_address(str(entry[4][0])) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    return min(addresses, key=lambda address: (address.is_loopback, find_interface(address) is None, address.version))


def find_interface(address: IPAddress) -> str | None:
    """Return the local interface with `address`, or None, as behind NAT. All loopback addresses are equivalent."""
    for interface, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family in (socket.AF_INET, socket.AF_INET6):
                local_address = _parse_address(entry.address)
                if local_address == address or (local_address.is_loopback and address.is_loopback):
                    return interface
    return None


def format_tcp_url(address: IPAddress, port: int) -> str:
    return f"tcp://[{address}]:{port}" if address.version == 6 else f"tcp://{address}:{port}"


def find_free_port(address: str = "127.0.0.1") -> int:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.create_server((address, 0), family=family) as server:
        return server.getsockname()[1]


def _parse_address(text: str) -> IPAddress:
    return ip_address(text.partition("%")[0])  # without an IPv6 zone index
