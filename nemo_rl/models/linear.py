"""Linear layers that use oneDNN for large fp32 products on an x86 CPU.

torch 2.13 sends those to MKL, which took twice as long on an AMD EPYC with AVX-512.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_AVAILABLE = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
# With a smaller weight, oneDNN's set-up costs more than it saves.
SMALLEST_WEIGHT = 2**16


def _suits(x: Tensor, weight: Tensor) -> bool:
    return (
        _AVAILABLE
        and weight.is_cpu
        and weight.numel() >= SMALLEST_WEIGHT
        and type(weight) in (Tensor, nn.Parameter)
        and x.dtype == weight.dtype == torch.float32
        and x.numel() > 0
    )


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")  # pyright: ignore[reportCallIssue]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return _onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad = grads[0].reshape(-1, len(weight)).contiguous()
        for_x, for_weight, for_bias = ctx.needs_input_grad
        return (
            _onednn(grad, weight.T).view(*grads[0].shape[:-1], -1) if for_x else None,
            _onednn(grad.T, x.reshape(len(grad), -1).contiguous().T) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The same as `torch.nn.functional.linear`."""
    if not _suits(x, weight):
        return nn.functional.linear(x, weight, bias)
    result: Any = _Linear.apply(x, weight, bias) if torch.is_grad_enabled() else _onednn(x, weight, bias)
    return result


def use_fast_linear(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.forward = partial(_forward, module)


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    return linear(input, layer.weight, layer.bias)
