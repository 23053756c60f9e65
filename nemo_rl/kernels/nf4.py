"""QLoRA's 4-bit NormalFloat (Dettmers et al., 2023), by bitsandbytes' operators, with a matrix in one row of bytes.

The row holds two codes in each byte, and then the fp32 scale of each block of 64 values. FSDP, a refit and the compiler
thus handle it like any other tensor. Only bitsandbytes' conversions are used. Its products choose a kernel by the size
of the batch, and on a CPU they repack the weight, so a sampler would differ from its trainer.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

BLOCK = 64
_AT_ONCE = 1 << 18  # values that a CPU quantises in one call, which takes 20 bytes for each


@cache
def _operators() -> Any:
    import bitsandbytes  # noqa: F401  # It registers the operators, and takes a second to import.

    return torch.ops.bitsandbytes


def fits(shape: Sequence[int]) -> bool:
    """Whether a matrix of this shape, or a stack of them, can be packed."""
    rows, columns = shape[-2:]
    return columns >= 8 and rows * columns % (8 if len(shape) == 2 else BLOCK) == 0


def packed_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the shape of the bytes that hold a matrix, or a stack of them."""
    size = math.prod(shape[-2:])
    return *shape[:-2], size // 2 + 4 * -(-size // BLOCK)


def rows_of(packed: Tensor, columns: int) -> int:
    """Return the number of rows of a packed matrix that has this many columns."""
    return packed.shape[-1] * BLOCK // (BLOCK // 2 + 4) // columns


def quantize(weight: Tensor) -> Tensor:
    """Pack a matrix, or a stack of them, on the device where it is."""
    values, stack = weight.flatten(), weight.shape[:-2]
    pieces = values.split(_AT_ONCE if values.is_cpu else len(values))
    parts = [_operators().quantize_4bit(piece, BLOCK, "nf4", torch.uint8) for piece in pieces]
    return torch.cat([torch.cat(own).view(torch.uint8).view(*stack, -1) for own in zip(*parts, strict=True)], -1)


def dequantize(packed: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return the matrix of this [rows, columns] `shape` that is packed, or the stack of them."""
    size, stack = math.prod(shape), packed.shape[:-1]
    codes, scales = packed[..., : size // 2].flatten(), packed[..., size // 2 :].flatten().view(torch.float32)
    blocks = (size,) if size % BLOCK else (len(scales), BLOCK)  # a CPU's threads divide the first dimension
    return _operators().dequantize_4bit(codes, scales, BLOCK, "nf4", blocks, dtype).view(*stack, *shape)
