"""A single worker that runs inside the driver. It needs no Ray, starts quickly, and works with a debugger."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist

from nemo_rl.cluster.interface import Rank
from nemo_rl.cluster.network import stay_on_loopback


class LocalRemote:
    """A `Remote` for an object in this process."""

    def __init__(self, local: Any) -> None:
        self.local = local

    def call(self, method: str, *args: Any) -> list[Any]:
        return [getattr(self.local, method)(*args)]

    def scatter(self, method: str, args: Sequence[tuple[Any, ...]]) -> list[Any]:
        (only,) = args
        return self.call(method, *only)

    def scatter_to_survivors(self, method: str, args: Sequence[tuple[Any, ...]], together: int) -> list[Any]:
        return self.scatter(method, args)

    def replace_lost(self) -> None:
        """Do nothing, because this worker is never lost without the driver."""


class LocalGroup:
    """A `WorkerGroup` of this process alone. Later groups reuse its process group if it suits their device."""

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

    def reserved(self) -> nullcontext[None]:
        return nullcontext()

    def interrupt(self, function: Callable[[], None]) -> None:
        function()
