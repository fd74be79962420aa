import errno
from ipaddress import ip_address

import pytest
import torch.distributed as dist

from detlab.runtime.network import find_free_port, find_interface, format_tcp_url, resolve_address


def test_resolve_address_resolves_a_host_name():
    assert resolve_address("localhost") == ip_address("127.0.0.1")


def test_format_tcp_url_for_ipv6_is_accepted_by_torch():
    try:
        port = find_free_port("::1")
    except OSError as error:
        if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
            raise
        pytest.skip("needs IPv6 on the loopback interface")
    address = resolve_address("::1")
    assert find_interface(address) == find_interface(ip_address("127.0.0.1")) is not None
    store, *_ = next(dist.rendezvous(format_tcp_url(address, port), rank=0, world_size=1))
    assert (store.host, store.port) == ("::1", port)
