"""Collectives that autograd can go through, each named with its adjoint.

These are written out because the differentiable ones in torch 2.13 either fail on a gloo group that leaves out rank 0
or have only one of the adjoints needed here. Under `torch.compile`, each is the functional collective that the compiler
knows, with the same adjoint.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributed import ProcessGroup

_functional: Any = torch.ops._c10d_functional
# torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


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
    if is_compiling():
        return _functional.wait_tensor(_functional.all_reduce(x.contiguous(), "sum", group.group_name))
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x, group=group)
    return x


def _gather(x: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    x = x.movedim(dim, 0).contiguous()
    if is_compiling():
        whole = _functional.all_gather_into_tensor(x, group.size(), group.group_name)
        return _functional.wait_tensor(whole).movedim(0, dim)
    whole = x.new_empty(len(x) * group.size(), *x.shape[1:])
    _all_gather(whole, x, group=group)
    return whole.movedim(0, dim)


def _scatter_sum(x: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    x = x.movedim(dim, 0).contiguous()
    if is_compiling():
        part = _functional.reduce_scatter_tensor(x, "sum", group.size(), group.group_name)
        return _functional.wait_tensor(part).movedim(0, dim)
    part = x.new_empty(len(x) // group.size(), *x.shape[1:])
    _reduce_scatter(part, x, group=group)
    return part.movedim(0, dim)


def _exchange(x: Tensor, group: ProcessGroup, send: list[int], receive: list[int]) -> Tensor:
    if is_compiling():
        return _functional.wait_tensor(_functional.all_to_all_single(x.contiguous(), receive, send, group.group_name))
    result = x.new_empty(sum(receive), *x.shape[1:])
    dist.all_to_all_single(result, x.contiguous(), receive, send, group=group)
    return result


def fan_out(x: Tensor, group: ProcessGroup) -> Tensor:
    """A replicated tensor enters work that the ranks divide. Backward: sum."""
    return _paired(x, _same, partial(_sum, group=group))


def sum_parts(x: Tensor, group: ProcessGroup) -> Tensor:
    """The ranks' parts add up to a tensor that all of them go on to use alike. Backward: nothing."""
    return _paired(x, partial(_sum, group=group), _same)


def gather_for_parts(x: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """Shards are joined for work that the ranks divide. Backward: sum and scatter."""
    return _paired(x, partial(_gather, group=group, dim=dim), partial(_scatter_sum, group=group, dim=dim))


def gather_replicated(x: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """Shards are joined into a tensor that all ranks go on to use alike. Backward: take one's own shard."""
    return _paired(x, partial(_gather, group=group, dim=dim), lambda grad: grad.chunk(group.size(), dim)[group.rank()])


def scatter_sum(x: Tensor, group: ProcessGroup, dim: int) -> Tensor:
    """The ranks' parts add up, and each keeps a shard of the sum. Backward: gather."""
    return _paired(x, partial(_scatter_sum, group=group, dim=dim), partial(_gather, group=group, dim=dim))


def all_to_all(x: Tensor, group: ProcessGroup, send: list[int], receive: list[int]) -> Tensor:
    """`send[r]` rows go to rank r and `receive[r]` come from it. Backward: the way back."""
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
