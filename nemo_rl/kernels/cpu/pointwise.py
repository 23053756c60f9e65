"""RMSNorm, SwiGLU and RoPE as fused C kernels for a CPU, where torch would make several passes over memory."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from nemo_rl.kernels import cpu
from nemo_rl.kernels.linear import derivable

# Only toy models have narrower layers. They would gain nothing, so they keep transformers' own code and rounding.
NARROWEST = 128
_SUMMED_ROWS = 32


def fits(x: Tensor, *others: Tensor) -> bool:
    """Whether the RMSNorm and SwiGLU kernels take these tensors."""
    return x.shape[-1] >= NARROWEST and x.shape[-1] % cpu.WIDEST == 0 and cpu.takes(x, *others)


def _run(function: Any, kernel: Any, *inputs: Tensor) -> Tensor:
    inputs = tuple(x.contiguous() for x in inputs)
    return derivable(function(*inputs), kernel, *inputs) if torch.is_grad_enabled() else kernel(*inputs)


def norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Compute RMSNorm over the last dimension."""
    return _run(partial(_Norm.apply, float(epsilon)), partial(_norm, float(epsilon)), x, weight)


def _norm(epsilon: float, x: Tensor, weight: Tensor) -> Tensor:
    cpu.call("norm", x, weight, output := torch.empty_like(x), x.numel() // len(weight), len(weight), epsilon)
    return output


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, epsilon: float, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.epsilon = epsilon
        return _norm(epsilon, x, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        rows, width = x.numel() // len(weight), len(weight)
        of_x, of_weight = torch.empty_like(x), x.new_zeros(-(-rows // _SUMMED_ROWS), width)
        tensors = cpu.dense(grads[0]), x, weight, of_x, of_weight
        cpu.call("norm_backward", *tensors, _SUMMED_ROWS, rows, width, ctx.epsilon)
        return None, of_x, of_weight.sum(0)


def gated(gate: Tensor, up: Tensor) -> Tensor:
    """Compute SwiGLU's `silu(gate) * up`, for two tensors of the same shape."""
    return _run(_Gated.apply, _gated, gate, up)


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    cpu.call("gated", gate, up, output := torch.empty_like(gate), gate.numel())
    return output


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _gated(gate, up)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        results = torch.empty_like(gate), torch.empty_like(gate)
        cpu.call("gated_backward", cpu.dense(grads[0]), gate, up, *results, gate.numel())
        return results


def rotates(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """Whether the RoPE kernel takes `x`, which is [batch, heads, tokens, size]."""
    whole = x.dim() == 4 and cos.shape == sin.shape == (len(x), *x.shape[2:])
    return whole and x.shape[3] % (2 * cpu.WIDEST) == 0 and not cos.requires_grad and cpu.takes(x, cos, sin)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to [batch, heads, tokens, size] `x`, with [batch, tokens, size] `cos` and `sin`."""
    by_token: Any = (_Rotate.apply if torch.is_grad_enabled() else _rotate)(x.transpose(1, 2), cos, sin)
    return by_token.transpose(1, 2)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    (batch, tokens, heads, size), output = x.shape, x.new_empty(x.shape)
    cpu.call("rotate", x.contiguous(), cos.contiguous(), sin.contiguous(), output, batch * tokens, heads, size // 2)
    return output


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(cpu.dense(grads[0]), cos, -sin.roll(sin.shape[-1] // 2, -1)), None, None
