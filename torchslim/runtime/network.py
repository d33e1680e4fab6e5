"""Finds the network interface on which the other machines of a job can be reached."""

import os
import socket
import struct
import sys
from contextlib import suppress
from ipaddress import ip_address

import torch.distributed as dist

_SIOCGIFADDR = 0x8915  # Linux's request for an interface's IPv4 address.


def choose_gloo_interface(store: dist.Store, rank: int, world_size: int) -> None:
    """Sets `GLOO_SOCKET_IFNAME`, unless the user has. Every rank must call it.

    Gloo would take its address from the host name, which often resolves to loopback.
    """
    own = _source_address(os.environ["MASTER_ADDR"])
    store.set(f"address/{rank}", own)
    if "GLOO_SOCKET_IFNAME" in os.environ or sys.platform != "linux" or not own:
        return
    if ip_address(own).is_loopback:  # The master's own machine: it goes by the way to another.
        addresses = (store.get(f"address/{other}").decode() for other in range(world_size))
        remote = next((each for each in addresses if each and not ip_address(each).is_loopback), "")
        own = _source_address(remote or "127.0.0.1")
    if interface := _interface_of(own):
        os.environ["GLOO_SOCKET_IFNAME"] = interface


def _source_address(host: str) -> str:
    """This machine's IPv4 address on its route to `host`, or nothing. No packet is sent."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return probe.getsockname()[0]
    return ""


def _interface_of(address: str) -> str | None:
    import fcntl  # Windows has none.

    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # It has no address.
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(reply[20:24]) == address:
                    return name
    return None
