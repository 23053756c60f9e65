"""Lays tensors end to end in one flat buffer. Engines' environments import this module, so it needs only torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

_ALIGNMENT = 256


@dataclass(frozen=True)
class BufferLayout:
    """The layout of a flat buffer: each tensor's dtype, shape and byte offset by name, and the total size in bytes."""

    entries: dict[str, tuple[torch.dtype, tuple[int, ...], int]]
    nbytes: int

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> Self:
        """Compute a layout for these tensors, each aligned to 256 bytes."""
        entries, end = {}, 0
        for name, tensor in tensors.items():
            entries[name] = tensor.dtype, tuple(tensor.shape), end
            end += math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT
        return cls(entries, end)

    def views(self, buffer: Tensor) -> dict[str, Tensor]:
        """Return the tensors as views of `buffer`, a one-dimensional uint8 tensor."""
        return {
            name: buffer[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
            for name, (dtype, shape, start) in self.entries.items()
        }

    def fill(self, buffer: Tensor, tensors: Mapping[str, Tensor]) -> None:
        """Copy the tensors into their places in `buffer`."""
        for name, view in self.views(buffer).items():
            view.copy_(tensors[name].detach())
