"""Calls the C attention kernel for CPUs, which takes all of a layer's unmasked blocks at once.

Tensors are [rows, heads, tokens, dim] in fp32. Keys and values may have many rows, and the others have one. The kernel
accumulates into its outputs in place.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from nemo_rl.kernels import cpu

# Each part of a KV head's backward pass has its own copy of the keys' and values' gradients.
_MOST_PARTS = 8


def fits(query: Tensor, value: Tensor) -> bool:
    """Whether the kernel is available and takes this head size and these tensors."""
    dim = query.shape[-1]
    return dim % (2 * cpu.WIDEST) == 0 and dim <= 512 and cpu.takes(query, value)


def table(blocks: Sequence[tuple[int, int, int, int, int, bool]]) -> Tensor:
    """Build the kernel's table from (query start, query end, key row, key start, key end, causal) tuples."""
    return torch.tensor([block for block in blocks if block[0] < block[1] and block[3] < block[4]], dtype=torch.long)


def forward(
    query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, blocks: Tensor, scale: float
) -> None:
    """Merge the blocks' attention into `output` and its [1, heads, tokens] `lse`, which start as 0 and -inf."""
    _attend([*map(_dense, (query, key, value)), output, lse], blocks, scale, parts_of(key))


def backward(saved: Sequence[Tensor], grad: Tensor, totals: Sequence[Tensor], blocks: Tensor, scale: float) -> None:
    """Add the gradients of the query, key and value to `totals`. `saved` has the five tensors of `forward`."""
    query, key, value, output, lse = saved
    parts = min(parts_of(key), _MOST_PARTS)
    copies = [x.new_zeros(parts, *x.shape[1:]) for x in (key, value)]
    query, key, value, grad = map(_dense, (query, key, value, grad))
    of_query = _dense(totals[0])
    _attend([query, key, value, _dense(output), lse, grad, of_query, *copies], blocks, scale, parts)
    totals[0].copy_(of_query)
    for total, own in zip(totals[1:], copies, strict=True):
        total += own.sum(0)


def _dense(x: Tensor) -> Tensor:
    return x if type(x) is Tensor and x.stride(-1) == 1 else cpu.dense(x)


def parts_of(key: Tensor) -> int:
    """Return the number of tasks to cut each KV head into, so that all threads get equally many."""
    return torch.get_num_threads() // math.gcd(torch.get_num_threads(), key.shape[1])


def views(tensors: list[Tensor]) -> list[int]:
    """List each tensor's address and strides for the kernel, with zeros for those that only a backward pass has."""
    assert cpu.takes(*tensors)
    return [number for x in tensors for number in (x.data_ptr(), *x.stride()[:3])] + [0] * 4 * (9 - len(tensors))


def _attend(tensors: list[Tensor], blocks: Tensor, scale: float, parts: int) -> None:
    (_, heads, _, dim), kv_heads = tensors[0].shape, tensors[1].shape[1]
    cpu.call("attend", views(tensors), blocks, len(blocks), kv_heads, heads // kv_heads, dim, float(scale), parts)
