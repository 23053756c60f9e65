"""Which network interface the workers' collectives use."""

import os


def stay_on_loopback() -> None:
    """Gloo and NCCL would otherwise listen on the address that the host's name resolves to."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
