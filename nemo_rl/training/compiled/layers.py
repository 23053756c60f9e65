"""Runs a Hugging Face decoder layer under `torch.compile`, as one graph that all layers of its kind share.

FSDP's hooks and activation checkpointing stay outside the graph. Attention and the collectives of tensor and context
parallelism are inside it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from nemo_rl.kernels.compiling import of_any_length, run_compiled
from nemo_rl.parallel.dtensor import local_parameters


def hook_layer(layer: nn.Module) -> None:
    """Route the layer's calls through `attender.run_layer`, if the attender has one, which may compile the layer."""
    layer.forward = partial(_dispatch, layer, layer.forward)


def _dispatch(layer: nn.Module, eager: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    run = getattr(kwargs.get("attender"), "run_layer", None)
    return run(layer, eager, args, kwargs) if run else eager(*args, **kwargs)


def obstacle(layer: nn.Module) -> str | None:
    """Return the reason why a layer cannot be compiled as one graph, or None if none is known."""
    names = {name.rpartition(".")[2] for name, _ in layer.named_modules()}
    if "experts" in names:
        return "a mixture of experts has shapes that depend on the routing"
    if "linear_attn" in names:
        return "linear attention runs on each sample by itself"
    return None


def run_compiled_layer(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the layer as a compiled graph.

    `args` begin with the [1, tokens, hidden] states, and the attender in `kwargs` must be one that Dynamo can trace.
    """
    hidden, *others = args
    if torch.is_grad_enabled() and not hidden.requires_grad:  # or the first layer under LoRA would need its own graph
        hidden = hidden.detach().requires_grad_()
    inputs = tree_map_only(Tensor, _by_tokens, ((hidden, *others), kwargs))
    with local_parameters(layer.modules()):
        return run_compiled(_forward, layer, *inputs)


def _by_tokens(tensor: Tensor) -> Tensor:
    """Mark the token axis as dynamic. States and rotations are [..., tokens, features], positions [..., tokens]."""
    return of_any_length(tensor, tensor.dim() - (2 if tensor.is_floating_point() else 1))


def _forward(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(layer).forward(layer, *args, **kwargs)
