"""A linear layer that saves less for its backward pass than torch's, and accumulates its weight's gradient in place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.kernels.cpu import dense
from nemo_rl.kernels.frozen_linear import frozen_linear
from nemo_rl.kernels.matmul import add_outer, product


def derivable(tensor: Tensor, derive: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    """Mark `tensor` as equal to `derive(*sources)`, so that a linear layer recomputes it in the backward pass.

    The layer then saves the sources in its place, which costs nothing if their own backward pass saves them too.
    """
    vars(tensor)["derivation"] = tensor._version, derive, [source.detach() for source in sources]
    return tensor


def running_gradient(weight: Tensor) -> Tensor | None:
    """Return `weight.grad` if a backward pass may add to it directly. Hooks, such as FSDP's, rule that out."""
    plain = type(weight) is nn.Parameter and not (weight._backward_hooks or weight._post_accumulate_grad_hooks)
    return weight.grad if plain else None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        version, ctx.derive, sources = getattr(x, "derivation", (None, None, []))
        if version != x._version:
            ctx.derive, sources = lambda x: x, [x]
        ctx.save_for_backward(weight, *(sources if weight.requires_grad else ()))
        ctx.weight = weight  # the parameter itself: under activation checkpointing, the saved one is an alias
        return product(x, weight, bias).detach()  # with a bias it is a view, which could not be changed in place

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        weight, *sources = ctx.saved_tensors
        grad = dense(grads[0]).view(-1, len(weight))
        for_x, for_weight, for_bias = ctx.needs_input_grad
        grad_weight = None
        if for_weight:
            x = ctx.derive(*sources).reshape(len(grad), weight.shape[1]).contiguous()
            if (total := running_gradient(ctx.weight)) is None:
                grad_weight = product(grad.T, x.T)
            else:
                add_outer(total, grad, x)
        grad_x = product(grad, weight.T).view(*grads[0].shape[:-1], weight.shape[1]) if for_x else None
        return grad_x, grad_weight, grad.sum(0) if for_bias else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute the same as `torch.nn.functional.linear`. A frozen weight may be stored in another precision."""
    if weight.dtype != x.dtype:
        return frozen_linear(x, weight, bias)
    if torch.compiler.is_compiling():
        return nn.functional.linear(x, weight, bias)
    if not torch.is_grad_enabled():
        return product(x, weight, bias)
    if type(x) is not Tensor or type(weight) not in (Tensor, nn.Parameter):
        return nn.functional.linear(x, weight, bias)
    result: Any = _Linear.apply(x, weight, bias)
    return result
