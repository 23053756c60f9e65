"""Moves tensors' memory to the host and back, for an engine that shares the device."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor

from nemo_rl.cluster.devices import release_cache


class Offload:
    """Offloads tensors by resizing their storages, so that views, optimizers and FSDP's references all stay valid."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._away: list[tuple[UntypedStorage, UntypedStorage]] = []

    @property
    def nbytes(self) -> int:
        """The device memory that `come_back` will allocate."""
        return sum(kept.nbytes() for _, kept in self._away)

    def leave(self, tensors: Iterable[Tensor]) -> None:
        """Copy the tensors to the host and free their device memory. They must not be read until `come_back`."""
        for tensor in tensors:
            storage = (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).untyped_storage()
            if storage.device == self._device and storage.nbytes() and storage.resizable():
                self._away.append((storage, UntypedStorage(storage.nbytes()).copy_(storage)))  # pyright: ignore[reportArgumentType]
                storage.resize_(0)
        release_cache(self._device)

    def come_back(self) -> None:
        """Move all offloaded tensors back to the device."""
        while self._away:
            storage, kept = self._away[-1]
            storage.resize_(kept.nbytes())  # if this runs out of memory, the copy is still there for another try
            storage.copy_(kept)
            self._away.pop()
