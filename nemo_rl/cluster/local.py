"""The one worker that lives inside the driver: no Ray, a quick start, and a debugger works."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from nemo_rl.cluster.interface import Rank
from nemo_rl.cluster.network import stay_on_loopback


class LocalRemote:
    """An object in this process, behind the interface of a group's objects."""

    def __init__(self, local: Any) -> None:
        self.local = local

    def call(self, method: str, *args: Any) -> list[Any]:
        return [getattr(self.local, method)(*args)]

    def scatter(self, method: str, args: Sequence[tuple[Any, ...]]) -> list[Any]:
        (only,) = args
        return self.call(method, *only)


class LocalGroup:
    """A group of one. Its process group is shared by later ones, until one is made for another device."""

    size = 1
    store = None

    def __init__(self, device_type: str) -> None:
        self.device_type = device_type
        index = () if device_type == "cpu" else (torch.accelerator.current_device_index(),)
        self._rank = Rank(0, 1, torch.device(device_type, *index))
        backend = dist.get_default_backend_for_device(device_type)  # Automodel takes the mesh's device from it
        if dist.is_initialized() and dist.get_backend() != backend:
            dist.destroy_process_group()
        if not dist.is_initialized():
            stay_on_loopback()
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

    def create(self, factory: Callable[..., Any], *args: Any) -> LocalRemote:
        return LocalRemote(factory(self._rank, *args))
