"""Differentiable collectives on plain tensors, for the heads, context and expert parallelism, and Megatron's adapters.

The differentiable collectives of torch 2.13 either fail on a gloo group that leaves out rank 0, or have only one of the
backward passes needed here. So each function pairs two of torch's functional collectives, which `torch.compile` traces.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

_functional: Any = torch.ops._c10d_functional


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Callable[[Tensor], Tensor], backward: Callable[[Tensor], Tensor]) -> Any:
        ctx.adjoint = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return ctx.adjoint(grads[0]), None, None


def _paired(x: Tensor, forward: Callable[[Tensor], Tensor], backward: Callable[[Tensor], Tensor]) -> Tensor:
    result: Any = _Paired.apply(x, forward, backward)
    return result


def _same(x: Tensor) -> Tensor:
    return x.view_as(x)


def _sum(x: Tensor, group: ProcessGroup) -> Tensor:
    return _functional.wait_tensor(_functional.all_reduce(x.contiguous(), "sum", group.group_name))


def _gather(x: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    full = _functional.all_gather_into_tensor(x.movedim(dim, 0).contiguous(), group.size(), group.group_name)
    return _functional.wait_tensor(full).movedim(0, dim)


def _scatter_sum(x: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    part = _functional.reduce_scatter_tensor(x.movedim(dim, 0).contiguous(), "sum", group.size(), group.group_name)
    return _functional.wait_tensor(part).movedim(0, dim)


def _exchange(x: Tensor, group: ProcessGroup, send: list[int], receive: list[int]) -> Tensor:
    return _functional.wait_tensor(_functional.all_to_all_single(x.contiguous(), receive, send, group.group_name))


def copy_to_tensor_parallel_region(x: Tensor, group: ProcessGroup) -> Tensor:
    """Return `x` unchanged, and all-reduce its gradient in the backward pass (Megatron's f)."""
    return _paired(x, _same, partial(_sum, group=group))


def reduce_from_parallel_region(x: Tensor, group: ProcessGroup) -> Tensor:
    """All-reduce `x`, and pass its gradient on unchanged (Megatron's g). Every rank must use the sum alike."""
    return _paired(x, partial(_sum, group=group), _same)


def gather_from_sequence_parallel_region(x: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """All-gather along `dim` for work that differs between the ranks. The backward pass is a reduce-scatter."""
    return _paired(x, partial(_gather, group=group, dim=dim), partial(_scatter_sum, group=group, dim=dim))


def gather_from_parallel_region(x: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """All-gather along `dim` for work that every rank repeats. The backward pass keeps this rank's slice."""
    return _paired(x, partial(_gather, group=group, dim=dim), lambda grad: grad.chunk(group.size(), dim)[group.rank()])


def reduce_scatter_to_sequence_parallel_region(x: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """Reduce-scatter along `dim`. The backward pass is an all-gather."""
    return _paired(x, partial(_scatter_sum, group=group, dim=dim), partial(_gather, group=group, dim=dim))


def all_to_all(x: Tensor, group: ProcessGroup, send: list[int], receive: list[int]) -> Tensor:
    """Send `send[r]` rows of `x` to rank r and receive `receive[r]` rows from it. The backward pass reverses that."""
    there = partial(_exchange, group=group, send=send, receive=receive)
    return _paired(x, there, partial(_exchange, group=group, send=receive, receive=send))


def start_transfers(
    group: ProcessGroup, sends: list[tuple[Tensor, int]], receives: list[tuple[Tensor, int]]
) -> Callable[[], None]:
    """Start sending and receiving (tensor, rank in group) pairs as one batch. Returns the function that waits."""
    ops = [dist.P2POp(dist.isend, tensor, group=group, group_peer=peer) for tensor, peer in sends]
    ops += [dist.P2POp(dist.irecv, tensor, group=group, group_peer=peer) for tensor, peer in receives]
    pending = dist.batch_isend_irecv(ops) if ops else []

    def wait() -> None:
        for work in pending:
            work.wait()

    return wait
