"""Prepares a process for its connections to the other workers. The user's own environment variables always win."""

import os
import resource
import sys

import psutil

LOOPBACK = "127.0.0.1"


def stay_on_loopback() -> None:
    """Keep gloo and NCCL on loopback. They would otherwise listen on the address that the host's name resolves to."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


def use_interface_of(address: str) -> None:
    """Point gloo at the network that Ray uses, since a host's name may resolve to an address no peer can reach."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def raise_open_files_limit() -> None:
    """Allow as many open files as the system does. Each connection is one, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS reports no hard limit, and yet refuses a soft one above its OPEN_MAX.
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 10240) if sys.platform == "darwin" else hard, hard))


def connect_gloo_lazily() -> None:
    """Make gloo connect two ranks when they first exchange a tensor, instead of all pairs whenever a group is made."""
    os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")
