"""A linear layer whose frozen weight is stored in another precision than it computes in, such as bf16 or NF4.

The weight is converted for each product, and again in the backward pass. Both products are operators of their own,
since the compiler would otherwise notice that the two conversions are the same, and keep the result of the first.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from nemo_rl.kernels import nf4
from nemo_rl.kernels.matmul import product

_WIDENED_AT_ONCE = 1 << 21


def _rows(weight: Tensor, columns: int) -> int:
    return nf4.rows_of(weight, columns) if weight.dtype == torch.uint8 else len(weight)


def _converted(weight: Tensor, columns: int, dtype: torch.dtype) -> Iterator[Tensor]:
    """Yield the weight in `dtype`. A CPU widens it a few rows at a time, each block in the place of the last."""
    if weight.dtype == torch.uint8:
        yield nf4.dequantize(weight, (_rows(weight, columns), columns), dtype)
    elif weight.is_cpu and weight.dtype != dtype == torch.float32:
        room = weight.new_empty(max(_WIDENED_AT_ONCE, columns), dtype=dtype)  # of one size, or the heap fragments
        yield from (room[: rows.numel()].view(rows.shape).copy_(rows) for rows in weight.split(len(room) // columns))
    else:
        yield weight.to(dtype)


def _output(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows, start, output = _rows(weight, x.shape[-1]), 0, None
    for block in _converted(weight, x.shape[-1], x.dtype):
        if len(block) == rows:
            return product(x, block, bias).contiguous().detach()  # a view could not be changed in place
        output = x.new_empty(*x.shape[:-1], rows) if output is None else output
        output[..., start : start + len(block)] = product(x, block)
        start += len(block)
    assert output is not None
    return output if bias is None else output.add_(bias)


def input_gradient(grad: Tensor, weight: Tensor, columns: int) -> Tensor:
    """Return `grad @ weight` in the dtype of `grad`, for a weight with this many `columns`."""
    start, total = 0, None
    for block in _converted(weight, columns, grad.dtype):
        part = product(grad[..., start : start + len(block)].contiguous(), block.T)
        start, total = start + len(block), part if total is None else total.add_(part)
    assert total is not None
    return total.contiguous()


_forward: Any = torch.library.custom_op("nemo_rl::frozen_linear", _output, mutates_args=())
_forward.register_fake(lambda x, weight, bias: x.new_empty(*x.shape[:-1], _rows(weight, x.shape[-1])))
_backward: Any = torch.library.custom_op("nemo_rl::frozen_linear_backward", input_gradient, mutates_args=())
_backward.register_fake(lambda grad, weight, columns: grad.new_empty(*grad.shape[:-1], columns))


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor | None], output: Tensor) -> None:
    ctx.columns = inputs[0].shape[-1]
    ctx.save_for_backward(inputs[1])


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    of_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if any(ctx.needs_input_grad[2:]) else None
    return _backward(grad, ctx.saved_tensors[0], ctx.columns), None, of_bias


_forward.register_autograd(_gradients, setup_context=_save)


def frozen_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `torch.nn.functional.linear` in the dtype of `x`. A `weight` of bytes is one that `nf4` has packed."""
    recorded = torch.is_grad_enabled() or torch.compiler.is_compiling()
    return (_forward if recorded else _output)(x, weight, bias)
