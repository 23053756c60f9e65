"""Chooses the network interface for the workers' collectives. The user's own `*_SOCKET_IFNAME` always wins."""

import os

import psutil

LOOPBACK = "127.0.0.1"


def stay_on_loopback() -> None:
    """Keep gloo and NCCL on loopback. They would otherwise listen on the address that the host's name resolves to."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


def use_interface_of(address: str) -> None:
    """Point gloo at the network that Ray uses, since a host's name may resolve to an address no peer can reach."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
