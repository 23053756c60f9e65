"""Hands a bucket of weights from a worker to the engine's rank on the same device: shared memory, or CUDA IPC."""

import mmap
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nemo_rl.cluster.packed import Contents

_HEADER = 256
"""The shared file begins with a byte that the reader sets. On a CPU, the tensors follow."""


@dataclass(frozen=True)
class Slot:
    """Where one worker has put a bucket."""

    contents: Contents
    path: str
    cuda_handle: tuple[Any, ...] | None


@dataclass(frozen=True)
class Staged:
    """A bucket, as each worker of a replica holds it. It is small, and can be pickled to the engine's own workers."""

    slots: list[Slot]

    def open(self, rank: int) -> dict[str, Tensor]:
        """Whole tensors, named as in a Hugging Face checkpoint's files, in the caller's memory on its device."""
        slot = self.slots[rank]
        with open(slot.path, "r+b") as file:
            shared = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
        if slot.cuda_handle:
            _, handle, *rest = slot.cuda_handle  # its device index counts the worker's visible devices, not ours
            if torch.__version__ < "2.13" and handle[1:2] == b"c":
                handle = b"\x02" + handle[1:]  # older torch refuses version 3, whose cudaMalloc handles are the same
            storage = torch.UntypedStorage._new_shared_cuda(torch.cuda.current_device(), handle, *rest)
            buffer = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone()
            torch.cuda.current_stream().synchronize()
        else:
            buffer = shared[_HEADER:].clone()
        shared[0] = 1
        return slot.contents.views(buffer)


class Stage:
    """The worker's end. The memory has no name, so it needs no room in /dev/shm, and no crash leaves it behind."""

    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        contents, cuda = Contents.of(tensors), device.type == "cuda"
        self._file = os.fdopen(os.memfd_create("nemo_rl refit"), "r+b")
        self._file.truncate(_HEADER + (0 if cuda else contents.nbytes))
        self._shared = torch.frombuffer(mmap.mmap(self._file.fileno(), 0), dtype=torch.uint8)
        self._buffer = (
            torch.empty(contents.nbytes, dtype=torch.uint8, device=device) if cuda else self._shared[_HEADER:]
        )
        contents.fill(self._buffer, tensors)
        handle = self._buffer.untyped_storage()._share_cuda_() if cuda else None
        self.slot = Slot(contents, f"/proc/{os.getpid()}/fd/{self._file.fileno()}", handle)

    @property
    def taken(self) -> bool:
        return bool(self._shared[0])

    def close(self) -> None:
        cuda = self._buffer.is_cuda
        del self._buffer, self._shared
        self._file.close()
        if cuda:
            torch.cuda.ipc_collect()
