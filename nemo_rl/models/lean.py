"""Llama's norm, gated MLP and rotation with the same arithmetic, keeping half as much for the backward pass.

transformers copies them into most families, so a layer is recognised by its code and not by its name. Under
`torch.compile` they step aside for transformers' own code, since the compiler fuses that and chooses what to keep.
"""

from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from transformers.activations import SiLUActivation
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from nemo_rl.models import fused
from nemo_rl.models.linear import derivable, linear

_ROTATION = "apply_rotary_pos_emb", "rotate_half"


def use_lean_layers(model: nn.Module) -> None:
    # Methods and not partials, which `torch.compile` tells apart by identity, and so would compile each layer anew.
    for module in model.modules():
        if type(module) is nn.Linear:
            module.forward = MethodType(_linear, module)
        elif _same_code(module, LlamaRMSNorm):
            module.forward = MethodType(_norm, module)
        elif _same_code(module, LlamaMLP) and not any(True for _ in module.get_submodule("act_fn").parameters()):
            module.forward = MethodType(_mlp, module)
        elif _rotates_as_llama(own := type(module).forward):
            module.forward = MethodType(_with_fused_rotation(own), module)


def narrow_frozen_mlps(model: nn.Module) -> None:
    """Store in bf16 the fp32 weights that lose nothing by it, as those from bf16 files do. Products stay in fp32."""
    for mlp in (module for module in model.modules() if _same_code(module, LlamaMLP)):
        for layer in mlp.children():
            if type(layer) is nn.Linear and torch.equal((narrow := layer.weight.bfloat16()).float(), layer.weight):
                layer.weight.data, layer.forward = narrow, MethodType(_widened, layer)


def _same_code(module: nn.Module, known: type[nn.Module]) -> bool:
    return _same_function(type(module).forward, known.forward)


def _same_function(function: object, known: object) -> bool:
    own, theirs = (getattr(each, "__code__", None) for each in (function, known))
    return all(getattr(own, part, 0) == getattr(theirs, part, 1) for part in ("co_code", "co_names", "co_consts"))


def _rotates_as_llama(forward: Any) -> bool:
    calls = isinstance(forward, FunctionType) and _ROTATION[0] in forward.__code__.co_names
    return calls and all(_same_function(forward.__globals__.get(n), vars(modeling_llama)[n]) for n in _ROTATION)


def _with_fused_rotation(own: FunctionType) -> Callable[..., Any]:
    # Its own code under other globals, so that other models of the class are left as they are.
    names = own.__globals__ | {_ROTATION[0]: _rotated}
    rebound = FunctionType(own.__code__, names, own.__name__, own.__defaults__, own.__closure__)
    rebound.__kwdefaults__ = own.__kwdefaults__

    def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return (own if is_compiling() else rebound)(layer, *args, **kwargs)

    return forward


def _rotated(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> tuple[Tensor, Tensor]:
    if unsqueeze_dim == 1 and fused.rotates(q, cos, sin) and fused.rotates(k, cos, sin):
        return fused.rotate(q, cos, sin), fused.rotate(k, cos, sin)
    return modeling_llama.apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim)


def _linear(layer: nn.Linear, input: Tensor) -> Tensor:
    return linear(input, layer.weight, layer.bias)


def _widened(layer: nn.Linear, input: Tensor) -> Tensor:
    return linear(input, layer.weight.float(), layer.bias)


def _norm(layer: Any, hidden_states: Tensor) -> Tensor:
    if is_compiling():
        return type(layer).forward(layer, hidden_states)
    if layer.weight.shape == hidden_states.shape[-1:] and fused.fits(hidden_states, layer.weight):
        return fused.norm(hidden_states, layer.weight, layer.variance_epsilon)
    if not torch.is_grad_enabled() or type(hidden_states) is not Tensor:
        return type(layer).forward(layer, hidden_states)
    with torch.no_grad():
        scale = hidden_states.float().square().mean(-1, keepdim=True).add_(layer.variance_epsilon).rsqrt_()
    output: Any = _Norm.apply(hidden_states, scale, layer.weight)
    return derivable(output, _normed, hidden_states, scale, layer.weight)


def _normed(x: Tensor, scale: Tensor, weight: Tensor) -> Tensor:
    return weight * (x * scale).to(x.dtype)


class _Norm(torch.autograd.Function):
    """`scale` is the inverse root mean square of `x`, and the backward pass treats it as a function of `x`."""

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
    if type(layer.act_fn) in (SiLUActivation, nn.SiLU) and gate.shape == up.shape and fused.fits(gate, up):
        return layer.down_proj(fused.gated(gate, up))
    gated = partial(_gated, layer.act_fn)
    if not torch.is_grad_enabled() or type(gate) is not Tensor:
        return layer.down_proj(gated(gate, up))
    output: Any = _Gated.apply(layer.act_fn, gate, up)
    return layer.down_proj(derivable(output, gated, gate, up))


def _gated(activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
    return activation(gate) * up


class _Gated(torch.autograd.Function):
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
