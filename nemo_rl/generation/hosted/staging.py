"""Hands a bucket of weights from a worker to the engine's rank on the same device, by shared memory or CUDA IPC."""

import mmap
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nemo_rl.cluster.packed import BufferLayout

_HEADER = 256
"""The size of the shared file's header, whose first byte the reader sets when done. On a CPU, the tensors follow."""


@dataclass(frozen=True)
class BufferRef:
    """Tells another process how to open one worker's `StagingBuffer`."""

    contents: BufferLayout
    path: str
    cuda_handle: tuple[Any, ...] | None


@dataclass(frozen=True)
class Staged:
    """A bucket of new weights, of which each worker of a replica holds a copy on its device.

    This object holds only references to those copies, so it can be pickled and sent to the engine's own workers.
    """

    refs: list[BufferRef]

    def open(self, rank: int) -> dict[str, Tensor]:
        """Copy the bucket from worker `rank` into the caller's own memory, on the same device.

        The tensors are unsharded, and named as in a Hugging Face checkpoint's files.
        """
        ref = self.refs[rank]
        with open(ref.path, "r+b") as file:
            shared = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
        if ref.cuda_handle:
            _, handle, *rest = ref.cuda_handle  # its device index counts the worker's visible devices, not ours
            if torch.__version__ < "2.13" and handle[1:2] == b"c":
                handle = b"\x02" + handle[1:]  # older torch refuses version 3, whose cudaMalloc handles are the same
            storage = torch.UntypedStorage._new_shared_cuda(torch.cuda.current_device(), handle, *rest)
            buffer = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone()
            torch.cuda.current_stream().synchronize()
        else:
            buffer = shared[_HEADER:].clone()
        shared[0] = 1
        return ref.contents.views(buffer)


class StagingBuffer:
    """A worker's copy of a bucket. Its shared memory is anonymous, so it needs no room in /dev/shm and cannot leak."""

    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        contents, cuda = BufferLayout.of(tensors), device.type == "cuda"
        self._file = os.fdopen(os.memfd_create("nemo_rl refit"), "r+b")
        self._file.truncate(_HEADER + (0 if cuda else contents.nbytes))
        self._shared = torch.frombuffer(mmap.mmap(self._file.fileno(), 0), dtype=torch.uint8)
        self._buffer = _shareable_buffer(contents.nbytes, device) if cuda else self._shared[_HEADER:]
        contents.fill(self._buffer, tensors)
        handle = self._buffer.untyped_storage()._share_cuda_() if cuda else None
        self.ref = BufferRef(contents, f"/proc/{os.getpid()}/fd/{self._file.fileno()}", handle)

    @property
    def was_read(self) -> bool:
        """Whether the engine has copied the bucket, so that it may be freed."""
        return bool(self._shared[0])

    def close(self) -> None:
        cuda = self._buffer.is_cuda
        del self._buffer, self._shared
        self._file.close()
        if cuda:
            torch.cuda.ipc_collect()


def _shareable_buffer(nbytes: int, device: torch.device) -> Tensor:
    """Allocate with `expandable_segments` off, and then put the allocator's settings back.

    Another process can open an expandable segment only if it may trace this one, which most systems forbid a child.
    """
    settings = torch._C._accelerator_getAllocatorSettings()
    # torch resets most of the options that a call leaves out.
    torch._C._accelerator_setAllocatorSettings(re.sub(r"(expandable_segments\s*:\s*)True", r"\1False", settings))
    try:
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)
