"""Calls `torch.compile` so that one graph serves packed sequences of every length."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from nemo_rl.kernels.compile_cache import keep_compiled_code

_OPTIONS = {
    # Round to bf16 wherever transformers does, so that the trainer stays as near to the engine as it is uncompiled.
    "emulate_precision_casts": True,
    # In torch 2.13 this fusion depends on the number of rows, so a longer row would compile the layer again.
    "triton.mix_order_reduction": False,
}
# One function serves each kind of layer of each model in the process, with and without a gradient. torch allows 8.
_MOST_GRAPHS = 256


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    keep_compiled_code()
    return torch.compile(function, fullgraph=True, dynamic=False, options=dict(_OPTIONS))


def run_compiled(function: Callable[..., Any], *args: Any) -> Any:
    """Run `function` as one graph, in which only what has been marked as dynamic may vary."""
    with torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS):
        return _compiled(function)(*args)


def of_any_length(tensor: Tensor, dim: int) -> Tensor:
    """Prepare an input of compiled code whose size along `dim` is dynamic. Compiling raises if it fixes that size."""
    plain: Any = _Plain.apply(tensor)
    torch._dynamo.mark_dynamic(plain, dim)
    return plain


class _Plain(torch.autograd.Function):
    """The identity, but the result has standard strides and is not a view. Dynamo would specialise on either."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.contiguous().view(-1).view(x.shape).detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return grads[0]
