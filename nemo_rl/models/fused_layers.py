"""Faster versions of Llama's RMSNorm, gated MLP and rotary embedding, which keep half as much for the backward pass.

transformers copies these layers into most model families, so a layer is recognised by its source and not by its name.
Under `torch.compile`, transformers' own code runs instead, since the compiler fuses it and chooses what to keep.
"""

import ast
import inspect
import textwrap
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm, apply_rotary_pos_emb, rotate_half

from nemo_rl.kernels.cpu import pointwise
from nemo_rl.kernels.linear import derivable, linear

_fuse_rotation = ContextVar("fuse_rotation", default=False)


def use_fused_layers(model: nn.Module) -> None:
    """Give the faster `forward` to each module of `model` that has one. Other models of its class run as before."""
    # Methods and not partials, which `torch.compile` tells apart by identity, and so would compile each layer anew.
    for module in model.modules():
        if type(module) is nn.Linear:
            module.forward = MethodType(_linear, module)
        elif _same_code(module, LlamaRMSNorm):
            module.forward = MethodType(_norm, module)
        elif _same_code(module, LlamaMLP) and not any(True for _ in module.get_submodule("act_fn").parameters()):
            module.forward = MethodType(_mlp, module)
        elif _hook_rotation(type(module).forward):
            module.forward = MethodType(_attention, module)


def narrow_frozen_mlps(model: nn.Module) -> None:
    """Store a frozen model's MLP weights in bf16 where that loses nothing, as with weights read from bf16 files.

    The matrix products still run in fp32.
    """
    for mlp in (module for module in model.modules() if _same_code(module, LlamaMLP)):
        for layer in mlp.children():
            if type(layer) is nn.Linear and torch.equal((narrow := layer.weight.bfloat16()).float(), layer.weight):
                layer.weight.data = narrow


def _same_code(module: nn.Module, known: type[nn.Module]) -> bool:
    return _same_function(type(module).forward, known.forward)


def _same_function(function: object, known: object) -> bool:
    return _statements(function) == _statements(known) != ""


@cache
def _statements(function: Any) -> str:
    """Return a function's body without its docstring, comments or layout, or "" if it is wrapped or has no source."""
    try:
        (node,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except (OSError, SyntaxError, TypeError):
        return ""
    if not isinstance(node, ast.FunctionDef) or hasattr(function, "__wrapped__"):
        return ""
    return "\n".join(map(ast.unparse, node.body[ast.get_docstring(node) is not None :]))


@cache
def _hook_rotation(forward: Any) -> bool:
    """If an attention's `forward` calls Llama's rotary embedding, route that call through `_rotated` and return true.

    transformers 5 looks `apply_rotary_pos_emb` up in the family's module, so there is no hook for a single model. The
    replacement therefore calls transformers' function, except inside an `_attention`.
    """
    family: Any = inspect.getmodule(forward)
    rotation = getattr(family, "apply_rotary_pos_emb", None)
    same = rotation is _rotated or _same_function(rotation, apply_rotary_pos_emb)
    same = same and _same_function(getattr(family, "rotate_half", None), rotate_half)
    if hooked := same and "apply_rotary_pos_emb(" in _statements(forward):
        family.apply_rotary_pos_emb = _rotated
    return hooked


def _attention(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if is_compiling():
        return type(layer).forward(layer, *args, **kwargs)
    token = _fuse_rotation.set(True)
    try:
        return type(layer).forward(layer, *args, **kwargs)
    finally:
        _fuse_rotation.reset(token)


def _rotated(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> tuple[Tensor, Tensor]:
    wanted = not is_compiling() and _fuse_rotation.get() and unsqueeze_dim == 1
    if wanted and pointwise.rotates(q, cos, sin) and pointwise.rotates(k, cos, sin):
        return pointwise.rotate(q, cos, sin), pointwise.rotate(k, cos, sin)
    return apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim)


def _linear(layer: nn.Linear, input: Tensor) -> Tensor:
    return linear(input, layer.weight, layer.bias)


def _norm(layer: Any, hidden_states: Tensor) -> Tensor:
    if is_compiling():
        return type(layer).forward(layer, hidden_states)
    if layer.weight.shape == hidden_states.shape[-1:] and pointwise.fits(hidden_states, layer.weight):
        return pointwise.norm(hidden_states, layer.weight, layer.variance_epsilon)
    if not torch.is_grad_enabled() or type(hidden_states) is not Tensor:
        return type(layer).forward(layer, hidden_states)
    with torch.no_grad():
        scale = hidden_states.float().square().mean(-1, keepdim=True).add_(layer.variance_epsilon).rsqrt_()
    output: Any = _Norm.apply(hidden_states, scale, layer.weight)
    return derivable(output, _normed, hidden_states, scale, layer.weight)


def _normed(x: Tensor, scale: Tensor, weight: Tensor) -> Tensor:
    return weight * (x * scale).to(x.dtype)


class _Norm(torch.autograd.Function):
    """RMSNorm, given `scale`, the inverse root mean square of `x`. The gradient of `x` includes that of `scale`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, scale, weight)
        return _normed(x, scale, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, Tensor]:
        x, scale, weight = ctx.saved_tensors
        unit, grad = x * scale, grads[0].float()
        along = (grad * unit).flatten(0, -2)
        inward = (along @ weight.float()).view_as(scale) / x.shape[-1]
        return (grad * weight).addcmul_(unit, inward, value=-1).mul_(scale), None, along.sum(0)


def _mlp(layer: Any, x: Tensor) -> Tensor:
    if is_compiling():
        return type(layer).forward(layer, x)
    gate, up = layer.gate_proj(x), layer.up_proj(x)
    if type(layer.act_fn) in (SiLUActivation, nn.SiLU) and gate.shape == up.shape and pointwise.fits(gate, up):
        return layer.down_proj(pointwise.gated(gate, up))
    gated = partial(_gated, layer.act_fn)
    if not torch.is_grad_enabled() or type(gate) is not Tensor:
        return layer.down_proj(gated(gate, up))
    output: Any = _Gated.apply(layer.act_fn, gate, up)
    return layer.down_proj(derivable(output, gated, gate, up))


def _gated(activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
    return activation(gate) * up


class _Gated(torch.autograd.Function):
    """Computes `activation(gate) * up`, and recomputes the activation in the backward pass instead of keeping it."""

    @staticmethod
    def forward(ctx: Any, activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return _gated(activation, gate, up)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        with torch.enable_grad():
            opened = ctx.activation(gate := gate.detach().requires_grad_())
        return None, torch.autograd.grad(opened, gate, grads[0] * up)[0], grads[0] * opened
