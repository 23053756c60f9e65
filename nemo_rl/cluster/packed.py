"""Tensors laid end to end in one buffer. Engines' environments import this, so it needs only torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

_ALIGNMENT = 256


@dataclass(frozen=True)
class Contents:
    """Each tensor's dtype, shape and first byte, and the buffer's length."""

    entries: dict[str, tuple[torch.dtype, tuple[int, ...], int]]
    nbytes: int

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> Self:
        entries, end = {}, 0
        for name, tensor in tensors.items():
            entries[name] = tensor.dtype, tuple(tensor.shape), end
            end += math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT
        return cls(entries, end)

    def views(self, buffer: Tensor) -> dict[str, Tensor]:
        """The tensors inside a buffer of bytes."""
        return {
            name: buffer[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
            for name, (dtype, shape, start) in self.entries.items()
        }

    def fill(self, buffer: Tensor, tensors: Mapping[str, Tensor]) -> None:
        for name, view in self.views(buffer).items():
            view.copy_(tensors[name].detach())
